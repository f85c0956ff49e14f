"""How DTensor shards the operators that an NPU has in place of PyTorch's, as torch_npu tells it."""

import functools
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding
from torch.utils._pytree import tree_map_only

from dryrun.pytorch import compat
from dryrun.pytorch.fused.registry import records


@functools.cache
def register() -> None:
    register_sharding(torch.ops.aten.matmul.default)(_matmul)
    compat.let_dtensors_detach(DTensor._op_dispatcher)
    register_sharding(torch.ops.aten.matmul_backward.default)(_matmul_backward)
    for name in (name for record in records() if record.by_rows for name in record.name.split()):
        DTensor._op_dispatcher._custom_op_handlers[getattr(torch.ops.npu, name).default] = _by_rows


def _product_placements(left: Any, right: Any) -> list[tuple[Any, Any, Any]]:
    """The ways to split a product over one mesh dimension: of its result, and of its factors."""
    whole = Replicate()
    batch_dims = max(left.ndim, right.ndim, 2) - 2
    ways = [(whole, whole, whole), (Partial(), Shard(left.ndim - 1), Shard(max(right.ndim - 2, 0)))]
    if left.ndim > 1:
        ways.append((Shard(batch_dims), Shard(left.ndim - 2), whole))
    if right.ndim > 1:
        ways.append((Shard(batch_dims + (left.ndim > 1)), whole, Shard(right.ndim - 1)))

    def along(factor: Any, batch_dim: int) -> Any:
        dim = batch_dim - batch_dims + factor.ndim - 2
        return Shard(dim) if dim >= 0 and factor.shape[dim] > 1 else whole

    ways += [(Shard(dim), along(left, dim), along(right, dim)) for dim in range(batch_dims)]
    return [way for index, way in enumerate(ways) if index == 0 or way[1:] != (whole, whole)]


def _matmul(left: Any, right: Any) -> Any:
    return [([result], factors) for result, *factors in _product_placements(left, right)]


def _matmul_backward(_gradient: Any, left: Any, right: Any, wanted: list[bool]) -> Any:
    ways = []
    for result, *factors in _product_placements(left, right):
        # Each rank has a part of the gradient of a factor that all of them share.
        gradients = [
            None
            if not is_wanted
            else Partial()
            if result.is_shard() and not factor.is_shard()
            else factor
            for factor, is_wanted in zip(factors, wanted, strict=True)
        ]
        ways.append((gradients, [Replicate() if result.is_partial() else result, *factors, None]))
    return ways


def _by_rows(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs on the shards of the first input, and splits the tensors of its rank likewise."""
    first, mesh = args[0], args[0].device_mesh
    names = [argument.name for argument in operator._schema.arguments]
    layout = args[names.index("input_layout")] if "input_layout" in names else None
    if layout is not None:
        # Only the first has its heads where the kernel's statistics have them.
        splittable = {"BNSD": [0, 1], "BSND": [0], "BSH": [0]}.get(layout, [])
    else:
        splittable = list(range(first.ndim - ("dropout" not in operator.name())))
    split = [
        placement if placement.is_shard() and placement.dim in splittable else Replicate()
        for placement in first.placements
    ]

    def to_local(tensor: Any) -> Any:
        placements = [
            placement
            if placement.is_shard() and tensor.ndim == first.ndim and tensor.size(placement.dim) > 1
            else Replicate()
            for placement in split
        ]
        return tensor.detach().redistribute(mesh, placements).to_local()

    def from_local(tensor: torch.Tensor) -> Any:
        # A result of lower rank is a weight's gradient, or a mask that only this rank reads.
        rest = Partial() if tensor.is_floating_point() and tensor.numel() else Replicate()
        placements = [
            placement if tensor.ndim == first.ndim or not placement.is_shard() else rest
            for placement in split
        ]
        return DTensor.from_local(tensor, mesh, placements)

    local_args, local_kwargs = tree_map_only(DTensor, to_local, (list(args), kwargs))
    if layout == "BNSD":
        local_args[names.index("head_num")] = local_args[0].size(1)
    return tree_map_only(torch.Tensor, from_local, operator(*local_args, **local_kwargs))
