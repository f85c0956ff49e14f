"""PyTorch's attention kernels for CUDA."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dryrun.pytorch.fused.reference.registry import gradients, reference
from dryrun.pytorch.fused.reference.softmax_attention import Attended, Dropout, attend, band

_FLASH, _EFFICIENT, _CUDNN = (
    f"aten::_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn")
)
_SAVED = "logsumexp cum_seq_q cum_seq_k max_q max_k philox_seed philox_offset grad_input_mask"


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    dropout: Dropout,
    is_causal: bool,
    scale: float | None,
) -> Attended:
    hidden = band(query.shape[2], key.shape[2], math.inf, 0) if is_causal else None
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    return attend(query, key, value, scale, hidden=hidden, bias=bias, dropout=dropout)


def _forward(query: Tensor, key: Tensor, value: Tensor, p: float, *settings: Any) -> Attended:
    bias, is_causal, scale = settings
    result = _attend(query, key, value, bias, dropout := Dropout(p), is_causal, scale)
    dropout.remember(result.output.to(query.dtype))
    return result


def _unwritten(count: int) -> list[Tensor]:
    """Results that only the kernel's own gradient reads, and ours does not."""
    return [torch.empty(0)] * count


def _last_key_bias(query: Tensor, key: Tensor) -> Tensor:
    """Flash attention aligns a causal mask with the last key, and the others with the first."""
    hidden = band(query.shape[2], key.shape[2], math.inf, 0, key.shape[2] - query.shape[2])
    return torch.zeros(hidden.shape).masked_fill(hidden, -math.inf)


@reference(_FLASH)
def _flash(
    query: Tensor, key: Tensor, value: Tensor, dropout_p: float, is_causal: bool, scale: Any
) -> Any:
    bias = _last_key_bias(query, key) if is_causal else None
    result = _forward(query, key, value, dropout_p, bias, False, scale)
    return result.output, result.logsumexp, *_unwritten(7)


@reference(_EFFICIENT, ignores="compute_log_sumexp")
def _efficient(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: Any,
) -> Any:
    result = _forward(query, key, value, dropout_p, attn_bias, is_causal, scale)
    padded = functional.pad(result.logsumexp[..., 0], [0, -query.shape[2] % 32], value=math.inf)
    return result.output, padded, *_unwritten(2)


@reference(_CUDNN, ignores="compute_log_sumexp")
def _cudnn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: Any,
) -> Any:
    result = _forward(query, key, value, dropout_p, attn_bias, is_causal, scale)
    return result.output, result.logsumexp, *_unwritten(7)


@reference(f"{_FLASH}_backward", ignores=_SAVED)
def _flash_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    dropout_p: float,
    is_causal: bool,
    scale: Any,
) -> Any:
    bias = _last_key_bias(query, key) if is_causal else None
    return _backward(query, key, value, out, dropout_p, False, scale, bias, grad_out)[:3]


@reference(f"{_CUDNN}_backward", ignores=_SAVED)
def _cudnn_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    attn_bias: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: Any,
) -> Any:
    return _backward(query, key, value, out, dropout_p, is_causal, scale, attn_bias, grad_out)[:3]


@reference(f"{_EFFICIENT}_backward", ignores=_SAVED)
def _backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    dropout_p: float,
    is_causal: bool,
    scale: Any,
    attn_bias: Tensor | None,
    grad_out_: Tensor,
) -> Any:
    dropout = Dropout(dropout_p, out)

    def output(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
        return _attend(query, key, value, bias, dropout, is_causal, scale).output

    return gradients(output, [query, key, value, attn_bias], grad_out_)
