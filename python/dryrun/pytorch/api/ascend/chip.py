"""The chip and its software: versions, cores, and how it signals an overflow."""

import math
import os
import re
import warnings
from typing import Any

import torch

from dryrun import runs
from dryrun.pytorch import options, unsimulated
from dryrun.pytorch.api import devices, streams

__all__ = [
    "_is_gte_cann_version",
    "clear_npu_overflow_flag",
    "get_cann_version",
    "get_device_limit",
    "get_npu_overflow_flag",
    "get_soc_version",
    "get_stream_limit",
    "is_support_inf_nan",
    "npu_check_overflow",
    "reset_stream_limit",
    "set_device_limit",
    "set_stream_limit",
]

_CANN_PARTS = ("CANN", "COMPILER", "HCCL", "OPP", "OPP_KERNEL", "RUNTIME", "TOOLKIT")


def get_soc_version() -> int:
    return int(runs.current().profile.soc_version) or -1


def get_cann_version(module: str = "CANN") -> str:
    """Empty for the driver, which a profile does not describe."""
    release = runs.current().profile.software.cann
    # Before 8.5, the releases that torch_npu named were candidates.
    return f"{release:.1f}.{'0' if release >= 8.5 else 'RC1'}" if module in _CANN_PARTS else ""


def _release_order(version: str) -> tuple[int, int, int]:
    """8.1.RC1 comes before 8.1.0."""
    parts = re.match(r"(\d+)\.(\d+)\.(RC)?(\d+)", version, re.IGNORECASE)
    if parts is None:
        raise RuntimeError(f"{version!r} is not a CANN version, such as 8.3.RC1 or 8.5.0")
    return int(parts[1]), int(parts[2]), int(parts[4]) + (0 if parts[3] else 100)


def _is_gte_cann_version(version: str, module: str = "CANN") -> bool:
    return _release_order(get_cann_version(module)) >= _release_order(version)


def is_support_inf_nan() -> bool:
    """Otherwise results saturate, and a flag tells of the overflow."""
    chip = runs.current().profile.chip
    return chip == "950" or (chip == "a2" and os.environ.get("INF_NAN_MODE_FORCE_DISABLE") != "1")


def get_npu_overflow_flag() -> bool:
    if is_support_inf_nan():
        raise RuntimeError(
            "Unsupported api when soc_version >= Ascend910B1: this chip has no overflow flag in "
            "inf/nan mode. Use torch_npu.npu.utils.npu_check_overflow."
        )
    runs.current().note("overflow_flag", "The overflow flag was read, and guessed to be clear.")
    return False


def clear_npu_overflow_flag() -> None:
    if is_support_inf_nan():
        warnings.warn("This chip has no overflow flag to clear in inf/nan mode.", stacklevel=2)


def npu_check_overflow(grad: "float | torch.Tensor") -> bool:
    if not is_support_inf_nan():
        return get_npu_overflow_flag()
    if not isinstance(grad, float | torch.Tensor):
        raise RuntimeError(f"Unsupported type: expected a float or a tensor, not {type(grad)}")
    return not math.isfinite(grad if isinstance(grad, float) else grad.float().sum().item())


def _limit(owner: object, cube_num: int, vector_num: int) -> None:
    unsimulated.note_no_effect("A limit on cores", "times are for the whole chip")
    given = {"cube_core_num": cube_num, "vector_core_num": vector_num}
    limits = options.settings().setdefault(("cores", owner), {})
    limits.update((kind, count) for kind, count in given.items() if count != -1)


def _card(device: Any) -> int:
    if type(device) is not int:
        raise TypeError(f"device must be an int, but got {type(device).__name__}")
    if not 0 <= device < devices.device_count():
        raise AssertionError(f"Invalid device id {device}")
    return device


def _stream(stream: Any) -> tuple[int, int]:
    if not isinstance(stream, streams.Stream):
        raise AssertionError(f"stream should be torch_npu.npu.Stream, not {type(stream)}")
    return stream.device_index, stream.stream_id


def set_device_limit(device: int, cube_num: int = -1, vector_num: int = -1) -> None:
    if "device limited" in options.settings():
        raise RuntimeError("set_device_limit has already been called, and works only once")
    _limit(_card(device), cube_num, vector_num)
    options.settings()["device limited"] = True


def get_device_limit(device: int) -> dict[str, int]:
    chip = devices.get_device_properties(_card(device))
    whole = {"cube_core_num": chip.cube_core_num, "vector_core_num": chip.vector_core_num}
    return {**whole, **options.settings().get(("cores", device), {})}


def set_stream_limit(stream: Any, cube_num: int = -1, vector_num: int = -1) -> None:
    _limit(_stream(stream), cube_num, vector_num)


def get_stream_limit(stream: Any) -> dict[str, int]:
    own = options.settings().get(("cores", _stream(stream)), {})
    return {**get_device_limit(stream.device_index), **own}


def reset_stream_limit(stream: Any) -> None:
    options.settings().pop(("cores", _stream(stream)), None)
