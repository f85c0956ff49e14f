"""Substitutes for the extensions that DeepSpeed would compile. None of them allocates memory."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from dryrun import runs
from dryrun.pytorch import native


def _lose_values(tensors: Iterable[torch.Tensor]) -> None:
    """The stand-ins leave out the optimizers' arithmetic."""
    if runs.is_computing():
        native.module.report_uncomputed(
            "no_reference", "the host cannot compute DeepSpeed's compiled optimizers", ""
        )
        for tensor in tensors:
            native.module.forget(tensor)


class _HostOptimizer:
    """cpu_adam, cpu_adagrad and cpu_lion: what they update is offloaded, and holds no values."""

    def adam_copy_supported(self) -> bool:
        return True

    def adam_grad_scale_supported(self) -> bool:
        return True

    def adam_block_numel(self) -> int:
        return 128

    def __getattr__(self, name: str) -> Callable[..., int]:
        if not name.startswith(("create_", "destroy_")) and "_update" not in name:
            raise AttributeError(f"dryrun does not simulate DeepSpeed's host operator {name}")
        return self._update

    @staticmethod
    def _update(*arguments: Any) -> int:
        _lose_values([])
        for argument in arguments:
            if isinstance(argument, torch.Tensor):
                native.module.offload(argument)
        return 0


class _FusedOptimizer:
    """fused_adam and fused_lion on CUDA: one pass over gradients, parameters and moments."""

    @staticmethod
    def multi_tensor_adam(_chunk: int, _flag: Any, lists: list[list[Any]], *_: Any) -> None:
        gradients, *updated = lists
        for tensors in updated:
            torch._foreach_add_(tensors, gradients)
            _lose_values(tensors)

    multi_tensor_lion = multi_tensor_adam


_STAND_INS = {
    "cpu_adagrad": _HostOptimizer,
    "cpu_adam": _HostOptimizer,
    "cpu_lion": _HostOptimizer,
    "fused_adam": _FusedOptimizer,
    "fused_lion": _FusedOptimizer,
}


def load(name: str) -> Any:
    if name not in _STAND_INS:
        raise RuntimeError(
            f"dryrun does not simulate DeepSpeed's {name} extension; it has {', '.join(_STAND_INS)}"
        )
    return _STAND_INS[name]()
