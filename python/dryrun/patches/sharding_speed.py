"""Shortcuts through the frameworks' bookkeeping on wide meshes. The card sees none."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from dryrun.patches.patcher import Patcher

# Element by element, and in place but for the last.
_OPTIMIZER_OPERATORS = """
    _foreach_add_ _foreach_addcdiv_ _foreach_addcmul_ _foreach_div_ _foreach_lerp_ _foreach_mul_
    _fused_adam_ _fused_adamw_ _foreach_sqrt"""


def apply(patcher: Patcher) -> None:
    patcher.wrap_on_import(
        "torch.distributed.fsdp._fully_shard._fsdp_param:_chunk_with_empty", _Chunks
    )
    patcher.wrap_on_import(
        "deepspeed.runtime.comm.coalesced_collectives:reduce_scatter_coalesced", _reduce_bucket
    )

    @patcher.when_imported("torch.distributed.tensor._api")
    def _(api: Any) -> None:
        handlers = api.DTensor._op_dispatcher._custom_op_handlers
        for name in _OPTIMIZER_OPERATORS.split():
            packet = getattr(torch.ops.aten, name)
            for operator in (getattr(packet, overload) for overload in packet.overloads()):
                handlers[operator] = functools.partial(_step_shards, api.DTensor)
                patcher.run.cleanup.callback(handlers.pop, operator, None)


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


def _reduce_bucket(original: Callable[..., Any], tensors: list[Any], group: Any = None) -> Any:
    """ZeRO-3 interleaves gradients through a view for every rank. Even shards need only one."""
    from deepspeed import comm

    ranks = comm.get_world_size(group)
    if any(tensor.numel() % ranks or not tensor.numel() for tensor in tensors):
        return original(tensors, group)
    with torch.no_grad():
        rows = [tensor.view(ranks, -1) for tensor in tensors]
        whole = (rows[0] if len(rows) == 1 else torch.cat(rows, dim=1)).div_(ranks)
        own = whole[comm.get_rank(group)]
        comm.reduce_scatter_fn(own, whole.view(-1), group=group, async_op=False)
        return list(own.split([row.size(1) for row in rows]))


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
