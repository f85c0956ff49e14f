"""Operators that quantise, and products of quantised or transposed matrices."""

from typing import Any

import torch
from torch import Tensor

from dryrun.pytorch.fused import dtypes
from dryrun.pytorch.fused.registry import is_transposed, like, shapes


def blocks(size: Any, block: int) -> Any:
    return (size + block - 1) // block


def mx_scales(x: Tensor, axis: int = -1, block: int = 32) -> Tensor:
    """One byte for each block along an axis, stored in pairs."""
    sizes = list(x.shape)
    sizes[axis] = blocks(sizes[axis], 2 * block)
    return x.new_empty([*sizes, 2], dtype=torch.uint8)


def _floats(x: Tensor, shape: Any) -> Tensor:
    return x.new_empty(shape, dtype=torch.float32)


@shapes("npu_quantize")
def _quantize(x: Tensor, _scales: Any, _zeros: Any, dtype: int, _axis: int, divides: bool) -> Any:
    stored = dtypes.stored_as(dtype)
    return dtypes.packed(x, 8 if stored == torch.int32 and not divides else 1, stored)


@shapes("npu_dynamic_quant")
def _dynamic(x: Tensor, *, dst_type: int | None, quant_mode: str, **_: Any) -> Any:
    scales = {"pertensor": [1], "perchannel": [*x.shape[:-2], x.shape[-1]]}
    return dtypes.quantised(x, dst_type), _floats(x, scales.get(quant_mode, x.shape[:-1]))


@shapes("npu_dynamic_block_quant")
def _by_blocks(x: Tensor, *, row_block_size: int, col_block_size: int, **named: Any) -> Any:
    *batch, rows, columns = x.shape
    scales = _floats(x, [*batch, blocks(rows, row_block_size), blocks(columns, col_block_size)])
    return like(x, dtypes.stored_as(named["dst_type"])), scales


@shapes("npu_dynamic_mx_quant")
def _mx(x: Tensor, *, axis: int, dst_type: int, block_size: int, **_: Any) -> Any:
    return dtypes.quantised(x, dst_type), mx_scales(x, axis, block_size)


@shapes("npu_dynamic_block_mx_quant")
def _mx_by_blocks(x: Tensor, *, dst_type: int, **_: Any) -> tuple[Tensor, ...]:
    return dtypes.quantised(x, dst_type), mx_scales(x), mx_scales(x, -2)


@shapes("npu_dynamic_mx_quant_with_dual_axis")
def _mx_on_two_axes(x: Tensor, *, dst_type: int, **_: Any) -> tuple[Tensor, ...]:
    values = dtypes.quantised(x, dst_type)
    return values, mx_scales(x), like(values), mx_scales(x, -2)


@shapes("npu_grouped_dynamic_mx_quant")
def _mx_by_groups(x: Tensor, groups: Tensor, *, dst_type: int, **_: Any) -> tuple[Tensor, Tensor]:
    scales = x.new_empty([x.shape[0] // 64 + groups.shape[0], x.shape[1], 2], dtype=torch.uint8)
    return dtypes.quantised(x, dst_type), scales


@shapes("npu_kronecker_quant")
def _kronecker(x: Tensor, _left: Any, _right: Any, _clip: Any, dtype: int | None, *_: Any) -> Any:
    if dtypes.is_fp4(dtype):
        return dtypes.quantised(x.flatten(1), dtype), mx_scales(x.flatten(1))
    return dtypes.packed(x, 8, torch.int32), _floats(x, x.shape[:1])


# A card fills the last result of these two only if the input needs a gradient, and they have none.
@shapes("npu_rms_norm_dynamic_mx_quant")
def _norm_to_mx(x: Tensor, _gamma: Tensor, *, dst_type: int, **_: Any) -> tuple[Tensor, ...]:
    return dtypes.quantised(x, dst_type), mx_scales(x), _floats(x, [0])


@shapes("npu_add_rms_norm_dynamic_mx_quant")
def _add_norm_to_mx(x: Tensor, *_: Tensor, dst_type: int, **__: Any) -> tuple[Tensor, ...]:
    return dtypes.quantised(x, dst_type), like(x), mx_scales(x), _floats(x, [0])


@shapes("npu_add_rms_norm_dynamic_quant")
def _add_norm_dynamic(x: Tensor, *_: Tensor, **named: Any) -> tuple[Tensor, ...]:
    smooths_twice = named["smooth_scale1"] is not None and named["smooth_scale2"] is not None
    wanted = named["output_mask"] or [True, smooths_twice]
    values = dtypes.quantised(x, named["y_dtype"])
    return (
        *(values.new_empty(values.shape if each else []) for each in wanted),
        like(x),
        *(_floats(x, x.shape[:-1] if each else []) for each in wanted),
    )


@shapes("npu_add_rms_norm_quant")
def _add_norm_static(x: Tensor, *_: Any, dst_type: int | None, **__: Any) -> tuple[Tensor, ...]:
    stored = dtypes.stored_as(dst_type)
    return like(x, stored), like(x, stored), like(x)


@shapes("npu_convert_weight_to_int4pack")
def _pack(weight: Tensor, _tiles: int) -> Tensor:
    return dtypes.packed(weight, 8, weight.dtype)


def columns_of(x: Tensor, weight: Tensor, both_fp4: bool = False) -> Any:
    """A 32-bit element can pack eight 4-bit weights, along the dimension that is contiguous."""
    if is_transposed(weight):
        return weight.shape[-1]
    if weight.dtype == torch.int32 or weight.dtype == torch.float32 != x.dtype:
        return 8 * weight.shape[-1]
    return (2 if both_fp4 else 1) * weight.shape[-1]


def _product(x: Tensor, weight: Tensor, rows: Any, columns: Any, dtype: Any) -> Tensor:
    batch = torch.broadcast_shapes(x.shape[:-2], weight.shape[:-2])
    return x.new_empty([*batch, rows, columns], dtype=dtype)


@shapes("npu_quant_matmul")
def _quantised_product(x: Tensor, weight: Tensor, _scale: Tensor, **named: Any) -> Tensor:
    fp4 = dtypes.is_fp4(named["x1_dtype"], x) and dtypes.is_fp4(named["x2_dtype"], weight)
    rows = x.shape[-2] * (2 if fp4 and is_transposed(x) else 1)
    stored = dtypes.stored_as(named["output_dtype"])
    return _product(x, weight, rows, columns_of(x, weight, fp4), stored)


@shapes("npu_weight_quant_batchmatmul")
def _quantised_weights(x: Tensor, weight: Tensor, *others: Any) -> Tensor:
    result_scale = others[2]
    dtype = x.dtype if result_scale is None else torch.int8
    return _product(x, weight, x.shape[-2], columns_of(x, weight), dtype)


@shapes("npu_matmul_compress_dequant")
def _compressed(x: Tensor, _weight: Any, _index: Any, bias: Tensor, *_: Any, **__: Any) -> Tensor:
    return x.new_empty([x.shape[0], bias.shape[1]], dtype=torch.float16)


def _rows_first(x: Tensor, weight: Tensor, usual_order: list[int], named: dict[str, Any]) -> Any:
    batch, rows, _ = x.permute(named["perm_x1"] or usual_order).shape
    columns = weight.permute(named["perm_x2"] or [0, 1, 2]).shape[2]
    if (parts := named["batch_split_factor"] or 1) > 1:
        return [parts, rows, batch * columns // parts]
    return [rows, batch, columns] if named.get("scale") is None else [rows, 1, batch * columns]


@shapes("npu_transpose_batchmatmul")
def _transposed_product(x: Tensor, weight: Tensor, **named: Any) -> Tensor:
    return x.new_empty(_rows_first(x, weight, [0, 1, 2], named))


@shapes("npu_transpose_quant_batchmatmul")
def _transposed_quantised_product(x: Tensor, weight: Tensor, dtype: int, **named: Any) -> Tensor:
    return x.new_empty(_rows_first(x, weight, [1, 0, 2], named), dtype=dtypes.stored_as(dtype))
