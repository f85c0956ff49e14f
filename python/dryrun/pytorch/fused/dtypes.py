"""Operators take a dtype as a number, because PyTorch lacks some of CANN's."""

import torch
from torch import Tensor


def _numbered(runs: dict[int, str], start: int) -> dict[str, int]:
    return {
        name: number
        for first, names in runs.items()
        for number, name in enumerate(names.split(), start + first)
    }


# What torch_npu.NAME gives: 256 more than CANN's own number.
NUMBERS = _numbered(
    {
        0: "float32 float16 int8 int32 uint8",
        6: "int16 uint16 uint32 int64 uint64 float64 bool string",
        16: "complex64 complex128",
        27: "bfloat16",
        29: "int4 uint1",
        33: """complex32 hifloat8 float8_e5m2 float8_e4m3fn float8_e8m0fnu float6_e3m2 float6_e2m3
            float4_e2m1fn_x2 float4_e1m2fn_x2""",
    },
    256,
)
# What a torch.dtype becomes when it is passed for an int.
_PYTORCH_NUMBERS = _numbered(
    {
        0: """uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128
            bool qint8 quint8 qint32 bfloat16 quint4x2""",
        23: "float8_e5m2 float8_e4m3fn",
        27: "uint16 uint32 uint64",
        44: "float8_e8m0fnu float4_e2m1fn_x2",
    },
    0,
)
_NAMES = {number: name for name, number in (*NUMBERS.items(), *_PYTORCH_NUMBERS.items())}
_STORED_AS = {
    "qint8": "int8",
    "quint8": "uint8",
    "qint32": "int32",
    "quint4x2": "int32",
    **dict.fromkeys(
        ("int4", "hifloat8", "float8_e8m0fnu", "float4_e2m1fn_x2", "float4_e1m2fn_x2"), "uint8"
    ),
}


def name_of(number: int) -> str:
    if number not in _NAMES:
        raise RuntimeError(f"{number} is not the number of a dtype")
    return _NAMES[number]


def stored_as(number: int | None, otherwise: torch.dtype = torch.int8) -> torch.dtype:
    """The dtype of a tensor that holds such elements."""
    if number is None:
        return otherwise
    name = name_of(number)
    dtype: torch.dtype = getattr(torch, _STORED_AS.get(name, name))
    return dtype


def is_fp4(number: int | None, tensor: Tensor | None = None) -> bool:
    """With no number, the tensor's own dtype decides."""
    if number is None:
        return tensor is not None and "float4" in str(tensor.dtype)
    return name_of(number).startswith("float4")


def packed(tensor: Tensor, together: int, dtype: torch.dtype) -> Tensor:
    """Like `tensor`, with several elements of its last dimension in each one."""
    *rows, columns = tensor.shape
    if columns % together:
        raise RuntimeError(f"a last size of {columns} cannot be packed {together} to an element")
    return tensor.new_empty([*rows, columns // together], dtype=dtype)


def quantised(tensor: Tensor, number: int | None) -> Tensor:
    """Like `tensor`, as int8 by default. A byte holds two fp4 values, and an int32 eight int4."""
    if number is not None and name_of(number) in ("int4", "quint4x2"):
        return packed(tensor, 8, torch.int32)
    return packed(tensor, 2 if is_fp4(number) else 1, stored_as(number))
