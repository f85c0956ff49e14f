"""Fused routing and products for mixtures of experts."""

from typing import Any

import torch
from torch import Tensor

from dryrun.pytorch.fused.registry import derivative, like, operator

_GROUPED_LISTS = ", ".join(
    f"Tensor[]? {name}=None"
    for name in (
        "bias",
        "scale",
        "offset",
        "antiquant_scale",
        "antiquant_offset",
        "per_token_scale",
    )
)
_GROUPED_SETTINGS = """int? split_item=0, int? group_type=None, int? group_list_type=0,
    int? act_type=0, int[]? tuning_config=None, ScalarType? output_dtype=None"""


@operator(
    f"""npu_grouped_matmul(Tensor[] x, Tensor[] weight, *, {_GROUPED_LISTS},
    Tensor? group_list=None,
    {_GROUPED_SETTINGS}) -> Tensor[]""",
    f"""npu_grouped_matmul.List(Tensor[] x, Tensor[] weight, *, {_GROUPED_LISTS},
    int[]? group_list=None, {_GROUPED_SETTINGS}) -> Tensor[]""",
)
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


@operator(
    """npu_moe_gating_top_k_softmax(Tensor x, Tensor? finished=None, int k=1)
    -> (Tensor, Tensor, Tensor)"""
)
def _gating(x: Tensor, _finished: Any = None, k: int = 1) -> tuple[Tensor, ...]:
    scores = x.new_empty([*x.shape[:-1], k])
    return scores, like(scores, torch.int32), like(scores, torch.int32)


@operator(
    """npu_moe_init_routing(Tensor x, Tensor row_idx, Tensor expert_idx, int active_num)
    -> (Tensor, Tensor, Tensor)"""
)
def _init_routing(x: Tensor, rows: Tensor, _experts: Tensor, active: int) -> tuple[Tensor, ...]:
    tokens, k = rows.shape
    indices = rows.new_empty([tokens * k])
    return x.new_empty([min(tokens, active) * k, x.shape[1]]), indices, like(indices)


@operator(
    """npu_moe_token_permute(Tensor tokens, Tensor indices, int? num_out_tokens=None,
    bool padded_mode=False) -> (Tensor, Tensor)"""
)
def _permute(tokens: Tensor, indices: Tensor, limit: int | None = None, *_: Any) -> Any:
    count = indices.numel()
    kept = min(limit, count) if limit and limit > 0 else count + (limit or 0)
    return tokens.new_empty([kept, tokens.shape[1]]), tokens.new_empty([count], dtype=torch.int32)


# Not torch_npu's own name for it: that one takes the tokens, where only their shape is saved.
@operator(
    """_moe_token_permute_backward(Tensor gradient, Tensor sorted_indices, SymInt[] tokens_size)
    -> Tensor"""
)
def _permute_backward(gradient: Tensor, _indices: Tensor, sizes: list[int]) -> Tensor:
    return gradient.new_empty(sizes)


derivative("npu_moe_token_permute", "_moe_token_permute_backward", "tokens", sorted_indices=1)

_UNPERMUTE_SETTINGS = "Tensor? probs=None, bool padded_mode=False, int[]? restore_shape=None"


@operator(
    f"""npu_moe_token_unpermute(Tensor permuted_tokens, Tensor sorted_indices,
    {_UNPERMUTE_SETTINGS})
    -> Tensor"""
)
def _unpermute(tokens: Tensor, indices: Tensor, odds: Tensor | None = None, *_: Any) -> Tensor:
    return tokens.new_empty([(indices if odds is None else odds).shape[0], tokens.shape[-1]])


@operator(
    f"""npu_moe_token_unpermute_grad(Tensor permuted_tokens, Tensor grad_unpermuted_tokens,
    Tensor sorted_indices, {_UNPERMUTE_SETTINGS}) -> (Tensor, Tensor)"""
)
def _unpermute_backward(
    tokens: Tensor, _dy: Tensor, _indices: Tensor, odds: Any = None, *_: Any
) -> Any:
    return like(tokens), tokens.new_empty([0]) if odds is None else like(odds)


derivative("npu_moe_token_unpermute", "npu_moe_token_unpermute_grad", "permuted_tokens probs")
