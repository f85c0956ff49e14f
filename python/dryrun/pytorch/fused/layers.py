"""Fused norms, activations, rotations and losses."""

from typing import Any

import torch
from torch import Tensor

from dryrun.pytorch.fused.registry import like, shapes


@shapes("_npu_dropout")
def _dropout(x: Tensor, _probability: float) -> tuple[Tensor, Tensor]:
    return like(x), x.new_empty([(x.numel() + 127) // 128 * 16], dtype=torch.uint8)


@shapes("npu_rms_norm")
def _rms_norm(x: Tensor, gamma: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    kept = x.dim() - gamma.dim()
    if kept < 0 or x.shape[kept:] != gamma.shape:
        raise RuntimeError(
            f"npu_rms_norm: gamma {list(gamma.shape)} must be the end of {list(x.shape)}"
        )
    return like(x), x.new_empty([*x.shape[:kept], *[1] * gamma.dim()], dtype=torch.float32)


@shapes("npu_rms_norm_backward")
def _rms_norm_backward(
    _dy: Tensor, x: Tensor, gamma: Tensor, _rstd: Tensor
) -> tuple[Tensor, Tensor]:
    return like(x), like(gamma, torch.float32)


@shapes("npu_add_rms_norm")
def _add_rms_norm(x1: Tensor, _x2: Tensor, gamma: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return (*_rms_norm(x1, gamma), like(x1))


@shapes("npu_mrope")
def _rotated(_positions: Tensor, query: Tensor, key: Tensor, *_: Any, **__: Any) -> Any:
    return like(query), like(key)


@shapes("npu_rotary_mul_backward")
def _rotary_mul_backward(_grad: Tensor, x: Tensor, cos: Tensor, sin: Tensor, *_: Any) -> Any:
    return like(x), like(cos), like(sin)


@shapes("npu_swiglu", "npu_clipped_swiglu")
def _halved(x: Tensor, dim: int, **_: Any) -> Tensor:
    if x.shape[dim] % 2:
        raise RuntimeError(
            f"a gated activation halves dimension {dim}, whose size {x.shape[dim]} is odd"
        )
    return like(x.narrow(dim, 0, x.shape[dim] // 2))


@shapes("npu_geglu")
def _geglu(x: Tensor, dim: int, *_: Any) -> tuple[Tensor, Tensor]:
    return _halved(x, dim), _halved(x, dim)


@shapes(
    "npu_swiglu_backward",
    "npu_geglu_grad",
    "npu_cross_entropy_loss_backward",
    "_max_pool2d_backward",
)
def _like_second(_first: Tensor, second: Tensor, *_: Any) -> Tensor:
    return like(second)


@shapes("npu_cross_entropy_loss")
def _cross_entropy(x: Tensor, _target: Tensor, _weight: Any, reduction: str, *others: Any) -> Any:
    z_scale, gives_z_loss = others[-2:]
    loss = x.new_empty([x.shape[0] if reduction == "none" else 1])
    z_loss = x.new_empty(loss.shape if gives_z_loss else [0])
    return loss, like(x), z_loss, x.new_empty([x.shape[0] if z_scale else 0])


@shapes("_bmm_v2_backward")
def _product_backward(_gradient: Tensor, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    return like(left), like(right)


@shapes("npu_bmmV2")
def _product(left: Tensor, right: Tensor, sizes: list[int]) -> Tensor:
    return left.new_empty(sizes or (left @ right).shape)


@shapes("npu_transpose")
def _transpose(x: Tensor, order: list[int], *_: Any) -> Tensor:
    return like(x.permute(order))
