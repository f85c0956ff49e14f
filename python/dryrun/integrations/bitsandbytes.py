"""bitsandbytes on CUDA: its own Python makes every tensor, and its native library is replaced."""

import contextvars
import dataclasses
import functools
import mmap
import sys
from collections.abc import Callable
from ctypes import addressof, c_char
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from dryrun import runs
from dryrun.patching import ACCURACY, Add, Hook, Rebuild, Wrap, Wrapper
from dryrun.pytorch import launches

_RELEASES = ">=0.46"
_call = contextvars.ContextVar["_OperatorCall | None"]("bitsandbytes_call", default=None)


class _OperatorCall(torch.overrides.TorchFunctionMode):
    """The native library gets bare addresses, so this notes the tensors that they come from."""

    def __init__(self, inputs: list[Any]) -> None:
        super().__init__()
        self._inputs = {id(value) for value in inputs}
        self._addressed: list[torch.Tensor] = []

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.data_ptr and not args[0].is_cpu:
            self._addressed.append(args[0])
        return func(*args, **(kwargs or {}))

    def launch(self, name: str) -> None:
        tensors, self._addressed = self._addressed, []
        reads = [tensor for tensor in tensors if id(tensor) in self._inputs]
        writes = [tensor for tensor in tensors if id(tensor) not in self._inputs]
        launches.launch(f"bitsandbytes_{name}", reads, writes)


class _Library:
    compiled_with_cuda = True

    def __init__(self, real: Any) -> None:
        self._real = real
        self._managed: list[mmap.mmap] = []

    def cget_managed_ptr(self, size: Any) -> int:
        """Pages that nobody touches take no host memory."""
        runs.current().note(
            "paged_optimizer",
            "A paged optimizer's state is not counted. It is in managed memory, which fills what "
            "the card has free and moves to the host, slowly, when the card needs the room.",
        )
        self._managed.append(mmap.mmap(-1, size.value, flags=mmap.MAP_PRIVATE))
        return addressof(c_char.from_buffer(self._managed[-1]))

    def __getattr__(self, name: str) -> Any:
        if "cpu" in name or not (name.startswith("c") or name == "get_context"):
            return getattr(self._real, name)

        def kernel(*_addresses: Any) -> int:
            if (call := _call.get()) and name != "get_context":
                call.launch(name.removeprefix("c"))
            return 0

        return kernel


def _watched(name: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
    packet, _, overload = name.partition("::")[2].partition(".")
    schema = getattr(getattr(torch.ops.bitsandbytes, packet), overload or "default")._schema

    @functools.wraps(kernel)
    def run(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip((one.name for one in schema.arguments), args, strict=False)) | kwargs
        read = [given.get(one.name) for one in schema.arguments if one.alias_info is None]
        call = _OperatorCall(tree_leaves(read))
        token = _call.set(call)
        try:
            with call:
                return kernel(*args, **kwargs)
        finally:
            _call.reset(token)

    return run


def _register_kernel(original: Wrapper, name: str, device: str, kernel: Any = None) -> Any:
    def register(kernel: Callable[..., Any]) -> Any:
        return original(name, device, _watched(name, kernel) if device == "cuda" else kernel)

    return register(kernel) if kernel else register


def _check_backend(run: runs.Run, _package: Any) -> None:
    backend = sys.modules.get("bitsandbytes.backends.cuda.ops")
    if not isinstance(getattr(backend, "lib", None), _Library):
        run.warn(
            "bitsandbytes_backend",
            "bitsandbytes was imported before the dry run began, or is older than 0.46, so its "
            "CUDA kernels are not simulated and the figures may be wrong.",
        )


def _raw_stream(device: int) -> int:
    return int(torch.cuda.current_stream(device).stream_id)


PATCHES = [launches.run_own_kernels("bitsandbytes")]
PATCHES += [
    dataclasses.replace(patch, when=runs.on_cuda)
    for patch in (
        Add(ACCURACY, "torch:_C._cuda_getCurrentRawStream", _raw_stream),
        Rebuild(ACCURACY, "bitsandbytes.cextension:lib", _Library, releases=_RELEASES),
        Wrap(
            ACCURACY,
            "bitsandbytes._ops:register_kernel",
            _register_kernel,
            releases=_RELEASES,
            copies=False,
        ),
        Hook(ACCURACY, "bitsandbytes", _check_backend),
    )
]
