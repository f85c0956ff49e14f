"""The switches that only torch.npu has: compilation, formats and precision."""

import functools
import types
import weakref
from typing import Any

import torch

from dryrun import runs

__all__ = [
    "clear_npu_overflow_flag",
    "config",
    "conv",
    "get_amp_supported_dtype",
    "get_autocast_dtype",
    "get_mm_bmm_format_nd",
    "get_npu_overflow_flag",
    "is_autocast_enabled",
    "is_jit_compile_false",
    "matmul",
    "set_autocast_dtype",
    "set_autocast_enabled",
    "set_compile_mode",
    "set_mm_bmm_format_nd",
    "set_option",
]

# Runs in which Module.to converts Linear weights to FRACTAL_NZ.
_fractal_products: "weakref.WeakSet[runs.Run]" = weakref.WeakSet()


class _Config:
    @property
    def allow_internal_format(self) -> bool:
        return runs.current().simulator.internal_formats

    @allow_internal_format.setter
    def allow_internal_format(self, allowed: bool) -> None:
        runs.current().simulator.internal_formats = bool(allowed)


config = _Config()
# These choose the arithmetic, and change no allocation.
matmul = types.SimpleNamespace(allow_hf32=False)
conv = types.SimpleNamespace(allow_hf32=True)


def set_compile_mode(jit_compile: bool = False) -> None:
    runs.current().simulator.jit_compile = bool(jit_compile)


def is_jit_compile_false() -> bool:
    return not runs.current().simulator.jit_compile


def set_mm_bmm_format_nd(is_nd: bool = True) -> None:
    (_fractal_products.discard if is_nd else _fractal_products.add)(runs.current())


def get_mm_bmm_format_nd() -> bool:
    return runs.current() not in _fractal_products


def set_option(option: dict[str, Any]) -> None:
    if not isinstance(option, dict):
        raise TypeError("npu option must be a dict.")
    for name, value in option.items():
        if name == "jitCompile":
            set_compile_mode(value == "enable")
        elif name == "ALLOW_INTERNAL_FORMAT":
            config.allow_internal_format = value == "enable"
        elif name == "MM_BMM_ND_ENABLE":
            set_mm_bmm_format_nd(value == "enable")
        else:
            runs.current().note("ignored_setting", f"The NPU option {name} is not simulated.")


def get_amp_supported_dtype() -> list[torch.dtype]:
    has_bfloat16 = runs.current().profile.bfloat16
    return [torch.float16, *([torch.bfloat16] if has_bfloat16 else []), torch.float32]


def get_npu_overflow_flag() -> bool:
    runs.current().note("overflow_flag", "The overflow flag was read, and guessed to be clear.")
    return False


def clear_npu_overflow_flag() -> None:
    """It is never set."""


is_autocast_enabled = functools.partial(torch.is_autocast_enabled, "npu")
set_autocast_enabled = functools.partial(torch.set_autocast_enabled, "npu")
get_autocast_dtype = functools.partial(torch.get_autocast_dtype, "npu")
set_autocast_dtype = functools.partial(torch.set_autocast_dtype, "npu")
