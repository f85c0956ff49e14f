"""torch_npu's casts of dtype and format."""

from typing import Any

import torch
from torch import Tensor

from dryrun.pytorch import formats, launches
from dryrun.pytorch.fused import dtypes
from dryrun.pytorch.fused.registry import composed, like


@composed("_npu_dtype_cast")
def _copy_as(x: Tensor, dtype: torch.dtype) -> Tensor:
    # Unlike Tensor.to, it always copies, and really gives float64.
    return like(x, dtype).copy_(x)


@composed("npu_dtype_cast")
def _cast(x: Tensor, dtype: int, input_dtype: int | None) -> Tensor:
    unpacks = dtypes.is_fp4(input_dtype, x)
    packs = dtypes.is_fp4(dtype) or dtypes.name_of(dtype) == "int4"
    if not (packs or unpacks):
        return _copy_as(x, dtypes.stored_as(dtype))
    whole = torch.empty([*x.shape[:-1], x.shape[-1] * (2 if unpacks else 1)], device="meta")
    shape = dtypes.packed(whole, 2 if packs else 1, whole.dtype).shape
    result = x.new_empty(shape, dtype=dtypes.stored_as(dtype))
    launches.launch("npu_dtype_cast", [x], [result])
    return result


@composed("npu_format_cast", "npu_format_cast.Tensor")
def _format_cast(x: Tensor, target: "int | Tensor", **_: Any) -> Tensor:
    return formats.npu_format_cast(x, target)
