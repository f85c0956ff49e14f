"""Puts the virtual card behind torch.cuda, which would otherwise call a driver."""

import contextlib
import functools
import inspect
import os
import unittest.mock
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from dryrun.patches.patcher import Patcher
from dryrun.pytorch import api, native

_PRIVATE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "_cuda_getDevice": api.devices.current_device,
    "_cuda_getDeviceCount": api.devices.device_count,
    "_cuda_isCurrentStreamCapturing": api.graphs.is_current_stream_capturing,
    "_cuda_setDevice": api.devices.set_device,
}


def _distinct(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo has a rule for each of PyTorch's names, and refuses one object under two of them."""
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


@contextlib.contextmanager
def _range(*_: Any, **__: Any) -> Iterator[None]:
    yield


def redirect(patcher: Patcher) -> None:
    """Points torch.cuda's functions and classes at the virtual card's."""
    for submodule, part in api.PARTS.items():
        exports = api.exports(part)
        if part is api.graphs:
            exports["CUDAGraph"] = api.graphs.Graph
        for name, value in exports.items():
            replacement = _distinct(value) if inspect.isfunction(value) else value
            for owner in {torch.cuda, getattr(torch.cuda, submodule, torch.cuda)}:
                patcher.set(owner, name, replacement)
    for name in ("mark", "range_end", "range_pop", "range_push", "range_start"):
        patcher.set(torch.cuda.nvtx, name, lambda *_: 0)
    patcher.set(torch.cuda.nvtx, "range", _range)


def _hide_real_gpus() -> None:
    """The driver reads the variable once, so native code that gets past us finds no device."""
    if torch.version.cuda is not None:
        with unittest.mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
            torch._C._cuda_getDeviceCount()


def _replace_extension_kernels(patcher: Patcher) -> None:
    """An extension's CUDA kernel would be launched on the virtual card's addresses."""
    operators = torch._C._dispatch_get_all_op_names

    def adopt(names: Iterable[str]) -> None:
        for name in names:
            if torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA"):
                native.module.adopt_operator(name)

    def load(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        before = set(operators())
        original(*args, **kwargs)
        adopt(set(operators()) - before)

    patcher.wrap(type(torch.ops), "load_library", load)
    adopt(name for name in operators() if name.startswith(("torchaudio::", "torchvision::")))


def stand_in(patcher: Patcher) -> None:
    def resize(original: Callable[..., Any], storage: Any, size: int) -> Any:
        if storage.device.type != "cuda":
            return original(storage, size)
        native.module.resize_storage(storage, size)
        return storage

    _hide_real_gpus()
    _replace_extension_kernels(patcher)
    redirect(patcher)
    patcher.wrap(torch.UntypedStorage, "resize_", resize)
    patcher.set(torch.cuda, "_initialized", True)
    patcher.set(torch.cuda, "is_tf32_supported", lambda: True)
    patcher.set(torch.backends.cuda, "is_built", lambda: True)
    patcher.set(torch.backends.cudnn, "is_acceptable", lambda _tensor: False)
    for name, function in _PRIVATE_FUNCTIONS.items():
        patcher.set(torch._C, name, _distinct(function))
    patcher.set(torch._C, "_cuda_clearCublasWorkspaces", lambda: None)
    # Triton kernels would be launched on the virtual card's addresses.
    patcher.wrap_on_import("torch.utils._triton:has_triton", lambda *_, **__: False)
