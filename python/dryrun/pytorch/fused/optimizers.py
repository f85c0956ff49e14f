"""Fused optimizer steps, which update the tensors given as out=."""

from typing import Any, NoReturn

from torch import Tensor

from dryrun.pytorch.fused.registry import shapes


@shapes("npu_apply_adam", "npu_apply_adam_w")
def _without_out(*_: Any) -> NoReturn:
    raise RuntimeError(
        "npu_apply_adam and npu_apply_adam_w need out=(parameter, exp_avg, exp_avg_sq)"
    )


@shapes("npu_apply_adam.out", "npu_apply_adam_w.out")
def _update(*_: Any, var: Tensor, m: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return var, m, v
