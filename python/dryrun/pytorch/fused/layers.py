"""Fused norms, activations, losses and casts."""

from typing import Any

import torch
from torch import Tensor

from dryrun.pytorch.fused.registry import derivative, like, operator


@operator(
    "fast_gelu(Tensor self) -> Tensor",
    "npu_fast_gelu(Tensor self) -> Tensor",
    "npu_fast_gelu_backward(Tensor grad, Tensor self) -> Tensor",
    "npu_gelu(Tensor self, *, str approximate='none') -> Tensor",
    "npu_gelu_backward(Tensor grad_output, Tensor self, *, str approximate='none') -> Tensor",
    "npu_mish(Tensor self) -> Tensor",
    "npu_mish_backward(Tensor grad, Tensor self) -> Tensor",
    "npu_silu(Tensor self) -> Tensor",
    "npu_silu_backward(Tensor grad_output, Tensor self, Tensor result) -> Tensor",
    "npu_dropout_backward(Tensor grad_output, Tensor mask, float p) -> Tensor",
    """npu_scaled_masked_softmax(Tensor x, Tensor mask, Scalar scale=1, bool fixed_triu_mask=False)
    -> Tensor""",
    """npu_scaled_masked_softmax_backward(Tensor y_grad, Tensor y, Tensor mask, Scalar scale,
    bool fixed_triu_mask) -> Tensor""",
)
def _like_first(first: Tensor, *_: Any, **__: Any) -> Tensor:
    return like(first)


derivative("fast_gelu", "npu_fast_gelu_backward", "self")
derivative("npu_fast_gelu", "npu_fast_gelu_backward", "self")
derivative("npu_gelu", "npu_gelu_backward", "self")
derivative("npu_mish", "npu_mish_backward", "self")
derivative("npu_silu", "npu_silu_backward", "self", result=0)
derivative("npu_scaled_masked_softmax", "npu_scaled_masked_softmax_backward", "x", y=0)


@operator("_npu_dropout(Tensor self, float p) -> (Tensor, Tensor)")
def _dropout(x: Tensor, _probability: float) -> tuple[Tensor, Tensor]:
    return like(x), x.new_empty([(x.numel() + 127) // 128 * 16], dtype=torch.uint8)


derivative("_npu_dropout", "npu_dropout_backward", "self", mask=1)


@operator("npu_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)")
def _rms_norm(x: Tensor, gamma: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    kept = x.dim() - gamma.dim()
    if kept < 0 or x.shape[kept:] != gamma.shape:
        raise RuntimeError(
            f"npu_rms_norm: gamma {list(gamma.shape)} must be the end of {list(x.shape)}"
        )
    return like(x), x.new_empty([*x.shape[:kept], *[1] * gamma.dim()], dtype=torch.float32)


@operator(
    "npu_rms_norm_backward(Tensor dy, Tensor self, Tensor gamma, Tensor rstd) -> (Tensor, Tensor)"
)
def _rms_norm_backward(
    _dy: Tensor, x: Tensor, gamma: Tensor, _rstd: Tensor
) -> tuple[Tensor, Tensor]:
    return like(x), like(gamma, torch.float32)


derivative("npu_rms_norm", "npu_rms_norm_backward", "self gamma", rstd=1)


@operator(
    """npu_add_rms_norm(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06)
    -> (Tensor, Tensor, Tensor)"""
)
def _add_rms_norm(x1: Tensor, _x2: Tensor, gamma: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return (*_rms_norm(x1, gamma), like(x1))


@operator(
    """npu_rotary_mul(Tensor self, Tensor r1, Tensor r2, str rotary_mode='half',
    Tensor? rotate=None)
    -> Tensor"""
)
def _rotary_mul(x: Tensor, cos: Tensor, sin: Tensor, *_: Any) -> Tensor:
    return x.new_empty(torch.broadcast_shapes(x.shape, cos.shape, sin.shape))


@operator(
    """npu_rotary_mul_backward(Tensor grad, Tensor self, Tensor r1, Tensor r2,
    str rotary_mode='half')
    -> (Tensor, Tensor, Tensor)"""
)
def _rotary_mul_backward(_grad: Tensor, x: Tensor, cos: Tensor, sin: Tensor, *_: Any) -> Any:
    return like(x), like(cos), like(sin)


derivative("npu_rotary_mul", "npu_rotary_mul_backward", "self r1 r2")


@operator("npu_swiglu(Tensor self, int dim=-1) -> Tensor")
def _halved(x: Tensor, dim: int = -1) -> Tensor:
    if x.shape[dim] % 2:
        raise RuntimeError(
            f"a gated activation halves dimension {dim}, whose size {x.shape[dim]} is odd"
        )
    return like(x.narrow(dim, 0, x.shape[dim] // 2))


@operator(
    """npu_geglu(Tensor self, int dim=-1, int approximate=1, bool activate_left=False)
    -> (Tensor, Tensor)"""
)
def _geglu(x: Tensor, dim: int = -1, *_: Any) -> tuple[Tensor, Tensor]:
    return _halved(x, dim), _halved(x, dim)


@operator(
    "npu_swiglu_backward(Tensor grad_output, Tensor self, int dim=-1) -> Tensor",
    """npu_geglu_grad(Tensor grad_output, Tensor self, Tensor gelu, int dim=-1, int approximate=1,
    bool activate_left=False) -> Tensor""",
)
def _like_second(_first: Tensor, second: Tensor, *_: Any) -> Tensor:
    return like(second)


derivative("npu_swiglu", "npu_swiglu_backward", "self")
derivative("npu_geglu", "npu_geglu_grad", "self", gelu=1)

_LOSS_SETTINGS = """str reduction='mean', int ignore_index=-100, float label_smoothing=0.0,
    float lse_square_scale_for_zloss=0.0"""


@operator(
    f"""npu_cross_entropy_loss(Tensor input, Tensor target, Tensor? weight=None, {_LOSS_SETTINGS},
    bool return_zloss=False) -> (Tensor, Tensor, Tensor, Tensor)"""
)
def _cross_entropy(
    x: Tensor, _target: Tensor, _weight: Any = None, reduction: str = "mean", *_: Any
) -> Any:
    if x.dim() != 2:
        raise RuntimeError(f"npu_cross_entropy_loss: expected 2-D logits, but got {list(x.shape)}")
    loss = x.new_empty([x.shape[0] if reduction == "none" else 1])
    return loss, like(x), like(loss), x.new_empty([x.shape[0]])


operator(
    f"""npu_cross_entropy_loss_backward(Tensor grad_loss, Tensor log_prob, Tensor target,
    Tensor? weight=None, Tensor? grad_zloss=None, Tensor? lse_for_zloss=None, {_LOSS_SETTINGS})
    -> Tensor"""
)(_like_second)
derivative(
    "npu_cross_entropy_loss",
    "npu_cross_entropy_loss_backward",
    "input",
    log_prob=1,
    lse_for_zloss=3,
)


@operator(
    """npu_dynamic_quant(Tensor input, *, Tensor? smooth_scales=None, Tensor? group_index=None,
    ScalarType? dst_type=None) -> (Tensor, Tensor)"""
)
def _dynamic_quant(x: Tensor, **named: Any) -> tuple[Tensor, Tensor]:
    if named.get("dst_type") not in (None, torch.int8):
        raise NotImplementedError("dryrun simulates npu_dynamic_quant for int8 only")
    return like(x, torch.int8), x.new_empty(x.shape[:-1], dtype=torch.float32)


@operator("npu_bmmV2(Tensor self, Tensor mat2, int[] output_sizes) -> Tensor")
def _product(left: Tensor, right: Tensor, sizes: list[int]) -> Tensor:
    return left.new_empty(sizes or (left @ right).shape)


@operator("npu_transpose(Tensor self, int[] perm, bool require_contiguous=True) -> Tensor")
def _transpose(x: Tensor, order: list[int], *_: Any) -> Tensor:
    return like(x.permute(order))
