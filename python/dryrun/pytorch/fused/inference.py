"""Attention over a cache, and the operators that fill one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dryrun.pytorch.fused import attention, dtypes
from dryrun.pytorch.fused.registry import around, like, shapes

_SCORE = "npu_fused_infer_attention_score"


def _layouts(layout: str) -> tuple[str, str]:
    """X_Y reads X and writes Y."""
    given, _, written = layout.partition("_")
    return given, written or given


def _result_dtype(query: Tensor, named: dict[str, Any]) -> torch.dtype:
    if named.get("quant_scale2", named.get("quant_scale_out")) is not None:
        return dtypes.stored_as(named.get("out_dtype"))
    if query.element_size() > 1:
        return query.dtype
    rope = named.get("query_rope")
    return dtypes.stored_as(named.get("out_dtype"), torch.float16 if rope is None else rope.dtype)


@shapes("npu_prompt_flash_attention", "npu_incre_flash_attention")
def _flash_attention(query: Tensor, *_: Tensor, **named: Any) -> Tensor:
    given, written = _layouts(named["input_layout"])
    sizes = attention.sizes_of(query, given, named["num_heads"])
    return attention.output(query, sizes, written, sizes["D"], _result_dtype(query, named))


def _value_head_size(value: Tensor, layout: str, heads: int, named: dict[str, Any]) -> Any:
    is_paged = named["block_table"] is not None
    if is_paged and value.dim() == 5:
        size = value.shape[2] * value.shape[4]
    elif value.dim() == 3 and (is_paged or "H" in layout):
        size = value.shape[2] // (named["num_key_value_heads"] or heads)
    else:
        size = value.shape[-1]
    if value.dtype == torch.int32:
        return 8 * size
    return 2 * size if dtypes.is_fp4(named.get("value_dtype"), value) else size


@shapes(_SCORE, f"{_SCORE}_v2")
def _attention_score(query: Tensor, _key: Tensor, value: Tensor, **named: Any) -> Any:
    given, written = _layouts(named["input_layout"])
    heads = named["num_heads" if "num_heads" in named else "num_query_heads"]
    sizes = attention.sizes_of(query, given, heads)
    head_size = _value_head_size(value, given, heads, named) or sizes["D"]
    result = attention.output(query, sizes, written, head_size, _result_dtype(query, named))
    if named.get("softmax_lse_flag") or named.get("return_softmax_lse"):
        return result, attention.statistic(query, sizes, 1)
    return result, query.new_empty([0], dtype=torch.float32)


_WITH_LISTED_OUTPUTS = (f"{_SCORE}.out", f"{_SCORE}_v2.out", "npu_hans_encode.out")


@shapes(*_WITH_LISTED_OUTPUTS)
def _nothing_new(*_: Any, out: list[Tensor], **__: Any) -> tuple[None, ...]:
    return (None,) * len(out)


@around(*_WITH_LISTED_OUTPUTS)
def _return_outputs(launch: Callable[[], Any], out: list[Tensor], **_: Any) -> tuple[Tensor, ...]:
    # A schema cannot say that its results are the elements of a list.
    launch()
    return tuple(out)


@shapes(f"_{_SCORE}_get_max_workspace", f"_{_SCORE}_v2_get_max_workspace")
def _workspace(query: Tensor, *_: Any, **__: Any) -> Tensor:
    """The size depends on the card, so the record gives it."""
    return query.new_empty([0])


@shapes("npu_attention_update")
def _merge(sums: list[Tensor], parts: list[Tensor], update_type: int) -> Any:
    return like(parts[0]), like(sums[0]) if update_type == 1 else None


@shapes("npu_chunk_gated_delta_rule")
def _delta_rule(_query: Tensor, _key: Tensor, value: Tensor, **named: Any) -> tuple[Tensor, Tensor]:
    return like(value, torch.bfloat16), like(named["initial_state"])


@shapes("npu_kv_rmsnorm_rope_cache")
def _latent_cache(kv: Tensor, gamma: Tensor, cos: Tensor, *others: Tensor, **named: Any) -> Any:
    value = named["v"]
    has_value = value is not None and value.dim() == 4 and value.shape[3] == 128
    widths = (192, 128) if has_value else (cos.shape[3], gamma.shape[0])
    return (*others[-2:], *(kv.new_empty([*kv.shape[:3], width]) for width in widths))


def _latent_queries(x: Tensor, weight_uk: Tensor, sin: Tensor, quantised: bool) -> list[Any]:
    """The query, its rotary part, and its scales if it is quantised."""
    heads, _, rank = weight_uk.shape
    rows = [*x.shape[:-1], heads]
    scales = x.new_empty([x.shape[:-1].numel(), heads, 1], dtype=torch.float32)
    return [
        x.new_empty([*rows, rank], dtype=x.dtype if quantised else torch.bfloat16),
        x.new_empty([*rows, sin.shape[-1]], dtype=torch.bfloat16),
        scales if quantised else None,
    ]


@shapes("npu_mla_prolog_v2")
def _prologue_v2(x: Tensor, *others: Tensor, **named: Any) -> Any:
    weight_uk, sin, caches = others[2], others[6], others[-2:]
    quantised = x.dtype == torch.int8 and named["quant_scale_ckv"] is not None
    query, rope, scales = _latent_queries(x, weight_uk, sin, quantised)
    return query, rope, *caches, scales if quantised else x.new_empty([1], dtype=torch.float32)


@shapes("npu_mla_prolog_v3")
def _prologue_v3(x: Tensor, down: Tensor, up: Tensor, *others: Tensor, **named: Any) -> Any:
    weight_uk, sin, mode = others[0], others[4], named["weight_quant_mode"]
    quantised = mode >= 2 and named["kv_cache_quant_mode"] == 1
    query, rope, scales = _latent_queries(x, weight_uk, sin, quantised)
    gives_norm, rank = named["query_norm_flag"], down.shape[1]
    norm_scales = x.new_empty(
        [x.shape[:-1].numel(), rank // 32 if mode == 3 else 1] if gives_norm and mode else [0],
        dtype=named["dequant_scale_x"].dtype if mode == 3 else torch.float32,
    )
    return (
        query,
        rope,
        scales if quantised else x.new_empty([0], dtype=torch.float32),
        up.new_empty([*x.shape[:-1], rank] if gives_norm else [0]),
        norm_scales,
    )
