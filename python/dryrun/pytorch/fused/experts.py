"""Fused routing and products for mixtures of experts."""

from typing import Any

import torch
from torch import Tensor

from dryrun.pytorch.fused.registry import like, shapes


@shapes("npu_grouped_matmul")
def _grouped_matmul(x: list[Tensor], weights: list[Tensor], **named: Any) -> list[Tensor]:
    def product(rows: Any, weight: Tensor) -> Tensor:
        # An int32 packs eight int4 weights.
        columns = weight.shape[-1] * (8 if weight.dtype == torch.int32 else 1)
        return x[0].new_empty([*rows, columns], dtype=named.get("output_dtype"))

    split, groups = named.get("split_item") or 0, named.get("group_list")
    if split in (2, 3):
        rows = sum(part.shape[0] for part in x)
        if named.get("group_type") != 2:
            return [product([rows], weights[0])]
        return [product([len(weights) if groups is None else len(groups), rows], weights[0])]
    if split == 0:
        return [product(part.shape[:-1], weight) for part, weight in zip(x, weights, strict=True)]
    if not isinstance(groups, list):
        raise RuntimeError(
            "npu_grouped_matmul: split_item=1 needs group_list as a list of integers"
        )
    if not named.get("group_list_type"):
        groups = [end - start for start, end in zip([0, *groups], groups, strict=False)]
    return [product([rows], weights[i % len(weights)]) for i, rows in enumerate(groups)]


@shapes("npu_moe_gating_top_k_softmax")
def _gating(x: Tensor, _finished: Any = None, k: int = 1) -> tuple[Tensor, ...]:
    scores = x.new_empty([*x.shape[:-1], k])
    return scores, like(scores, torch.int32), like(scores, torch.int32)


@shapes("npu_moe_init_routing")
def _init_routing(x: Tensor, rows: Tensor, _experts: Tensor, active: int) -> tuple[Tensor, ...]:
    tokens, k = rows.shape
    indices = rows.new_empty([tokens * k])
    return x.new_empty([min(tokens, active) * k, x.shape[1]]), indices, like(indices)


@shapes("npu_moe_token_permute")
def _permute(tokens: Tensor, indices: Tensor, limit: int | None = None, *_: Any) -> Any:
    count = indices.numel()
    kept = min(limit, count) if limit and limit > 0 else count + (limit or 0)
    return tokens.new_empty([kept, tokens.shape[1]]), tokens.new_empty([count], dtype=torch.int32)


@shapes("_moe_token_permute_backward")
def _permute_backward(gradient: Tensor, _indices: Tensor, sizes: list[int]) -> Tensor:
    return gradient.new_empty(sizes)


@shapes("npu_moe_token_unpermute")
def _unpermute(tokens: Tensor, indices: Tensor, odds: Tensor | None = None, *_: Any) -> Tensor:
    return tokens.new_empty([(indices if odds is None else odds).shape[0], tokens.shape[-1]])


@shapes("npu_moe_token_unpermute_grad")
def _unpermute_backward(
    tokens: Tensor, _dy: Tensor, _indices: Tensor, odds: Any = None, *_: Any
) -> Any:
    return like(tokens), tokens.new_empty([0]) if odds is None else like(odds)
