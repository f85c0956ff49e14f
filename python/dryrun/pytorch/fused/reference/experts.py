"""Routing and products for mixtures of experts."""

import itertools
from typing import Any

import torch
from torch import Tensor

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


def top(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Of equal scores, the first wins."""
    values, indices = scores.sort(dim=-1, descending=True, stable=True)
    return values[..., :k], indices[..., :k]


def inverse(order: Tensor) -> Tensor:
    return order.flatten().argsort()


@reference("npu_moe_gating_top_k_softmax")
def _gating(x: Tensor, finished: Tensor | None, k: int) -> tuple[Tensor, ...]:
    odds, experts = top(wide(x).softmax(-1), k)
    if finished is not None:
        experts = experts.masked_fill(finished[..., None], x.shape[-1])
    return odds, experts, torch.arange(odds.numel()).view(k, -1).T


@reference("npu_moe_init_routing")
def _init_routing(
    x: Tensor, row_idx: Tensor, expert_idx: Tensor, active_num: int
) -> tuple[Tensor, ...]:
    experts, order = expert_idx.flatten().sort(stable=True)
    sources = row_idx.flatten()[order]
    kept = min(active_num, len(x)) * expert_idx.shape[-1]
    return x[sources[:kept] % len(x)], inverse(sources), experts


@reference("npu_moe_token_permute")
def _permute(tokens: Tensor, indices: Tensor, num_out_tokens: int | None) -> tuple[Tensor, Tensor]:
    order = indices.flatten().argsort(stable=True)
    return tokens[order[: num_out_tokens or None] // (len(order) // len(tokens))], inverse(order)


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
