"""torch.npu.FloatTensor, torch.npu.FloatStorage and their kin."""

from typing import Any

import torch

_DTYPES = {
    "BFloat16": torch.bfloat16,
    "Bool": torch.bool,
    "Byte": torch.uint8,
    "Char": torch.int8,
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "Int": torch.int32,
    "Long": torch.int64,
    "Short": torch.int16,
}


class _TensorType(type):
    dtype: torch.dtype

    def __call__(cls, *args: Any, device: Any = None) -> Any:
        card = torch.device(
            "npu", device if isinstance(device, int) else getattr(device, "index", None)
        )
        if all(isinstance(size, int) for size in args) or isinstance(args[0], torch.Size):
            return torch.empty(*args or (0,), dtype=cls.dtype, device=card)
        return torch.as_tensor(*args, dtype=cls.dtype, device=card)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, torch.Tensor) and instance.type() == cls.__name__


class _StorageType(type):
    dtype: torch.dtype

    def __call__(cls, *args: Any) -> Any:
        return torch.TypedStorage(*args, dtype=cls.dtype, device="npu")

    def __instancecheck__(cls, instance: Any) -> bool:
        is_storage = isinstance(instance, torch.TypedStorage)
        return is_storage and (instance.dtype, instance.device.type) == (cls.dtype, "npu")


# Tensor.type() takes a class by its full name.
TYPES = {
    f"{prefix}{suffix}": kind(f"torch.npu.{prefix}{suffix}", (), {"dtype": dtype})
    for prefix, dtype in _DTYPES.items()
    for suffix, kind in (("Tensor", _TensorType), ("Storage", _StorageType))
}
