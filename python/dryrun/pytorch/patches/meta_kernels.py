"""Keeps PyTorch's Meta kernels from importing Dynamo, which takes half as long as PyTorch itself.

They import it only to hide from it. Until something else has imported it, they need not hide.
"""

import sys
from types import ModuleType
from typing import Any

from dryrun import runs
from dryrun.patching import SPEED, Hook

# Where torch._disable_dynamo keeps the hidden version of a function, once it has made one.
_HIDDEN = "__dynamo_disable"
_unhidden: list[Any] = []


def _stop_hiding(run: runs.Run, decompositions: ModuleType) -> None:
    if "torch._dynamo" in sys.modules:
        return
    run.cleanup.callback(_hide_again)
    for kernel in decompositions.decomposition_table.values():
        while inner := getattr(kernel, "__wrapped__", None):
            if kernel.__code__.co_filename.endswith("/torch/_compile.py"):
                vars(inner)[_HIDDEN] = inner
                _unhidden.append(inner)
            kernel = inner


def _hide_again(*_: object) -> None:
    while _unhidden:
        vars(_unhidden.pop()).pop(_HIDDEN, None)


PATCHES = [Hook(SPEED, "torch._decomp", _stop_hiding), Hook(SPEED, "torch._dynamo", _hide_again)]
