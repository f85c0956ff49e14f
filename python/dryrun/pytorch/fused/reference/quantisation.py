"""Quantising to int8, and products of int8 matrices. Packed 4-bit and MX formats have none."""

from typing import Any

import torch
from torch import Tensor

from dryrun.pytorch.fused import dtypes
from dryrun.pytorch.fused.reference.layers import rms_norm
from dryrun.pytorch.fused.reference.registry import reference, require, wide


def _require_int8(number: int | None) -> None:
    require(number is None or dtypes.name_of(number) == "int8", "results other than int8")


def _rounded(x: Tensor, dtype: torch.dtype = torch.int8) -> Tensor:
    return x.round().double().clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def _affine(x: Tensor, scales: Tensor, zeros: Tensor | None, divides: bool) -> Tensor:
    scaled = wide(x) / scales if divides else wide(x) * scales
    return scaled if zeros is None else scaled + zeros


def dynamic(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's largest size becomes 127."""
    scale = x.abs().amax(-1, keepdim=True) / 127
    return (x / scale).nan_to_num(0).round(), scale.squeeze(-1)


@reference("npu_dynamic_quant")
def _dynamic_quant(
    input: Tensor, smooth_scales: Tensor | None, group_index: Tensor | None, dst_type: int | None
) -> tuple[Tensor, Tensor]:
    """With `group_index`, which holds each group's end, a group of rows has its own scales."""
    _require_int8(dst_type)
    if smooth_scales is not None and group_index is not None:
        rows = torch.arange(input.numel() // input.shape[-1])
        groups = torch.searchsorted(group_index.long(), rows, right=True)
        smooth_scales = smooth_scales[groups.clamp(max=len(smooth_scales) - 1)].view(input.shape)
    return dynamic(wide(input) if smooth_scales is None else wide(input) * smooth_scales)


@reference("npu_quantize")
def _quantize(
    x: Tensor, scales: Tensor, zero_points: Tensor | None, dtype: int, axis: int, div_mode: bool
) -> Tensor:
    require(dtypes.name_of(dtype) in ("qint8", "quint8", "qint32", "int8"), "this dtype")
    if scales.dim() == 1 and x.dim() > 1:
        along = [-1, *[1] * (x.dim() - 1 - axis % x.dim())]
        # Without div_mode the scales run along the last dimension unless the axis is -2.
        along = along if div_mode or axis == -2 else [-1]
        scales = scales.view(along)
        zero_points = None if zero_points is None else zero_points.view(along)
    return _rounded(_affine(x, scales, zero_points, div_mode), dtypes.stored_as(dtype))


def _add_norm(x1: Tensor, x2: Tensor, gamma: Tensor, beta: Any, epsilon: float) -> Any:
    total = wide(x1) + x2
    return rms_norm(total, gamma, epsilon)[0] + (0 if beta is None else beta), total


@reference("npu_add_rms_norm_quant")
def _add_norm_static(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    scales1: Tensor,
    zero_points1: Tensor | None,
    beta: Tensor | None,
    epsilon: float,
    div_mode: bool,
    dst_type: int | None,
) -> Any:
    _require_int8(dst_type)
    normal, total = _add_norm(x1, x2, gamma, beta, epsilon)
    return _rounded(_affine(normal, scales1, zero_points1, div_mode)), None, total


@reference("npu_add_rms_norm_dynamic_quant")
def _add_norm_dynamic(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    smooth_scale1: Tensor | None,
    smooth_scale2: Tensor | None,
    beta: Tensor | None,
    epsilon: float,
    output_mask: list[bool] | None,
    y_dtype: int | None,
) -> Any:
    _require_int8(y_dtype)
    normal, total = _add_norm(x1, x2, gamma, beta, epsilon)
    wanted = output_mask or [True, smooth_scale1 is not None and smooth_scale2 is not None]
    first, second = (
        dynamic(normal if scales is None else normal * scales) if is_wanted else (None, None)
        for scales, is_wanted in zip((smooth_scale1, smooth_scale2), wanted, strict=True)
    )
    return first[0], second[0], total, first[1], second[1]


@reference("npu_quant_matmul")
def _quantised_product(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    offset: Tensor | None,
    pertoken_scale: Tensor | None,
    bias: Tensor | None,
    output_dtype: int | None,
) -> Tensor:
    """An integer bias is added before the scales, and any other after them."""
    require(x1.dtype == x2.dtype == torch.int8, "factors other than int8")
    require(scale.is_floating_point() and scale.dim() == 1, "packed or grouped scales")
    product, stored = x1.double() @ x2.double(), dtypes.stored_as(output_dtype)
    if bias is not None and not bias.is_floating_point():
        product, bias = product + bias, None
    if stored == torch.int32:
        return product
    product = product * scale * (1 if pertoken_scale is None else pertoken_scale[:, None])
    product = sum((each for each in (offset, bias) if each is not None), product)
    return product if stored.is_floating_point else _rounded(product)


@reference("npu_weight_quant_batchmatmul")
def _quantised_weights(
    x: Tensor,
    weight: Tensor,
    antiquant_scale: Tensor,
    antiquant_offset: Tensor | None,
    bias: Tensor | None,
    antiquant_group_size: int,
) -> Tensor:
    require(weight.dtype == torch.int8 and antiquant_scale.is_floating_point(), "packed inputs")

    def by_row(factors: Tensor) -> Tensor:
        if not antiquant_group_size:
            return factors.flatten()
        return factors.repeat_interleave(antiquant_group_size, 0)[: len(weight)]

    shifted = weight.to(x.dtype) + (0 if antiquant_offset is None else by_row(antiquant_offset))
    return wide(x) @ wide(shifted * by_row(antiquant_scale)) + (0 if bias is None else bias)
