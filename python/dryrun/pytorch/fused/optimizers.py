"""Fused optimizer steps, which update the tensors given as out=."""

from typing import Any, NoReturn

from torch import Tensor

from dryrun.pytorch.fused.registry import operator

_SIGNATURES = {
    "npu_apply_adam": """Scalar beta1_power, Scalar beta2_power, Scalar lr, Scalar beta1,
        Scalar beta2, Scalar epsilon, Tensor grad, bool? use_locking, bool? use_nesterov""",
    "npu_apply_adam_w": """Scalar beta1_power, Scalar beta2_power, Scalar lr, Scalar weight_decay,
        Scalar beta1, Scalar beta2, Scalar epsilon, Tensor grad, Tensor? max_grad_norm,
        bool? amsgrad, bool? maximize""",
}


@operator(
    *(f"{name}({inputs}) -> (Tensor, Tensor, Tensor)" for name, inputs in _SIGNATURES.items())
)
def _without_out(*_: Any) -> NoReturn:
    raise RuntimeError(
        "npu_apply_adam and npu_apply_adam_w need out=(parameter, exp_avg, exp_avg_sq)"
    )


@operator(
    *(
        f"""{name}.out({inputs}, *, Tensor(a!) var, Tensor(b!) m, Tensor(c!) v)
        -> (Tensor(a!), Tensor(b!), Tensor(c!))"""
        for name, inputs in _SIGNATURES.items()
    )
)
def _update(*_: Any, var: Tensor, m: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return var, m, v
