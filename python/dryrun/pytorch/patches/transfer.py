"""Moves a CUDA script to the NPU, as torch_npu.contrib.transfer_to_npu does."""

import contextvars
import importlib
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.utils._device

from dryrun import patching
from dryrun.patching import (
    ACCURACY,
    Add,
    Hook,
    Rebuild,
    Replace,
    Wrap,
    Wrapper,
)
from dryrun.pytorch import amp, legacy_types
from dryrun.pytorch.patches import cuda
from dryrun.runs import Run

_FACTORIES = """
    arange as_tensor bartlett_window blackman_window empty empty_like empty_strided eye from_file
    full full_like get_device_module hamming_window hann_window kaiser_window linspace load
    logspace normal ones ones_like rand rand_like randint randint_like randn randn_like randperm
    range scalar_tensor set_default_device sparse_compressed_tensor sparse_coo_tensor
    sparse_csr_tensor tensor tril_indices triu_indices zeros zeros_like fft.fftfreq fft.rfftfreq"""
_TENSOR_METHODS = "new_empty new_empty_strided new_full new_ones new_tensor new_zeros pin_memory"
_ELSEWHERE = (
    "torch.distributed.device_mesh:DeviceMesh.__init__",
    "torch.distributed.device_mesh:init_device_mesh",
    "torch.distributed.distributed_c10d:init_process_group",
    "torch.distributed.fsdp.fully_sharded_data_parallel:FullyShardedDataParallel.__init__",
    "torch.distributed.pipelining.stage:PipelineStage.__init__",
    "torch.distributed.pipelining.stage:build_stage",
    "torch.distributed:ProcessGroup._get_backend",
    "torch.nn.parallel.distributed:DistributedDataParallel.__init__",
    "torch.utils._device:DeviceContext.__init__",
    "torch:UntypedStorage.__new__",
)
_DEVICE_KEYWORDS = ("device", "device_id", "device_ids", "device_type", "map_location")
# Inside these, torch.cuda.is_available() tells the truth, so that the libraries choose the NPU.
_TOLD_THE_TRUTH = (
    "accelerate.state:PartialState._prepare_backend",
    "accelerate.utils.imports:is_cuda_available",
    "accelerate.utils.modeling:get_max_memory",
    "peft.utils.other:infer_device",
    "transformers.trainer:Trainer._load_rng_state",
    "transformers.trainer:Trainer._save_rng_state",
    "transformers.training_args:TrainingArguments.__post_init__",
    *(
        f"transformers.utils.import_utils:is_{name}_available"
        for name in """bitsandbytes causal_conv1d flash_attn_2 mamba_ssm torch_bf16_gpu torch_cuda
            torch_tf32""".split()  # noqa: SIM905
    ),
)

_tells_the_truth = contextvars.ContextVar("tells_the_truth", default=False)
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
    from torch_npu._C._distributed_c10d import ProcessGroupHCCL

    owners = ("torch.distributed", "torch.distributed.distributed_c10d")
    # A build without CUDA lacks the name.
    nccl = [Add(ACCURACY, f"{owner}:ProcessGroupNCCL", ProcessGroupHCCL) for owner in owners]
    patching.apply(run, [*PATCHES, *nccl])


def _from_torch_npu(module: str, name: str) -> Callable[[Any], Any]:
    return lambda _original: getattr(importlib.import_module(f"torch_npu.{module}"), name)


def _truthfully(original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    token = _tells_the_truth.set(True)
    try:
        return original(*args, **kwargs)
    finally:
        _tells_the_truth.reset(token)


def _is_available(original: Wrapper) -> bool:
    return (torch.compiler.is_compiling() or not _tells_the_truth.get()) and original()


def _capability(original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    """An NPU has none, but PyTorch's own code compares that of any tensor which `is_cuda`."""
    asked_by_pytorch = sys._getframe(2).f_globals.get("__name__", "").startswith("torch.")
    return original(*args, **kwargs) or ((0, 0) if asked_by_pytorch else None)


def _let_lazy_parameters_move(allowed: list[Any]) -> list[Any]:
    return [*allowed, torch.Tensor.to, torch.Tensor.cuda]


def _on_npu(value: Any) -> Any:
    if isinstance(value, str) and value.partition(":")[0] == "cuda":
        return value.replace("cuda", "npu", 1)
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("npu", value.index)
    if type(value) is dict:
        return {_on_npu(key): _on_npu(inner) for key, inner in value.items()}
    return value


def _call_on_npu(original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    for name in _DEVICE_KEYWORDS:
        if name in kwargs:
            given = kwargs[name]
            if type(given) is list:
                kwargs[name] = [_on_npu(each) for each in given]
            else:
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
    # A default device applies to the functions that this finds at its first call.
    Hook(ACCURACY, "torch.utils._device:_device_constructors", lambda _run, find: find()),
    *cuda.redirections(),
    Wrap(ACCURACY, "torch.cuda:is_available", _is_available, copies=False),
    Wrap(ACCURACY, "torch.cuda:get_device_capability", _capability, copies=False),
    Wrap(ACCURACY, "torch._utils:_get_available_device_type", lambda _original: "npu"),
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
    Wrap(ACCURACY, "torch.jit._script:script_method", lambda _original, method: method),
    Wrap(ACCURACY, "torch.utils._triton:has_triton", lambda *_, **__: False),
    Rebuild(
        ACCURACY,
        "torch.nn.parameter:UninitializedTensorMixin._allowed_methods",
        _let_lazy_parameters_move,
    ),
    *(
        Rebuild(ACCURACY, f"torch.profiler:{name}", _from_torch_npu("profiler", name))
        for name in ("profile", "tensorboard_trace_handler")
    ),
    *(Wrap(ACCURACY, target, _truthfully) for target in _TOLD_THE_TRUTH),
]
