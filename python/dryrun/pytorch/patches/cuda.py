"""Puts the virtual card behind torch.cuda, which would otherwise call a driver."""

import contextlib
import dataclasses
import functools
import inspect
import os
import re
import unittest.mock
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from dryrun import runs
from dryrun.patching import (
    ACCURACY,
    SAFETY,
    Add,
    Hook,
    Patch,
    Replace,
    Wrap,
    Wrapper,
)
from dryrun.pytorch import api, native, unsimulated

_PRIVATE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "_cuda_getDevice": api.devices.current_device,
    "_cuda_getDeviceCount": api.devices.device_count,
    "_cuda_isCurrentStreamCapturing": api.graphs.is_current_stream_capturing,
    "_cuda_setDevice": api.devices.set_device,
}
_ATTENTION_SWITCHES = {"cudnn": "cudnn", "efficient": "mem_efficient", "flash": "flash"}


def _distinct(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo has a rule for each of PyTorch's names, and refuses one object under two of them."""
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


@contextlib.contextmanager
def _range(*_: Any, **__: Any) -> Iterator[None]:
    yield


def redirections() -> Iterator[Patch]:
    """Points torch.cuda's functions and classes at the virtual card's."""
    for submodule, part in api.PARTS.items():
        exports = api.exports(part)
        if part is api.graphs:
            exports["CUDAGraph"] = api.graphs.Graph
        for name, value in exports.items():
            replacement = _distinct(value) if inspect.isfunction(value) else value
            # This is the card's whole interface, of which a release may have only a part.
            yield Add(ACCURACY, f"torch.cuda:{name}", replacement)
            if submodule != "utils":
                yield Add(ACCURACY, f"torch.cuda.{submodule}:{name}", replacement)
    for name in ("mark", "range_end", "range_pop", "range_push", "range_start"):
        yield Replace(ACCURACY, f"torch.cuda.nvtx:{name}", lambda *_: 0)
    yield Replace(ACCURACY, "torch.cuda.nvtx:range", _range)


def _hide_real_gpus(_run: runs.Run, _torch: Any) -> None:
    """The driver reads the variable once, so native code that gets past us finds no device."""
    if torch.version.cuda is not None:
        with unittest.mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
            torch._C._cuda_getDeviceCount()


def _adopt(names: Iterable[str]) -> None:
    """An extension's CUDA kernel would be launched on the virtual card's addresses."""
    for name in names:
        if torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA"):
            native.module.adopt_operator(name)


def _load_extension(original: Wrapper, /, *args: Any, **kwargs: Any) -> None:
    before = set(torch._C._dispatch_get_all_op_names())
    original(*args, **kwargs)
    _adopt(set(torch._C._dispatch_get_all_op_names()) - before)


def _adopt_loaded_extensions(_run: runs.Run, operators: Callable[[], list[str]]) -> None:
    _adopt(name for name in operators() if name.startswith(("torchaudio::", "torchvision::")))


def _resize(original: Wrapper, storage: Any, size: int) -> Any:
    if storage.device.type != "cuda":
        return original(storage, size)
    native.module.resize_storage(storage, size)
    return storage


def _new_storage(original: Wrapper, kind: type, /, *args: Any, **kwargs: Any) -> Any:
    """PyTorch would ask the driver's allocator, as torch.load does to restore a tensor."""
    device = kwargs.get("device")
    if device is None or torch.device(device).type != "cuda":
        return original(kind, *args, **kwargs)
    content = args[0] if args else 0
    make = torch.empty if isinstance(content, int) else torch.tensor
    return make(content, dtype=torch.uint8, device=device).untyped_storage()


def _cudnn_version() -> int | None:
    """The one that PyTorch was built with. Asking the loaded library needs a driver."""
    if not hasattr(torch._C, "_cudnn"):
        return None
    major, minor, patch = torch._C._cudnn.getCompileVersion()
    return int(major * (10000 if major >= 9 else 1000) + minor * 100 + patch)


def _attention_test(backend: str, switch: str) -> Callable[..., bool]:
    """Whether attention would pick the kernel if it were the only fused one."""

    def can_use(params: Any, debug: bool = False) -> bool:
        kinds = torch.nn.attention.SDPBackend
        wanted = getattr(kinds, backend)
        if not (params.query.is_cuda and getattr(torch.backends.cuda, f"{switch}_sdp_enabled")()):
            return False
        tensors = params.query, params.key, params.value, params.attn_mask
        with torch.nn.attention.sdpa_kernel([wanted, kinds.MATH]):
            chosen = torch._fused_sdp_choice(
                *tensors, params.dropout, params.is_causal, enable_gqa=params.enable_gqa
            )
        return bool(chosen == int(wanted))

    return can_use


def _blas_workspace_size() -> int:
    pairs = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", ""))
    configured = sum(int(kibibytes) * 1024 * int(count) for kibibytes, count in pairs)
    return configured if pairs else int(runs.current().profile.blas_workspace_bytes)


PATCHES = [
    dataclasses.replace(patch, when=runs.on_cuda)
    for patch in (
        Hook(SAFETY, "torch", _hide_real_gpus),
        Wrap(ACCURACY, "torch._ops:_Ops.load_library", _load_extension),
        Hook(ACCURACY, "torch:_C._dispatch_get_all_op_names", _adopt_loaded_extensions),
        *redirections(),
        Wrap(ACCURACY, "torch:UntypedStorage.__new__", _new_storage),
        Wrap(ACCURACY, "torch:UntypedStorage.resize_", _resize),
        Replace(ACCURACY, "torch.cuda:_initialized", True),
        Replace(ACCURACY, "torch.cuda:is_tf32_supported", lambda: True),
        Replace(ACCURACY, "torch.backends.cuda:is_built", lambda: True),
        Replace(ACCURACY, "torch.backends.cudnn:is_acceptable", lambda _tensor: False),
        Replace(ACCURACY, "torch.backends.cudnn:version", _cudnn_version),
        *(
            Replace(
                ACCURACY,
                f"torch.backends.cuda:can_use_{name}_attention",
                _attention_test(f"{name.upper()}_ATTENTION", switch),
            )
            for name, switch in _ATTENTION_SWITCHES.items()
        ),
        # A build without CUDA lacks these.
        Add(ACCURACY, "torch:_C._cuda_getCublasWorkspaceSize", _blas_workspace_size),
        Add(
            ACCURACY,
            "torch:_C._cuda_setCublasWorkspaceSize",
            unsimulated.refused("a new size for cuBLAS's workspace", "set CUBLAS_WORKSPACE_CONFIG"),
        ),
        *(
            Add(ACCURACY, f"torch:_C.{name}", _distinct(function))
            for name, function in _PRIVATE_FUNCTIONS.items()
        ),
        Add(
            ACCURACY,
            "torch:_C._cuda_clearCublasWorkspaces",
            _distinct(native.module.release_blas_workspaces),
        ),
        # Triton kernels would be launched on the virtual card's addresses.
        Wrap(ACCURACY, "torch.utils._triton:has_triton", lambda *_, **__: False),
    )
]
