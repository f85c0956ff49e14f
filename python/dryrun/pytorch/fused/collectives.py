"""Operators that fuse a collective with a product, or with routing to experts."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from dryrun import runs
from dryrun.pytorch import native
from dryrun.pytorch.api.ascend import hccl
from dryrun.pytorch.fused import dtypes, experts
from dryrun.pytorch.fused.quantisation import blocks
from dryrun.pytorch.fused.registry import around, shapes

_DISPATCHES = ("npu_moe_distribute_dispatch", "npu_moe_distribute_dispatch_v2")
_COMBINES = ("npu_moe_distribute_combine", "npu_moe_distribute_combine_v2")


def _in_group(kind: str, launch: Callable[[], Any], /, **named: Any) -> Any:
    if next(iter(named.values())).device.type != "npu":
        return launch()
    name = named["hcom" if "hcom" in named else "group_ep"]
    group = hccl.group_called(name)
    size = group.size()
    if (claimed := named.get("world_size", named.get("ep_world_size", size))) != size:
        raise RuntimeError(f"the group {name} has {size} ranks, but the call says {claimed}")
    with transferring(group, kind, _transferred_bytes(kind, size, named)):
        return launch()


def _transferred_bytes(kind: str, size: int, named: dict[str, Any]) -> int:
    x, other, *_ = named.values()
    if kind == "ALL_GATHER":
        return int((other if named.get("gather_index") else x).nbytes * size)
    if kind != "ALL_TO_ALL":
        return int(x.numel() // x.shape[-1] * other.shape[-1] * max(x.element_size(), 2))
    # Each token goes to each of its experts.
    rows = other.numel() if "expert_ids" in named else x.shape[0]
    return int(rows * x.shape[-1] * x.element_size())


@contextlib.contextmanager
def transferring(group: Any, kind: str, size: int) -> Iterator[None]:
    """A collective of `size` bytes goes on beside the kernels that the block launches."""
    runs.current().note(
        "fused_collective",
        "An operator that fuses a collective takes as long as its transfer or its kernel, "
        "whichever is longer. It is not matched with the other ranks' calls.",
    )
    backend = group._get_backend(torch.device("npu"))
    transfer = backend.begin_transfer(getattr(native.module.Collective, kind), size)
    yield
    backend.end_transfer(transfer)


for _kind, _names in {
    "ALL_GATHER": ("npu_all_gather_base_mm", "npu_all_gather_quant_mm"),
    "ALL_REDUCE": ("npu_mm_all_reduce_base",),
    "ALL_TO_ALL": ("npu_alltoallv_gmm", "npu_gmm_alltoallv", *_COMBINES),
    "REDUCE_SCATTER": ("npu_mm_reduce_scatter_base", "npu_quant_mm_reduce_scatter"),
}.items():
    around(*_names)(functools.partial(_in_group, _kind))


def _product_dtype(x: Tensor, named: dict[str, Any]) -> Any:
    if "y_dtype" in named:
        return dtypes.stored_as(named["y_dtype"], x.dtype)
    if (scale := named["x2_scale"]) is None:
        return x.dtype
    return torch.float16 if scale.dtype == torch.int64 else named["output_dtype"] or torch.bfloat16


def _largest(x: Tensor, named: dict[str, Any]) -> Tensor | None:
    return x.new_empty([1], dtype=torch.float32) if named["amax_output"] else None


@shapes("npu_all_gather_base_mm")
def _gathered(x: Tensor, weight: Tensor, _group: str, size: int, **named: Any) -> Any:
    source = weight if named["gather_index"] else x
    rows = x.shape[0] * (size if source is x else 1)
    whole = [source.shape[0] * size, source.shape[1]] if named["gather_output"] else [0]
    product = x.new_empty([rows, weight.shape[1]], dtype=_product_dtype(x, named))
    return product, source.new_empty(whole)


@shapes("npu_all_gather_quant_mm")
def _gathered_quantised(x: Tensor, *others: Any, **named: Any) -> Any:
    return (*_gathered(x, *others, **named), _largest(x, named))


@shapes("npu_mm_reduce_scatter_base")
def _scattered(x: Tensor, weight: Tensor, _group: str, size: int, **named: Any) -> Tensor:
    return x.new_empty([x.shape[0] // size, weight.shape[1]], dtype=_product_dtype(x, named))


@shapes("npu_quant_mm_reduce_scatter")
def _scattered_quantised(x: Tensor, *others: Any, **named: Any) -> Any:
    return _scattered(x, *others, **named), _largest(x, named)


@shapes("npu_mm_all_reduce_base")
def _reduced(x: Tensor, weight: Tensor, _group: str, **named: Any) -> Tensor:
    scale, dtype = named["dequant_scale"], x.dtype
    if dtype == torch.int8:
        dtype = scale.dtype if scale is not None and scale.dtype == torch.bfloat16 else torch.half
    elif x.element_size() == 1:
        dtype = dtypes.stored_as(named["y_dtype"], dtype)
    return x.new_empty([*x.shape[:-1], weight.shape[-1]], dtype=dtype)


@shapes("npu_gmm_alltoallv")
def _product_then_exchange(x: Tensor, weight: Tensor, *others: Any, **named: Any) -> Any:
    """The experts' product, and that of the shared expert if there is one."""
    rows = sum(others[-1])
    routed = x.new_empty([rows, weight.shape[1 if named["trans_gmm_weight"] else 2]])
    shared, shared_weight = named["mm_x"], named["mm_weight"]
    if shared is None or shared_weight is None:
        return routed, None
    columns = shared_weight.shape[0 if named["trans_mm_weight"] else 1]
    return routed, shared.new_empty([shared.shape[0], columns])


@shapes("npu_alltoallv_gmm")
def _exchange_then_product(x: Tensor, *others: Any, **named: Any) -> Any:
    routed, shared = _product_then_exchange(x, *others, **named)
    received = x.new_empty([routed.shape[0], x.shape[1]]) if named["permute_out_flag"] else None
    return routed, shared, received


def _share(choices: Tensor, size: int, rank: int, total: int, named: dict[str, Any]) -> Any:
    """A rank's experts, the most rows that can reach it, and how many do if routing is even."""
    tokens, k = named["global_bs"] or choices.shape[0] * size, choices.shape[1]
    shared_ranks = named["shared_expert_rank_num"]
    if (size - 1 - rank if named["expert_shard_type"] else rank) < shared_ranks:
        rows = tokens // size * blocks(size, shared_ranks // named["shared_expert_num"])
        return 1, rows, rows
    local = total // (size - shared_ranks)
    return local, tokens * min(local, k), tokens * k * local // total


def _dispatched_scales(x: Tensor, rows: int, named: dict[str, Any]) -> Tensor:
    mode, given = named["quant_mode"], named["scales"]
    if mode >= 4:
        return x.new_empty([rows, 2 * blocks(x.shape[1], 64)], dtype=torch.uint8)
    if mode == 0 and given is not None and x.element_size() == 1:
        return given.new_empty([rows, given.shape[1]])
    return x.new_empty([rows, blocks(x.shape[1], 128)] if mode == 3 else [rows], dtype=torch.float)


@shapes(*_DISPATCHES)
def _dispatch(x: Tensor, choices: Tensor, _group: str, *place: int, **named: Any) -> Any:
    size, rank, total = place
    local, most, _ = _share(choices, size, rank, total, named)
    tensor_ranks, is_v2 = named["tp_world_size"], "comm_alg" in named
    rows = most * max(tensor_ranks, 1)
    is_plain = named["quant_mode"] == 0 and (is_v2 or named["scales"] is None)
    stored = dtypes.stored_as(named.get("y_dtype"), x.dtype if is_plain else torch.int8)
    packs = dtypes.is_fp4(named.get("y_dtype")) and named["scales"] is None
    counts = size * local * (2 if tensor_ranks == 2 else 1)
    if named["expert_scales"] is not None and not (is_v2 and runs.current().profile.chip == "950"):
        tokens = named["global_bs"] or x.shape[0] * size
        counts = size * local + 2 * tokens * choices.shape[1] * (size // 8)
    return (
        x.new_empty([rows, x.shape[1] // (2 if packs else 1)], dtype=stored),
        _dispatched_scales(x, rows, named),
        x.new_empty([max(choices.numel(), 128 * most if is_v2 else 0)], dtype=torch.int32),
        x.new_empty([local], dtype=torch.int64),
        x.new_empty([counts], dtype=torch.int32),
        x.new_empty([tensor_ranks], dtype=torch.int32),
        x.new_empty([most], dtype=torch.float32),
    )


@around(*_DISPATCHES)
def _dispatch_evenly(launch: Callable[[], Any], /, **named: Any) -> Any:
    results = _in_group("ALL_TO_ALL", launch, **named)
    if named["x"].device.type != "npu":
        return results
    size, rank, total = named["ep_world_size"], named["ep_rank_id"], named["moe_expert_num"]
    local, _, rows = _share(named["expert_ids"], size, rank, total, named)
    counts = experts.spread(rows, local)
    native.module.guess_if_absent(
        results[3], counts if named["expert_token_nums_type"] else counts.cumsum(0)
    )
    return results


@shapes(*_COMBINES)
def _combine(x: Tensor, choices: Tensor, *_: Any, **named: Any) -> Tensor:
    dequantised = torch.float16 if named.get("out_dtype") else torch.bfloat16
    dtype = dequantised if x.dtype == torch.int32 else x.dtype
    return x.new_empty([choices.shape[0], x.shape[1]], dtype=dtype)
