"""Attaches the virtual card to PyTorch through its extension points."""

import functools
import inspect
import os
import re
import sys
import traceback
from pathlib import Path
from types import CodeType

import torch

from dryrun import _core
from dryrun.errors import SetupError
from dryrun.pytorch import compat, computing, native, steps
from dryrun.runs import VISIBLE_CARDS, Run

_UNSIMULATED_VARIABLES = {
    "npu": {
        "PYTORCH_NO_NPU_MEMORY_CACHING": "turns the caching allocator off",
        "TORCH_NPU_USE_COMPATIBLE_IMPL": "changes the kernels of matmul, attention and others",
    },
    "cuda": {"PYTORCH_NO_CUDA_MEMORY_CACHING": "turns the caching allocator off"},
}
# The rest of PyTorch reads a value only because its caller asked for it.
_LIBRARY_FOLDERS = ("amp", "distributed", "distributions", "nn", "optim")
# Host reads under these print a tensor or initialise a parameter.
_QUIET_FRAMES = (
    ("/torch/_tensor_str.py", ""),
    ("/torch/_tensor.py", "__format__"),
    ("/torch/_tensor.py", "__repr__"),
    ("/torch/nn/init.py", ""),
    ("/torch/nn/parameter.py", ""),
    ("", "reset_parameters"),
    ("", "_init_weights"),
    # Not a read: its cast to float64 is no finding, since the program cannot avoid it.
    ("/torch/amp/grad_scaler.py", "unscale_"),
)


def attach(run: Run, outermost: bool) -> None:
    device_type = run.profile.device_type
    if not native.device_type:
        _install(device_type)
    elif native.device_type != device_type:
        raise SetupError(
            f"this process has simulated {native.device_type} cards, and PyTorch cannot switch to "
            f"{device_type}; use a new process for {run.profile.name}"
        )
    native.module.set_device_counts(*_device_counts(run))
    native.module.reset_thread()
    computing.start(run)
    native.module.set_release_traits(
        compat.KEEPS_BLAS_WORKSPACE,
        _reads_common_variable(run),
        compat.unknown_allocator_keys(device_type),
    )
    run.before_report.append(lambda: _note_ignored_variables(run))
    if outermost:
        native.module.restart_weight_count()
        # On the caller's thread, backward has a Python stack to be attributed to.
        run.cleanup.enter_context(torch.autograd.set_multithreading_enabled(False))
        hook = torch.nn.modules.module.register_module_parameter_registration_hook(_tag_parameter)
        run.cleanup.callback(hook.remove)
        steps.watch_optimizers(run)


def _install(device_type: str) -> None:
    """PyTorch has no way to unregister a device, so this lasts for the process."""
    from dryrun.pytorch import missing_shapes, npu

    if device_type == "npu":
        taken_by = torch._C._get_privateuse1_backend_name()
        if taken_by != "privateuseone":
            raise SetupError(f"PyTorch's one slot for a custom device is taken by {taken_by!r}")
        torch.utils.rename_privateuse1_backend("npu")
    native.device_type = device_type
    missing_shapes.register()
    native.module.install(device_type == "cuda")
    native.module.set_constructor_test(_is_in_constructor)
    if device_type == "npu":
        npu.install()
        compat.let_gather_take_int32()
    _core.add_framework_folder(f"{Path(torch.__file__).parent}{os.sep}")
    for folder in _LIBRARY_FOLDERS:
        _core.add_library_folder(f"{Path(torch.__file__).parent / folder}{os.sep}")
    for file_ending, function in _QUIET_FRAMES:
        _core.add_quiet_frame(file_ending, function)
    module = torch.nn.Module
    _core.watch_modules(
        module._wrapped_call_impl.__code__, module._apply.__code__, native.module.tag_module
    )


def _reads_common_variable(run: Run) -> bool:
    if run.profile.device_type == "cuda":
        return compat.CUDA_READS_COMMON_VARIABLE
    return not run.profile.allocator.ignores_common_variable


def _note_ignored_variables(run: Run) -> None:
    device_type = run.profile.device_type
    if "PYTORCH_ALLOC_CONF" in os.environ and not _reads_common_variable(run):
        release = run.profile.software.name or f"PyTorch {torch.__version__}"
        run.note(
            "unread_variable",
            f"PYTORCH_ALLOC_CONF has no effect on this card with {release}; "
            f"set {run.profile.allocator.config_variable}.",
        )
    for name, effect in _UNSIMULATED_VARIABLES[device_type].items():
        if os.environ.get(name, "0") not in ("", "0"):
            run.warn("unsimulated_variable", f"{name} is not simulated. On a card it {effect}.")


def _device_counts(run: Run) -> tuple[int, int]:
    """How many cards the program is told of, and how many it may name."""
    listed = os.environ.get(VISIBLE_CARDS[run.profile.device_type])
    if listed is None:
        launched = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
        return launched, max(launched, run.profile.interconnect.cards_per_node)
    valid = re.match(r"((\d+|GPU-[\w-]+)(,|$))*", listed)
    count = len(re.findall(r"[^,]+", valid[0] if valid else ""))
    return count, count


def _tag_parameter(_module: torch.nn.Module, _name: str, parameter: torch.Tensor) -> None:
    if not torch.compiler.is_compiling():
        native.module.tag_parameter(parameter)


def _is_in_constructor() -> bool:
    """It goes by the code, because reading a frame's `self` would keep all its locals alive."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(code.co_name == "__init__" and _constructs_module(code) for code in codes)


@functools.cache
def _constructs_module(code: CodeType) -> bool:
    kinds = [torch.nn.Module]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    constructors = (inspect.unwrap(kind.__init__) for kind in kinds)
    return any(getattr(each, "__code__", None) == code for each in constructors)
