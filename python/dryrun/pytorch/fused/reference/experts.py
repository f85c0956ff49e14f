"""Routing and products for mixtures of experts."""

import itertools
from typing import Any

import torch
from torch import Tensor

from dryrun.pytorch.fused.reference.quantisation import dynamic
from dryrun.pytorch.fused.reference.registry import gradients, reference, require, wide


def _group_sizes(group_list: Any, group_list_type: int | None) -> list[int]:
    require(group_list_type in (None, 0, 1), "sparse group lists")
    listed = group_list.tolist() if isinstance(group_list, Tensor) else group_list
    return listed if group_list_type else [b - a for a, b in itertools.pairwise([0, *listed])]


def _each(tensors: list[Tensor] | None, count: int, rank: int) -> list[Any]:
    """One tensor of `rank` dimensions for each group, whether they were stacked or listed."""
    if not tensors:
        return [None] * count
    return list(tensors[0]) if tensors[0].dim() > rank else tensors


@reference("npu_grouped_matmul", ignores="output_dtype")
def _grouped_matmul(
    x: list[Tensor],
    weight: list[Tensor],
    bias: list[Tensor] | None,
    scale: list[Tensor] | None,
    antiquant_scale: list[Tensor] | None,
    antiquant_offset: list[Tensor] | None,
    per_token_scale: list[Tensor] | None,
    group_list: Any,
    split_item: int | None,
    group_type: int | None,
    group_list_type: int | None,
) -> list[Tensor]:
    require(weight[0].dtype != torch.int32, "packed int4 weights")
    require(group_type != 2 or split_item in (2, 3), "several results with group_type=2")
    require(not scale or scale[0].is_floating_point(), "packed scales")
    is_split = len(x) == 1 and group_list is not None and len(group_list) > 0
    sizes = _group_sizes(group_list, group_list_type) if is_split else []
    if group_type == 2:
        lefts = x[0][:, : sum(sizes)].split(sizes, 1) if is_split else x
        rights = weight[0][: sum(sizes)].split(sizes) if len(weight) == 1 and is_split else weight
        require(not (bias or scale or antiquant_scale), "a bias or scales with group_type=2")
        return [torch.stack([wide(a) @ wide(b) for a, b in zip(lefts, rights, strict=True)])]
    parts = x[0][: sum(sizes)].split(sizes) if is_split else x
    columns = (_each(each, len(parts), 1) for each in (bias, scale, antiquant_scale))
    offsets = _each(antiquant_offset, len(parts), 1)
    products = []
    for part, matrix, added, factor, step, offset in zip(
        parts, _each(weight, len(parts), 2), *columns, offsets, strict=False
    ):
        matrix = wide(matrix) if offset is None else wide(matrix) + offset
        product = wide(part) @ (matrix if step is None else matrix * step)
        require(added is None or not scale or not added.is_floating_point(), "a float bias here")
        product = product if added is None else product + added
        products.append(product if factor is None else product * factor)
    if split_item not in (2, 3):
        require(not per_token_scale, "token scales with several results")
        return products
    # The rows beyond the last group are never written.
    rest = products[0].new_zeros(len(x[0]) - sum(sizes) if is_split else 0, products[0].shape[-1])
    whole = torch.cat([*products, rest])
    return [whole * per_token_scale[0][:, None] if per_token_scale else whole]


@reference("npu_grouped_matmul_add_")
def _accumulate_groups(
    x: Tensor, weight: Tensor, group_list: Tensor, group_list_type: int | None, self: Tensor
) -> Tensor:
    sizes = _group_sizes(group_list, group_list_type)
    pairs = zip(*(wide(each[: sum(sizes)]).split(sizes) for each in (x, weight)), strict=True)
    return self.add_(torch.stack([left.T @ right for left, right in pairs]).view(self.shape))


def _top(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Of equal scores, the first wins."""
    values, indices = scores.sort(dim=-1, descending=True, stable=True)
    return values[..., :k], indices[..., :k]


def _inverse(order: Tensor) -> Tensor:
    return order.flatten().argsort()


@reference("npu_moe_gating_top_k_softmax")
def _gating(x: Tensor, finished: Tensor | None, k: int) -> tuple[Tensor, ...]:
    odds, experts = _top(wide(x).softmax(-1), k)
    if finished is not None:
        experts = experts.masked_fill(finished[..., None], x.shape[-1])
    return odds, experts, torch.arange(odds.numel()).view(k, -1).T


@reference("npu_moe_gating_top_k")
def _grouped_gating(
    x: Tensor,
    k: int,
    bias: Tensor | None,
    k_group: int,
    group_count: int,
    group_select_mode: int,
    norm_type: int,
    out_flag: bool,
    routed_scaling_factor: float,
    eps: float,
) -> Any:
    """The bias, and the choice of groups, decide which experts win and not their weights."""
    require(norm_type in (0, 1), f"norm_type {norm_type}")
    odds = wide(x).sigmoid() if norm_type else wide(x).softmax(-1)
    groups = (odds if bias is None else odds + bias).unflatten(-1, (group_count, -1))
    if group_count > 1:
        merits = groups.topk(2 if group_select_mode else 1).values.sum(-1)
        chosen = torch.zeros_like(merits, dtype=torch.bool).scatter(-1, _top(merits, k_group)[1], 1)
        groups = groups.masked_fill(~chosen[..., None], -torch.inf)
    experts = _top(groups.flatten(-2), k)[1]
    weights = odds.gather(-1, experts)
    weights = weights / (weights.sum(-1, keepdim=True) + eps) if norm_type else weights
    return weights * routed_scaling_factor, experts, odds if out_flag else None


@reference("npu_moe_init_routing_v2", ignores="expert_capacity")
def _init_routing_v2(
    x: Tensor,
    expert_idx: Tensor,
    scale: Tensor | None,
    active_num: int,
    expert_num: int,
    expert_tokens_num_type: int,
    expert_tokens_num_flag: bool,
    quant_mode: int,
    active_expert_range: list[int],
    row_idx_type: int,
) -> Any:
    """A choice outside the active experts sorts last, and has -1 for its place."""
    require(quant_mode in (-1, 1) and expert_tokens_num_type < 2, "this mode")
    first, end = active_expert_range or (0, expert_num)
    choices = expert_idx.flatten().long()
    is_active = (choices >= first) & (choices < end) if end > 0 else choices >= 0
    order = choices.masked_fill(choices < first, choices.max() + 1).argsort(stable=True)
    sources = order // expert_idx.shape[-1]
    places = order if row_idx_type else _inverse(order).where(is_active, -1)
    counts = (choices[is_active] - first).bincount(minlength=max(end - first, 0))
    kept = slice(active_num if active_num > 0 else None)
    rows, scales = x[sources[kept]], None
    if quant_mode == 1:
        owners = (choices[order[kept]] - first).clamp(0, 0 if scale is None else len(scale) - 1)
        rows, scales = dynamic(wide(rows) if scale is None else wide(rows) * scale[owners])
    elif scale is not None:
        scales = scale[sources[kept]]
    counts = counts if expert_tokens_num_type else counts.cumsum(0)
    return rows, places, counts if expert_tokens_num_flag else None, scales


@reference("npu_moe_init_routing")
def _init_routing(
    x: Tensor, row_idx: Tensor, expert_idx: Tensor, active_num: int
) -> tuple[Tensor, ...]:
    experts, order = expert_idx.flatten().sort(stable=True)
    sources = row_idx.flatten()[order]
    kept = min(active_num, len(x)) * expert_idx.shape[-1]
    return x[sources[:kept] % len(x)], _inverse(sources), experts


@reference("npu_moe_token_permute")
def _permute(tokens: Tensor, indices: Tensor, num_out_tokens: int | None) -> tuple[Tensor, Tensor]:
    order = indices.flatten().argsort(stable=True)
    return tokens[order[: num_out_tokens or None] // (len(order) // len(tokens))], _inverse(order)


@reference("npu_moe_token_unpermute", ignores="restore_shape")
def _unpermute(permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None) -> Tensor:
    """A token that was dropped counts as zeros."""
    places = sorted_indices.flatten().long()
    kept = places < len(permuted_tokens)
    rows = wide(permuted_tokens)[places * kept] * kept[:, None]
    return rows if probs is None else (rows.view(*probs.shape, -1) * probs[..., None]).sum(1)


@reference("_moe_token_permute_backward")
def _permute_backward(gradient: Tensor, sorted_indices: Tensor, tokens_size: list[int]) -> Tensor:
    rows = _unpermute(gradient, sorted_indices, None)
    return rows.view(tokens_size[0], -1, tokens_size[1]).sum(1)


@reference("npu_moe_token_unpermute_grad", ignores="restore_shape")
def _unpermute_backward(
    permuted_tokens: Tensor,
    grad_unpermuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None,
) -> Any:
    return gradients(
        lambda tokens, probs: _unpermute(tokens, sorted_indices, probs),
        [permuted_tokens, probs],
        grad_unpermuted_tokens,
    )


@reference("npu_moe_token_permute_with_routing_map", ignores="num_out_tokens")
def _permute_by_map(tokens: Tensor, routing_map: Tensor, probs: Tensor | None) -> Any:
    experts, sources = routing_map.T.nonzero(as_tuple=True)
    odds = None if probs is None else probs[sources, experts]
    return tokens[sources], odds, sources.argsort(stable=True)


@reference("_moe_token_permute_with_routing_map_backward")
def _permute_by_map_backward(
    gradient: Tensor, probs_gradient: Tensor | None, sorted_indices: Tensor, routing_map: Tensor
) -> Any:
    of_tokens = wide(gradient)[sorted_indices.long()].view(len(routing_map), -1, gradient.shape[1])
    if probs_gradient is None:
        return of_tokens.sum(1), None
    of_odds = torch.zeros(routing_map.T.shape).masked_scatter(
        routing_map.T.bool(), wide(probs_gradient)
    )
    return of_tokens.sum(1), of_odds.T
