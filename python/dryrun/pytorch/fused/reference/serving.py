"""What serving engines call around attention: paged caches, rotations, sampling and ATB."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from dryrun.pytorch.fused.reference.attention import from_pages
from dryrun.pytorch.fused.reference.layers import rotary_mul
from dryrun.pytorch.fused.reference.registry import reference, require, wide
from dryrun.pytorch.fused.reference.softmax_attention import attend


def _write_slots(cache: Tensor, rows: Tensor, slots: Tensor) -> Tensor:
    """The cache is [pages, tokens, heads, size]. A negative slot is padding."""
    require(cache.shape[2:] == rows.shape[1:], "this layout of the cache")
    used = slots[slots >= 0].long()
    cache[used // cache.shape[1], used % cache.shape[1]] = rows[slots >= 0]
    return cache


@reference("atb::_npu_reshape_and_cache")
def _cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_indices: Tensor
) -> None:
    _write_slots(key_cache, key, slot_indices)
    _write_slots(value_cache, value, slot_indices)


@reference("npu_scatter_pa_kv_cache", ignores="cache_mode")
def _scatter_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor
) -> None:
    _cache(key, value, key_cache, value_cache, slot_mapping)


@reference("npu_scatter_pa_cache")
def _scatter_keys(key: Tensor, slot_mapping: Tensor, key_cache: Tensor) -> Tensor:
    return _write_slots(key_cache, key, slot_mapping)


@reference("npu_scatter_nd_update_")
def _scatter(x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return x.index_put_(indices.long().unbind(-1), updates)


@reference("atb::_npu_paged_attention", ignores="workspace num_heads")
def _paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    scale_value: float,
    block_table: Tensor,
    context_lens: Tensor,
    out: Tensor,
) -> None:
    require(key_cache.shape[2:] == (num_kv_heads, query.shape[-1]), "this layout of the cache")
    for item, length in enumerate(context_lens.tolist()):
        key, value = (
            from_pages(cache.transpose(1, 2), block_table[item], num_kv_heads, length)
            for cache in (key_cache, value_cache)
        )
        if length:
            found = attend(query[None, item, :, None], key, value, scale_value).output
            out[item] = found.reshape(out.shape[1:])


@reference("atb::_npu_flash_attention", "atb::_npu_flash_attention_unpad", ignores="num_kv_heads")
def _packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    seq_len: Tensor,
    scale_value: float,
    num_heads: int,
    out: Tensor,
    mask: Tensor | None = None,
) -> None:
    """A mask is added to the scores. In bfloat16 it holds ones, which count as -10,000."""
    require(query.dim() == 3 and query.shape[1] == num_heads, "this layout")
    require(mask is None or mask.dim() == 2, "a mask for each sequence")
    for start, end in itertools.pairwise([0, *seq_len.cumsum(0).tolist()]):
        inputs = [each[start:end].transpose(0, 1)[None] for each in (query, key, value)]
        bias = None if mask is None else wide(mask[: end - start, : end - start])
        if bias is not None and query.dtype == torch.bfloat16:
            bias = bias * -10000
        found = attend(inputs[0], inputs[1], inputs[2], scale_value, bias=bias).output
        out[start:end] = found[0].transpose(0, 1).reshape(out[start:end].shape)


@reference("npu_attention_update")
def _merge(lse: list[Tensor], local_out: list[Tensor], update_type: int) -> Any:
    sums = torch.stack(lse)
    merged = (sums.softmax(0)[..., None] * torch.stack(local_out)).sum(0)
    return merged, sums.logsumexp(0) if update_type else None


def _rotated_at(positions: Tensor, x: Tensor, table: Tensor, head_size: int, mode: str) -> Tensor:
    """A row of the table is cosines and then sines, for the first elements of each head."""
    require(positions.dim() == 1, "positions along several axes")
    cos, sin = (
        half.repeat(1, 2) if mode == "half" else half.repeat_interleave(2, 1)
        for half in table[positions.long()].chunk(2, -1)
    )
    heads, width = wide(x).reshape(len(positions), -1, head_size), table.shape[-1]
    turned = rotary_mul(heads[..., :width], cos[:, None], sin[:, None], mode)
    return torch.cat([turned, heads[..., width:]], -1).view(x.shape)


@reference("atb::_npu_rotary_embedding")
def _rotate_in_place(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox_style: bool,
) -> None:
    mode = "half" if is_neox_style else "interleave"
    for each in (query, key):
        each.copy_(_rotated_at(positions.flatten(), each, cos_sin_cache, head_size, mode))


@reference("npu_mrope", ignores="mrope_section")
def _mrope(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    rotary_mode: str | None,
) -> Any:
    mode = "half" if rotary_mode in (None, "half") else "interleave"
    return [_rotated_at(positions, each, cos_sin_cache, head_size, mode) for each in (query, key)]


@reference("npu_apply_rotary_pos_emb", ignores="layout")
def _rotate_both(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, rotary_mode: str) -> Any:
    return [each.copy_(rotary_mul(each, cos, sin, rotary_mode)) for each in (query, key)]


@reference("npu_interleave_rope")
def _interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return rotary_mul(torch.cat([x[..., ::2], x[..., 1::2]], -1), cos, sin, "half")


@reference("npu_top_k_top_p")
def _filter(logits: Tensor, p: Tensor | None, k: Tensor | None) -> Tensor:
    """Keeps the k largest, and of those the fewest that hold a share p of the probability."""
    rising, order = logits.sort(dim=-1, stable=True)
    if k is not None:
        least = rising.gather(-1, rising.shape[-1] - k.long()[:, None])
        rising = rising.masked_fill(rising < least, -math.inf)
    if p is not None:
        in_tail = wide(rising).softmax(-1).cumsum(-1) <= 1 - p[:, None]
        rising[:, :-1].masked_fill_(in_tail[:, :-1], -math.inf)
    return rising.scatter(-1, order, rising)
