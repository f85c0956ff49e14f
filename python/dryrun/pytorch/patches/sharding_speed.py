"""Shortcuts through the frameworks' bookkeeping on wide meshes. The card sees none."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from dryrun import runs
from dryrun.patching import (
    SPEED,
    Hook,
    Wrap,
)

# Element by element, and in place but for the last.
_OPTIMIZER_OPERATORS = """
    _foreach_add_ _foreach_addcdiv_ _foreach_addcmul_ _foreach_div_ _foreach_lerp_ _foreach_mul_
    _fused_adam_ _fused_adamw_ _foreach_sqrt"""


def _add_handlers(run: runs.Run, dtensor: Any) -> None:
    handlers = dtensor._op_dispatcher._custom_op_handlers
    for name in _OPTIMIZER_OPERATORS.split():
        packet = getattr(torch.ops.aten, name)
        for operator in (getattr(packet, overload) for overload in packet.overloads()):
            if operator not in handlers:
                handlers[operator] = functools.partial(_step_shards, dtensor)
                run.cleanup.callback(handlers.pop, operator, None)


class _Chunks:
    """FSDP2 cuts each parameter into a view for every rank, and then looks at two of them."""

    def __init__(self, _original: Callable[..., Any], tensor: Any, count: int, dim: int) -> None:
        self._tensor, self._dim = tensor, dim
        self._length = -(-tensor.size(dim) // count)

    def __getitem__(self, index: int) -> Any:
        start = index * self._length
        left = self._tensor.size(self._dim) - start
        if left <= 0 < self._length:
            return self._tensor.new_empty(0)
        return self._tensor.narrow(self._dim, start, min(left, self._length))


def _step_shards(dtensor: Any, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """DTensor's search for a sharding takes seconds on a long list, even if all lists agree."""
    first = args[0]
    local_args = [_shards_like(first, argument, dtensor) for argument in args]
    if any(argument is None for argument in local_args) or any(
        isinstance(value, dtensor) for value in kwargs.values()
    ):
        handlers = dtensor._op_dispatcher._custom_op_handlers
        handler = handlers.pop(operator)
        try:
            return operator(*args, **kwargs)
        finally:
            handlers[operator] = handler
    results = operator(*local_args, **kwargs)
    if results is None:
        return None
    pairs = zip(results, first, strict=True)
    return [dtensor._op_dispatcher.wrap(result, like._spec) for result, like in pairs]


def _shards_like(first: list[Any], argument: Any, dtensor: Any) -> Any:
    """The argument's local form, or None unless it is sharded as `first` is."""
    if not isinstance(argument, list) or not argument or not torch.is_tensor(argument[0]):
        return None if isinstance(argument, dtensor) else argument
    if not any(isinstance(tensor, dtensor) or tensor.dim() for tensor in argument):
        return argument if argument is not first else None
    agrees = len(argument) == len(first) and all(
        type(tensor) is type(like) is dtensor
        and (tensor.shape, tensor.placements) == (like.shape, like.placements)
        and tensor.device_mesh == like.device_mesh
        and tensor.is_floating_point()
        and not any(placement.is_partial() for placement in tensor.placements)
        for tensor, like in zip(argument, first, strict=True)
    )
    return [tensor._local_tensor for tensor in argument] if agrees else None


PATCHES = [
    Wrap(SPEED, "torch.distributed.fsdp._fully_shard._fsdp_param:_chunk_with_empty", _Chunks),
    Hook(SPEED, "torch.distributed.tensor._api:DTensor", _add_handlers),
]
