"""Moves a CUDA script to the NPU, as torch_npu.contrib.transfer_to_npu does."""

import os
import weakref
from typing import Any

import torch

from dryrun import patching
from dryrun.patching import (
    ACCURACY,
    Rebuild,
    Replace,
    Wrap,
    Wrapper,
)
from dryrun.pytorch import amp, legacy_types
from dryrun.pytorch.patches import cuda
from dryrun.runs import Run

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
    _transferred.add(run)
    patching.apply(run, PATCHES)


def _npu_profiler(_original: Any) -> Any:
    import torch_npu.profiler

    return torch_npu.profiler.profile


def _on_npu(value: Any) -> Any:
    if isinstance(value, str) and value.partition(":")[0] == "cuda":
        return value.replace("cuda", "npu", 1)
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("npu", value.index)
    if type(value) is dict:
        return {key: _on_npu(inner) for key, inner in value.items()}
    return value


def _call_on_npu(original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    for name in _DEVICE_KEYWORDS:
        if name in kwargs:
            given = kwargs[name]
            kwargs[name] = torch.device("npu", given) if type(given) is int else _on_npu(given)
    return original(*map(_on_npu, args), **kwargs)


def _move_to_npu(original: Wrapper, moved: Any, /, *args: Any, **kwargs: Any) -> Any:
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


PATCHES = [
    *cuda.redirections(),
    *(Replace(ACCURACY, f"torch.cuda.amp:{name}", getattr(amp, name)) for name in amp.__all__),
    *(
        Replace(
            ACCURACY,
            f"torch.cuda:{name}",
            legacy_types.TYPES["FloatTensor"] if name == "DoubleTensor" else kind,
        )
        for name, kind in legacy_types.TYPES.items()
        if name.endswith("Tensor")
    ),
    *(Wrap(ACCURACY, f"torch:{name}", _call_on_npu, copies=False) for name in _FACTORIES.split()),
    *(Wrap(ACCURACY, f"torch:Tensor.{name}", _call_on_npu) for name in _TENSOR_METHODS.split()),
    Wrap(ACCURACY, "torch:Tensor.to", _move_to_npu),
    Wrap(ACCURACY, "torch.nn:Module.to", _move_to_npu),
    Wrap(ACCURACY, "torch.nn:Module.to_empty", _call_on_npu),
    Replace(ACCURACY, "torch:Tensor.cuda", _cuda_method),
    Replace(ACCURACY, "torch.nn:Module.cuda", _cuda_method),
    Replace(ACCURACY, "torch:Tensor.is_cuda", property(lambda tensor: tensor.device.type == "npu")),
    Wrap(ACCURACY, "torch.amp:autocast.__init__", _call_on_npu),
    Wrap(ACCURACY, "torch.amp:GradScaler.__init__", _call_on_npu),
    Rebuild(ACCURACY, "torch:Generator", _constructing_on_npu),
    Rebuild(ACCURACY, "torch:Event", _constructing_on_npu),
    *(Wrap(ACCURACY, target, _call_on_npu) for target in _ELSEWHERE),
    Wrap(ACCURACY, "torch.jit._script:script", lambda _original, obj, *_, **__: obj),
    Rebuild(ACCURACY, "torch.profiler:profile", _npu_profiler),
    *(Wrap(ACCURACY, probe, lambda *_, **__: False) for probe in _CUDA_PROBES),
]
