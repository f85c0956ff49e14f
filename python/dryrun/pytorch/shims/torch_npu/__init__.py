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

from dryrun.pytorch import formats

__version__ = torch.__version__.partition("+")[0]

Format = formats.Format
get_npu_format = formats.get_npu_format
npu_format_cast = formats.npu_format_cast
npu_format_cast_ = formats.npu_format_cast_

npu = torch.npu
sys.modules.update(
    (name.replace("torch", "torch_npu", 1), module)
    for name, module in list(sys.modules.items())
    if f"{name}.".startswith("torch.npu.")
)


def npu_dtype_cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.to(dtype)


def _taking_out(name: str) -> Callable[..., Any]:
    def step(*args: Any, out: Any = (), **kwargs: Any) -> Any:
        state = dict(zip(("var", "m", "v"), out, strict=False))
        return getattr(torch.ops.npu, name)(*args, **kwargs, **state)

    return step


npu_apply_adam = _taking_out("npu_apply_adam")
npu_apply_adam_w = _taking_out("npu_apply_adam_w")


def __getattr__(name: str) -> Any:
    if name in ("_C", "contrib", "distributed", "profiler"):
        return importlib.import_module(f"{__name__}.{name}")
    if not name.startswith("__") and hasattr(torch.ops.npu, name):
        return getattr(torch.ops.npu, name)
    raise AttributeError(
        f"dryrun does not simulate torch_npu.{name}. If it is an operator, describe it: "
        f'torch.library.define("npu::{name}", SCHEMA), then give its output shapes with '
        f'torch.library.register_fake("npu::{name}").'
    )
