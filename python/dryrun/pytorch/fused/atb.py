"""ATB's operators. Most only write into tensors that they are given, and need nothing here."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dryrun import runs
from dryrun.pytorch.fused.registry import around, composed, like, shapes

_rotary_tables: list[Tensor] = []


@shapes("_npu_paged_attention_get_workspace")
def _workspace(query: Tensor, *_: Any) -> Tensor:
    """The size is unknown. The report says so, as for any operator without a rule."""
    return query.new_empty([0], dtype=torch.uint8)


@around("_npu_rotary_embedding")
def _rotate(launch: Callable[[], None], positions: Tensor, cos_sin_cache: Tensor, **_: Any) -> None:
    """torch_npu keeps cos and sin for both styles from the first call on, and picks rows of two."""
    if not _rotary_tables and cos_sin_cache.device.type == "npu":
        _rotary_tables.extend(like(cos_sin_cache) for _ in range(4))
        runs.current().cleanup.callback(_rotary_tables.clear)
    rows = [table.new_empty([positions.numel(), table.shape[-1]]) for table in _rotary_tables[:2]]
    launch()
    del rows


@shapes("npu_multi_head_latent_attention")
def _latent_attention(query: Tensor, query_rope: Tensor, *_: Any, **__: Any) -> Tensor:
    return like(query, query_rope.dtype)


@shapes("npu_ring_mla")
def _ring_attention(query: Tensor, *others: Any, **_: Any) -> tuple[Tensor, Tensor]:
    value, heads, tokens = others[3], others[6], query.shape[0]
    sums = query.new_empty([heads, tokens], dtype=torch.float32)
    return query.new_empty([tokens, heads, value.shape[2]]), sums


@composed("npu_paged_cache_load")
def _load(keys: Tensor, values: Tensor, table: Tensor, lengths: Tensor, **named: Any) -> Any:
    tokens = sum(lengths.tolist()[-1 if named["cumsum"] else 0 :])
    key, value = (cache.new_empty([tokens, *cache.shape[2:]]) for cache in (keys, values))
    load = torch.ops.atb.npu_paged_cache_load.out
    return load(keys, values, table, lengths, **named, key=key, value=value)
