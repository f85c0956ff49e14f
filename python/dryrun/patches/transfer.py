"""Moves a CUDA script to the NPU, as torch_npu.contrib.transfer_to_npu does."""

import os
import weakref
from collections.abc import Callable
from typing import Any

import torch

from dryrun.patches import cuda
from dryrun.patches.patcher import Patcher
from dryrun.pytorch import amp, legacy_types
from dryrun.session import Run

_Function = Callable[..., Any]

_FACTORIES = """
    arange as_tensor asarray bartlett_window blackman_window empty empty_like empty_strided eye
    full full_like hamming_window hann_window kaiser_window linspace load logspace normal ones
    ones_like rand rand_like randint randint_like randn randn_like randperm range scalar_tensor
    set_default_device sparse_coo_tensor sparse_csr_tensor tensor tril_indices triu_indices zeros
    zeros_like"""
_TENSOR_METHODS = "new_empty new_empty_strided new_full new_ones new_tensor new_zeros pin_memory"
_ELSEWHERE = (
    "torch.distributed.device_mesh:DeviceMesh.__init__",
    "torch.distributed.device_mesh:init_device_mesh",
    "torch.distributed.distributed_c10d:init_process_group",
    "torch.distributed.fsdp.fully_sharded_data_parallel:FullyShardedDataParallel.__init__",
    "torch.distributed.pipelining.stage:PipelineStage.__init__",
    "torch.nn.parallel.distributed:DistributedDataParallel.__init__",
)
_DEVICE_KEYWORDS = ("device", "device_id", "device_type", "map_location")
# On a real card these still give the true answer.
_CUDA_PROBES = (
    "accelerate.utils.imports:is_cuda_available",
    "transformers.utils.import_utils:is_bitsandbytes_available",
    "transformers.utils.import_utils:is_flash_attn_2_available",
    "transformers.utils.import_utils:is_torch_cuda_available",
    "torch.utils._triton:has_triton",
)

_transferred: "weakref.WeakSet[Run]" = weakref.WeakSet()


def is_wanted(run: Run) -> bool:
    asked = run.options.transfer or os.environ.get("TORCH_TRANSFER_TO_NPU") == "1"
    return asked and run.profile.device_type == "npu"


def is_applied(run: Run) -> bool:
    return run in _transferred


def apply(run: Run) -> None:
    if is_applied(run):
        return
    import torch_npu.profiler

    _transferred.add(run)
    patcher = Patcher(run)
    cuda.redirect(patcher)
    for name in amp.__all__:
        patcher.set(torch.cuda.amp, name, getattr(amp, name))
    for name, kind in legacy_types.TYPES.items():
        if name.endswith("Tensor"):
            patcher.set(torch.cuda, name, torch.npu.FloatTensor if name == "DoubleTensor" else kind)
    _translate_devices(patcher)
    patcher.wrap_on_import("torch.jit:script", lambda _original, obj, *_, **__: obj)
    patcher.set(torch.profiler, "profile", torch_npu.profiler.profile)
    for probe in _CUDA_PROBES:
        patcher.wrap_on_import(probe, lambda *_, **__: False)


def _translate_devices(patcher: Patcher) -> None:
    for name in _FACTORIES.split():
        patcher.wrap(torch, name, _call_on_npu)
    for name in _TENSOR_METHODS.split():
        patcher.wrap(torch.Tensor, name, _call_on_npu)
    for owner in (torch.Tensor, torch.nn.Module):
        patcher.wrap(owner, "to", _move_to_npu)
        patcher.set(owner, "cuda", _cuda_method)
    patcher.wrap(torch.nn.Module, "to_empty", _call_on_npu)
    patcher.set(torch.Tensor, "is_cuda", property(lambda tensor: tensor.device.type == "npu"))
    for owner in (torch.amp.autocast, torch.amp.GradScaler):
        patcher.wrap(owner, "__init__", _call_on_npu)
    for name in ("Generator", "Event"):
        patcher.set(torch, name, _constructing_on_npu(getattr(torch, name)))
    for path in _ELSEWHERE:
        patcher.wrap_on_import(path, _call_on_npu)


def _on_npu(value: Any) -> Any:
    if isinstance(value, str) and value.partition(":")[0] == "cuda":
        return value.replace("cuda", "npu", 1)
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("npu", value.index)
    if type(value) is dict:
        return {key: _on_npu(inner) for key, inner in value.items()}
    return value


def _call_on_npu(original: _Function, /, *args: Any, **kwargs: Any) -> Any:
    for name in _DEVICE_KEYWORDS:
        if name in kwargs:
            given = kwargs[name]
            kwargs[name] = torch.device("npu", given) if type(given) is int else _on_npu(given)
    return original(*map(_on_npu, args), **kwargs)


def _move_to_npu(original: _Function, moved: Any, /, *args: Any, **kwargs: Any) -> Any:
    if args and type(args[0]) is int:
        args = (f"npu:{args[0]}", *args[1:])
    return _call_on_npu(original, moved, *args, **kwargs)


def _cuda_method(moved: Any, device: Any = None, *args: Any, **kwargs: Any) -> Any:
    return moved.npu(_on_npu(device), *args, **kwargs)


def _constructing_on_npu(original: type) -> type:
    """Stays a class, for annotations and isinstance."""

    class Translating(type(original)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return _call_on_npu(original, *args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original)

    return Translating(original.__name__, (original,), {"__module__": "torch"})
