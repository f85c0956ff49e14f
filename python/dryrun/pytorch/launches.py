"""Launches a kernel that PyTorch does not know: one that only fills tensors made beforehand."""

import functools
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from dryrun.patching import ACCURACY, Patch, Wrap, Wrapper

_TENSORS = "Tensor[] reads, Tensor(a!)[] writes"
_library = torch.library.Library("dryrun_kernels", "FRAGMENT")


@functools.cache
def _operator(name: str, arguments: str) -> Any:
    _library.define(f"{name}({arguments}) -> ()")
    _library.impl(name, lambda *_: None, "Meta")
    # Such a kernel writes through a pointer, which autograd does not see.
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    return getattr(torch.ops.dryrun_kernels, name).default


def launch(name: str, reads: Iterable[Tensor], writes: Iterable[Tensor]) -> None:
    """Records the operator `name`. What it writes loses its known values."""
    reads, writes = list(reads), list(writes)
    if reads or writes:
        _operator(re.sub(r"\W", "_", name, flags=re.ASCII), _TENSORS)(reads, writes)


def launch_attention(
    name: str, inputs: Iterable[Tensor], writes: Iterable[Tensor], **facts: int
) -> None:
    """The inputs are the query, key and value, as [batch, heads, tokens, size].

    The record called `name` gives the time and the scratch memory, from these and from `facts`.
    """
    arguments = ["Tensor query, Tensor key, Tensor value, Tensor(a!)[] writes"]
    arguments += [f"int {fact}" for fact in facts]
    _operator(name, ", ".join(arguments))(*inputs, list(writes), *map(int, facts.values()))


def run_own_kernels(namespace: str) -> Patch:
    """Keeps a library's operators from giving way to their fake kernels, which omit temporaries."""

    def adopt(original: Wrapper, name: str) -> None:
        if not name.startswith(f"{namespace}::"):
            original(name)

    return Wrap(ACCURACY, "dryrun.pytorch.native:module.adopt_operator", adopt, copies=False)
