"""Fused routing and products for mixtures of experts."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dryrun import runs
from dryrun.pytorch import native
from dryrun.pytorch.fused import dtypes
from dryrun.pytorch.fused.quantisation import blocks, columns_of, mx_scales
from dryrun.pytorch.fused.registry import around, composed, like, shapes

# By the quant_mode of npu_moe_init_routing_v2. The other modes give bytes.
_ROUTED_DTYPES = {
    **dict.fromkeys((0, 1), torch.int8),
    **dict.fromkeys((2, 4, 11, 14, 16), torch.float8_e5m2),
    **dict.fromkeys((3, 5, 12, 15, 17), torch.float8_e4m3fn),
}


def spread(rows: int, experts: int) -> Tensor:
    """Counts, on the host, that are as equal as they can be."""
    return (torch.arange(experts, device="cpu") < rows % experts) + rows // experts


@around("npu_grouped_matmul")
def _read_group_sizes(launch: Callable[[], Any], **named: Any) -> Any:
    """With a result for each group, torch_npu reads the groups' ends on the host."""
    ends = named["group_list"]
    if named["split_item"] in (2, 3) or named["group_type"] != 0 or not isinstance(ends, Tensor):
        return launch()
    listed = torch.ops.npu.npu_grouped_matmul.List
    taken = {each.name: named[each.name] for each in listed._schema.arguments}
    dtype = dtypes.stored_as(named["output_dtype"], named["x"][0].dtype)
    return listed(**{**taken, "group_list": ends.tolist(), "output_dtype": dtype})


@shapes("npu_grouped_matmul")
def _grouped_matmul(x: list[Tensor], weights: list[Tensor], **named: Any) -> list[Tensor]:
    first, ends, dtype = x[0], named["group_list"], named["output_dtype"]
    if not isinstance(dtype, torch.dtype):
        dtype = dtypes.stored_as(dtype, first.dtype)
    if named["split_item"] in (2, 3):
        fp4 = dtypes.is_fp4(named.get("x_dtype"), first)
        fp4 = fp4 and dtypes.is_fp4(named.get("weight_dtype"), weights[0])
        shape = [sum(part.shape[0] for part in x), columns_of(first, weights[0], fp4)]
        if named["group_type"] == 2 and len(x) == 1 and ends is not None:
            shape.insert(0, len(ends))
        return [first.new_empty(shape, dtype=dtype)]
    if len(weights) == 1 and weights[0].dim() == 3:
        weights = list(weights[0])
    if named["group_type"] == 2:
        rows = [first.shape[:1]] * len(weights)
    elif ends is None:
        rows = [part.shape[:-1] for part in x]
    else:
        rows = [torch.Size([end - start]) for start, end in itertools.pairwise([0, *ends])]
    if len(rows) != len(weights):
        raise RuntimeError(f"npu_grouped_matmul has {len(rows)} groups and {len(weights)} weights")
    return [
        first.new_empty([*each, weight.shape[-1]], dtype=dtype)
        for each, weight in zip(rows, weights, strict=True)
    ]


@shapes("npu_grouped_matmul_swiglu_quant_v2")
def _gated_product(x: Tensor, _weights: Any, scales: list[Tensor], *_: Any, **named: Any) -> Any:
    is_mx, dtype = named["weight_scale_dtype"] is not None, named["quant_dtype"]
    # Packing and tiling hide the weights' columns, and their scales show them.
    gated = x.new_empty([x.shape[0], scales[0].shape[-2 if is_mx else -1] // 2])
    row_scales = x.new_empty(x.shape[:1], dtype=torch.float32)
    return dtypes.quantised(gated, dtype), mx_scales(gated) if is_mx else row_scales


@shapes("npu_quant_grouped_matmul_dequant")
def _dequantised(x: Tensor, _weight: Tensor, scales: Tensor, *_: Any, **__: Any) -> Tensor:
    return x.new_empty([x.shape[0], scales.shape[1]])


@shapes("npu_moe_gating_top_k")
def _grouped_gating(x: Tensor, k: int, **_: Any) -> tuple[Tensor, ...]:
    scores = x.new_empty([x.shape[0], k])
    return scores, like(scores, torch.int32), like(x, torch.float32)


@shapes("npu_moe_gating_top_k_backward")
def _gating_backward(scores: Tensor, gradient: Tensor, _chosen: Tensor, **_: Any) -> Tensor:
    return like(scores, gradient.dtype)


@shapes("npu_moe_gating_top_k_softmax")
def _gating(x: Tensor, _finished: Any, k: int) -> tuple[Tensor, ...]:
    scores = x.new_empty([*x.shape[:-1], k])
    return scores, like(scores, torch.int32), like(scores, torch.int32)


@shapes("npu_moe_init_routing")
def _init_routing(x: Tensor, rows: Tensor, _experts: Tensor, active: int) -> tuple[Tensor, ...]:
    tokens, k = rows.shape
    indices = rows.new_empty([tokens * k])
    return x.new_empty([min(tokens, active) * k, x.shape[1]]), indices, like(indices)


def _routed_scales(routed: Tensor, rows: int, width: int, named: dict[str, Any]) -> Tensor:
    mode = named["quant_mode"]
    is_mx = "float8" in str(routed.dtype) or dtypes.is_fp4(named["x_dtype"], routed)
    if mode in (2, 3, 16, 17):
        return routed.new_empty([rows, 2 * blocks(width, 64)], dtype=torch.float8_e8m0fnu)
    if mode == 9 or (mode == -1 and is_mx and named["scale"] is not None):
        return routed.new_empty([rows, blocks(width, 64), 2], dtype=torch.uint8)
    if mode in (11, 12):
        return routed.new_empty([rows, blocks(width, 256), 2], dtype=torch.float32)
    by_groups = [blocks(width, 128)] if mode in (4, 5, 14, 15) else []
    return routed.new_empty([rows, *by_groups], dtype=torch.float32)


@shapes("npu_moe_init_routing_v2")
def _init_routing_v2(x: Tensor, choices: Tensor, *, expert_num: int, **named: Any) -> Any:
    mode, rows, limit = named["quant_mode"], [choices.numel()], named["active_num"]
    if named["drop_pad_mode"]:
        rows = [expert_num, named["expert_capacity"]]
    elif limit > 0:
        rows = [min(limit, *rows)]
    routed = x.new_empty(
        [*rows, x.shape[1] // (2 if mode in (9, 13) else 1)],
        dtype=x.dtype if mode == -1 else _ROUTED_DTYPES.get(mode, torch.uint8),
    )
    first, end = named["active_expert_range"] or (0, expert_num)
    counts = [expert_num, 2] if named["expert_tokens_num_type"] == 2 else [end - first]
    width = x.shape[1] * (2 if dtypes.is_fp4(named["x_dtype"], x) else 1)
    return (
        routed,
        choices.new_empty([choices.numel()]),
        x.new_empty(counts, dtype=torch.int64),
        _routed_scales(routed, routed.shape[:-1].numel(), width, named),
    )


@around("npu_moe_init_routing_v2")
def _count_rows(
    launch: Callable[[], Any], expert_idx: Tensor, expert_num: int, **named: Any
) -> Any:
    """The counts follow from the choices of experts where those are known, and are else even."""
    results = launch()
    if expert_idx.device.type != "npu" or not results[2].numel():
        return results
    first, end = named["active_expert_range"] or (0, expert_num)
    if (chosen := native.module.known_values(expert_idx)) is None:
        counts = spread(expert_idx.numel(), max(expert_num, end))[first:end]
    else:
        counts = chosen[chosen >= 0].bincount(minlength=end)[first:end]
    kind = 0 if runs.current().profile.chip == "310p" else named["expert_tokens_num_type"]
    if kind == 2:
        (used,) = counts.nonzero(as_tuple=True)
        pairs = torch.stack([first + used, counts[used]], dim=1)
        counts = torch.cat([pairs, pairs.new_zeros([expert_num - len(used), 2])])
    native.module.guess_if_absent(results[2], counts if kind else counts.cumsum(0))
    return results


@shapes("npu_moe_token_permute")
def _permute(tokens: Tensor, indices: Tensor, limit: int | None, *_: Any) -> Any:
    count = indices.numel()
    kept = min(limit, count) if limit and limit > 0 else count + (limit or 0)
    return tokens.new_empty([kept, tokens.shape[1]]), tokens.new_empty([count], dtype=torch.int32)


@shapes("_moe_token_permute_backward")
def _permute_backward(gradient: Tensor, _indices: Tensor, sizes: list[int]) -> Tensor:
    return gradient.new_empty(sizes)


@shapes("npu_moe_token_unpermute")
def _unpermute(tokens: Tensor, indices: Tensor, odds: Tensor | None, *_: Any) -> Tensor:
    return tokens.new_empty([(indices if odds is None else odds).shape[0], tokens.shape[-1]])


@shapes("npu_moe_token_unpermute_grad")
def _unpermute_backward(tokens: Tensor, _dy: Tensor, _indices: Tensor, odds: Any, *_: Any) -> Any:
    return like(tokens), tokens.new_empty([0]) if odds is None else like(odds)


@shapes("npu_moe_token_permute_with_routing_map")
def _permute_by_map(tokens: Tensor, routes: Tensor, *, probs: Any, **named: Any) -> Any:
    wanted = tokens.shape[0] if named["num_out_tokens"] is None else named["num_out_tokens"]
    # Every expert gets as many rows as the next when padded, and otherwise every token does.
    rows = wanted - wanted % routes.shape[int(named["drop_and_pad"])]
    return (
        tokens.new_empty([rows, tokens.shape[1]]),
        None if probs is None else probs.new_empty([rows]),
        tokens.new_empty([rows], dtype=torch.int32),
    )


@shapes(
    "npu_moe_token_permute_with_routing_map_grad", "_moe_token_permute_with_routing_map_backward"
)
def _permute_by_map_backward(gradient: Tensor, odds: Any, _at: Any, routes: Tensor, *_: Any) -> Any:
    tokens = gradient.new_empty([routes.shape[0], gradient.shape[1]])
    return tokens, None if odds is None else like(routes, odds.dtype)


@shapes("_npu_moe_token_unpermute_with_routing_map")
def _unpermute_by_map(tokens: Tensor, indices: Tensor, shape: list[int], **named: Any) -> Any:
    odds = None if named["probs"] is None else like(indices, named["probs"].dtype)
    return tokens.new_empty(shape[:2]), like(indices), like(indices), odds


@composed("npu_moe_token_unpermute_with_routing_map")
def _only_unpermuted(*args: Any, **named: Any) -> Any:
    return torch.ops.npu._npu_moe_token_unpermute_with_routing_map(*args, **named)[0]


@shapes("npu_moe_token_unpermute_with_routing_map_grad")
def _unpermute_by_map_backward(gradient: Tensor, indices: Tensor, *others: Any) -> Any:
    odds = others[3]
    tokens = gradient.new_empty([indices.shape[0], gradient.shape[1]])
    return tokens, None if odds is None else like(odds, gradient.dtype)
