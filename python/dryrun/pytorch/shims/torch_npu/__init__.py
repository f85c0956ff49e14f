"""The shim of torch_npu. It is on the import path only during a dry run."""

import importlib
import sys
from collections.abc import Callable
from typing import Any

import torch

# In a child process, this import starts the dry run.
from dryrun import runs

if runs.active() is None:
    raise ImportError("dryrun's shim of torch_npu works only during a dry run")

from dryrun.pytorch import formats, storages, unsimulated
from dryrun.pytorch.fused import dtypes

__version__ = torch.__version__.partition("+")[0]

Format = formats.Format
get_npu_format = formats.get_npu_format
npu_format_cast = formats.npu_format_cast
npu_format_cast_ = formats.npu_format_cast_
empty_with_format = formats.empty_with_format
empty_with_swapped_memory = storages.empty_with_swapped_memory
get_storage_size = storages.get_storage_size
npu_change_data_ptr = storages.npu_change_data_ptr

unsupported_dtype = [torch.quint8, torch.quint4x2, torch.quint2x4, torch.qint32, torch.qint8]

_SUBMODULES = """_C _inductor atb contrib distributed multiprocessing op_plugin optim profiler
    testing utils"""

matmul_checksum = unsimulated.refused("torch_npu.matmul_checksum", "it checks a chip's own bits")


class HiFloat8Tensor(torch.Tensor):
    __new__ = to_hifloat8 = unsimulated.refused(
        "torch_npu.HiFloat8Tensor", "hold the data as uint8, and give operators torch_npu.hifloat8"
    )


def erase_stream(tensor: torch.Tensor, stream: Any) -> None:
    runs.current().warn(
        "erase_stream",
        "erase_stream is not simulated, so a card may reuse its tensor's memory sooner.",
    )


npu = torch.npu
sys.modules.update(
    (name.replace("torch", "torch_npu", 1), module)
    for name, module in list(sys.modules.items())
    if f"{name}.".startswith("torch.npu.")
)


def _taking_out(name: str) -> Callable[..., Any]:
    def step(*args: Any, out: Any = (), **kwargs: Any) -> Any:
        state = dict(zip(("var", "m", "v"), out, strict=False))
        return getattr(torch.ops.npu, name)(*args, **kwargs, **state)

    return step


npu_apply_adam = _taking_out("npu_apply_adam")
npu_apply_adam_w = _taking_out("npu_apply_adam_w")


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES.split():
        return importlib.import_module(f"{__name__}.{name}")
    if name in dtypes.NUMBERS:
        return dtypes.NUMBERS[name]
    if not name.startswith("__") and hasattr(torch.ops.npu, name):
        return getattr(torch.ops.npu, name)
    if name.startswith("_npu_") and hasattr(torch.ops.atb, name):
        return getattr(torch.ops.atb, name)
    raise AttributeError(
        f"dryrun does not simulate torch_npu.{name}. If it is an operator, describe it: "
        f'torch.library.define("npu::{name}", SCHEMA), then give its output shapes with '
        f'torch.library.register_fake("npu::{name}").'
    )
