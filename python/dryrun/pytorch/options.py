"""The switches that only torch.npu has: compilation, formats and precision."""

import contextlib
import enum
import functools
import os
import types
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from dryrun import runs
from dryrun.pytorch import unsimulated

__all__ = [
    "CubeMathType",
    "_get_deterministic_level",
    "aclnn",
    "are_compatible_impl_enabled",
    "config",
    "conv",
    "current_blas_handle",
    "disable_deterministic_with_backward",
    "enable_deterministic_with_backward",
    "enable_flash_sdp",
    "enable_math_sdp",
    "enable_mem_efficient_sdp",
    "flash_sdp_enabled",
    "get_amp_supported_dtype",
    "get_autocast_dtype",
    "get_mm_bmm_format_nd",
    "get_sync_debug_mode",
    "is_autocast_enabled",
    "is_jit_compile_false",
    "math_sdp_enabled",
    "matmul",
    "mem_efficient_sdp_enabled",
    "preferred_linalg_library",
    "sdp_kernel",
    "set_autocast_dtype",
    "set_autocast_enabled",
    "set_compile_mode",
    "set_deterministic_level",
    "set_mm_bmm_format_nd",
    "set_option",
    "set_sync_debug_mode",
    "use_compatible_impl",
]

_SYNC_MODES = ("default", "warn", "error")
_OPTION_VALUES = {
    "ACL_AICORE_NUM": [str(count) for count in range(1, 33)],
    "ACL_OP_COMPILER_CACHE_MODE": ["disable", "enable", "force"],
    "ACL_OP_DEBUG_LEVEL": [str(level) for level in range(5)],
    "ACL_OP_SELECT_IMPL_MODE": ["high_performance", "high_precision"],
    "ACL_PRECISION_MODE": ["allow_fp32_to_fp16", "must_keep_origin_dtype"],
}

_settings: "weakref.WeakKeyDictionary[runs.Run, dict[Any, Any]]" = weakref.WeakKeyDictionary()


def settings() -> dict[Any, Any]:
    """What the program has set through torch.npu in this run, and the core need not know."""
    return _settings.setdefault(runs.current(), {})


class CubeMathType(enum.IntEnum):
    KEEP_DTYPE = 0
    ALLOW_FP32_DOWN_PRECISION = 1
    USE_FP16 = 2
    USE_HF32 = 3
    FORCE_GRP_ACC_FOR_FP32 = USE_FP32_ADD = 4


class _Convolutions:
    allow_hf32 = True

    @contextlib.contextmanager
    def flags(self, allow_hf32: bool = True) -> Iterator[None]:
        before, self.allow_hf32 = self.allow_hf32, allow_hf32
        try:
            yield
        finally:
            self.allow_hf32 = before

    def version(self) -> None:
        """torch_npu gives none either."""


class _Config:
    @property
    def allow_internal_format(self) -> bool:
        return runs.current().simulator.internal_formats

    @allow_internal_format.setter
    def allow_internal_format(self, allowed: bool) -> None:
        runs.current().simulator.internal_formats = bool(allowed)


config = _Config()
# These choose the arithmetic, and change no allocation.
matmul = types.SimpleNamespace(allow_hf32=False, cube_math_type=None)
conv = aclnn = _Convolutions()


def set_compile_mode(jit_compile: bool = False) -> None:
    runs.current().simulator.jit_compile = bool(jit_compile)


def is_jit_compile_false() -> bool:
    return not runs.current().simulator.jit_compile


def set_mm_bmm_format_nd(is_nd: bool = True) -> None:
    settings()["products in ND"] = bool(is_nd)


def get_mm_bmm_format_nd() -> bool:
    return bool(settings().get("products in ND", True))


def set_option(option: dict[str, Any]) -> None:
    if not isinstance(option, dict):
        raise TypeError("npu option must be a dict.")
    for name, value in option.items():
        if (allowed := _OPTION_VALUES.get(name)) and str(value) not in allowed:
            raise ValueError(f"value of {name} should be in {allowed} but got {value}")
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


def use_compatible_impl(is_enable: bool) -> None:
    settings()["compatible"] = bool(is_enable)
    if is_enable:
        runs.current().warn(
            "unsimulated_setting",
            "use_compatible_impl is not simulated. On a card it changes the kernels of matmul, "
            "attention and others.",
        )


def are_compatible_impl_enabled() -> bool:
    return bool(
        settings().get("compatible", os.environ.get("TORCH_NPU_USE_COMPATIBLE_IMPL") == "1")
    )


def set_sync_debug_mode(debug_mode: int | str) -> None:
    level = _SYNC_MODES.index(debug_mode) if debug_mode in _SYNC_MODES else debug_mode
    if level not in range(len(_SYNC_MODES)):
        raise RuntimeError(f"invalid value of debug_mode, expected 0 to 2 or one of {_SYNC_MODES}")
    settings()["sync"] = level
    if level:
        unsimulated.note_no_effect("set_sync_debug_mode", "the report lists the host reads")


def get_sync_debug_mode() -> int:
    return int(settings().get("sync", 0))


def set_deterministic_level(level: int) -> None:
    torch.use_deterministic_algorithms(level > 0)
    settings()["deterministic"] = level


def _get_deterministic_level() -> int:
    level = int(settings().get("deterministic", 0))
    return max(level, 1) if torch.are_deterministic_algorithms_enabled() else 0


class _SwitchDeterminism(torch.autograd.Function):
    """Backward crosses the switch from the other side."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, enabled: bool) -> torch.Tensor:
        context.enabled = enabled
        torch.use_deterministic_algorithms(enabled)
        return tensor

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        torch.use_deterministic_algorithms(not context.enabled)
        return gradient, None


def enable_deterministic_with_backward(tensor: torch.Tensor) -> Any:
    return _SwitchDeterminism.apply(tensor, True)


def disable_deterministic_with_backward(tensor: torch.Tensor) -> Any:
    return _SwitchDeterminism.apply(tensor, False)


# A compiled graph would drop the switch, so torch_npu has Dynamo refuse it.
vars(enable_deterministic_with_backward)["_dynamo_forbidden"] = True
vars(disable_deterministic_with_backward)["_dynamo_forbidden"] = True


def preferred_linalg_library(backend: object = None) -> Any:
    """An NPU has only one."""
    return torch._C._LinalgBackend.Default


def current_blas_handle() -> None:
    warnings.warn("An NPU has no BLAS handle.", stacklevel=2)


# PyTorch has one set of these switches for every device.
enable_flash_sdp = torch.backends.cuda.enable_flash_sdp
enable_math_sdp = torch.backends.cuda.enable_math_sdp
enable_mem_efficient_sdp = torch.backends.cuda.enable_mem_efficient_sdp
flash_sdp_enabled = torch.backends.cuda.flash_sdp_enabled
math_sdp_enabled = torch.backends.cuda.math_sdp_enabled
mem_efficient_sdp_enabled = torch.backends.cuda.mem_efficient_sdp_enabled
sdp_kernel = torch.backends.cuda.sdp_kernel

is_autocast_enabled = functools.partial(torch.is_autocast_enabled, "npu")
set_autocast_enabled = functools.partial(torch.set_autocast_enabled, "npu")
get_autocast_dtype = functools.partial(torch.get_autocast_dtype, "npu")
set_autocast_dtype = functools.partial(torch.set_autocast_dtype, "npu")
