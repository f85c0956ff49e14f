"""Fused optimizer steps, which update the tensors given as out=."""

from typing import Any, NoReturn

from dryrun.pytorch.fused.registry import shapes


@shapes("npu_apply_adam", "npu_apply_adam_w")
def _without_out(*_: Any) -> NoReturn:
    raise RuntimeError(
        "npu_apply_adam and npu_apply_adam_w need out=(parameter, exp_avg, exp_avg_sq)"
    )
