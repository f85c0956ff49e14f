"""Fused attention. Layouts: B batch, S sequence, N heads, D head size, H = N * D, T all tokens."""

from typing import Any

import torch
from torch import Tensor

from dryrun.pytorch.fused.registry import like, shapes

_TRAINING_LAYOUTS = ("BSH", "SBH", "BSND", "BNSD", "TND")


def _sizes(tensor: Tensor, layout: str, heads: int) -> dict[str, Any]:
    if tensor.dim() != len(layout):
        raise RuntimeError(
            f"the layout {layout} needs {len(layout)} dimensions, not {tensor.dim()}"
        )
    sizes = dict(zip(layout, tensor.shape, strict=True))
    if "H" in sizes:
        if sizes["H"] % heads:
            raise RuntimeError(f"{heads} heads do not divide the hidden size {sizes['H']}")
        sizes.update(N=heads, D=sizes["H"] // heads)
    return sizes


def _output(
    query: Tensor, sizes: dict[str, Any], layout: str, head_size: Any, dtype: Any = None
) -> Tensor:
    sizes = {**sizes, "D": head_size, "H": sizes["N"] * head_size}
    return query.new_empty([sizes[letter] for letter in layout], dtype=dtype)


def _training_outputs(
    query: Tensor, key: Tensor, value: Tensor, heads: int, layout: str
) -> list[Tensor]:
    layout = layout.upper()
    if layout not in _TRAINING_LAYOUTS:
        raise RuntimeError(
            f"input_layout must be one of {', '.join(_TRAINING_LAYOUTS)}, not {layout}"
        )
    sizes = _sizes(query, layout, heads)
    # Key and value have the same heads, which may be fewer than the query's.
    output = _output(query, sizes, layout, sizes["D"] * value.shape[-1] // key.shape[-1])
    rows = [sizes[letter] for letter in ("TN" if layout == "TND" else "BNS")]
    statistics = [query.new_empty([*rows, 8], dtype=torch.float32) for _ in range(2)]
    return [output, *statistics, query.new_empty([0])]


@shapes("npu_fusion_attention")
def _fusion_attention(
    query: Tensor, key: Tensor, value: Tensor, heads: int, layout: str, *_: Any
) -> Any:
    return (*_training_outputs(query, key, value, heads, layout), 0, 0, 0)


@shapes("npu_fusion_attention_v3")
def _fusion_attention_v3(
    query: Tensor, key: Tensor, value: Tensor, heads: int, layout: str, *_: Any
) -> Any:
    seed, offset = (query.new_empty([1], dtype=torch.int64) for _ in range(2))
    return (*_training_outputs(query, key, value, heads, layout), seed, offset)


@shapes("npu_fusion_attention_grad", "npu_fusion_attention_grad_v3")
def _fusion_attention_grad(query: Tensor, key: Tensor, value: Tensor, *_: Any, **named: Any) -> Any:
    inputs = (query, key, value, named.get("pse"), named.get("sink"))
    return tuple(query.new_empty([0]) if tensor is None else like(tensor) for tensor in inputs)


def _inference_dtype(query: Tensor, named: dict[str, Any]) -> Any:
    if named.get("quant_scale2") is not None:
        return torch.int8
    return torch.float16 if query.dtype == torch.int8 else query.dtype


def _layouts(named: dict[str, Any]) -> tuple[str, str]:
    """X_Y reads X and writes Y."""
    given, _, written = named.get("input_layout", "BSH").partition("_")
    return given, written or given


@shapes("npu_prompt_flash_attention", "npu_incre_flash_attention")
def _flash_attention(query: Tensor, _key: Tensor, _value: Tensor, **named: Any) -> Tensor:
    given, written = _layouts(named)
    sizes = _sizes(query, given, named.get("num_heads", 1))
    return _output(query, sizes, written, sizes["D"], _inference_dtype(query, named))


@shapes("npu_fused_infer_attention_score")
def _infer_attention_score(query: Tensor, key: Tensor, value: Tensor, **named: Any) -> Any:
    given, written = _layouts(named)
    sizes = _sizes(query, given, named.get("num_heads", 1))
    # This holds for a paged cache too, whatever its layout.
    head_size = sizes["D"] * value.numel() // key.numel() if key.numel() else sizes["D"]
    rows = [sizes[letter] for letter in ("TN" if "T" in given else "BNS")]
    lse = query.new_empty([*rows, 1] if named.get("softmax_lse_flag") else [0], dtype=torch.float32)
    return _output(query, sizes, written, head_size, _inference_dtype(query, named)), lse
