"""Names MindSpore's host reads.

The virtual CANN sees every copy to the host, but not which method asked for it or what it gave.
"""

import functools
import os
import reprlib
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mindspore
import numpy
from mindspore import Tensor

import dryrun
from dryrun import _core
from dryrun.cann import card
from dryrun.patches.mindspore import parameters
from dryrun.patches.patcher import Patcher

_Function = Callable[..., Any]
_READS = {
    "asnumpy": "asnumpy",
    "numpy": "asnumpy",
    "__array__": "asnumpy",
    "item": "item",
    "tolist": "tolist",
    "__bool__": "bool",
    "__int__": "int",
    "__index__": "int",
    "__float__": "float",
    "flush_from_cache": "flush_from_cache",
    "is_contiguous": "is_contiguous",
}
_PRINTS = ("__str__", "__repr__", "__format__")
# Reads under these print a tensor, initialise a parameter or save one.
_QUIET_FRAMES = (
    ("/patches/mindspore/host_reads.py", "_print"),
    ("/mindspore/common/parameter.py", ""),
    ("/mindspore/common/initializer.py", ""),
    ("/mindspore/train/serialization.py", ""),
)
_PACKAGE = f"{Path(mindspore.__file__).parent}{os.sep}"

_thread = threading.local()

for _frame in _QUIET_FRAMES:
    _core.add_quiet_frame(*_frame)


def apply(patcher: Patcher) -> None:
    for method, operation in _READS.items():
        patcher.wrap(Tensor, method, functools.partial(_read, operation))
    for method in _PRINTS:
        patcher.wrap(Tensor, method, _print)
    # Its own would warn a second time, and of printing and indexing too.
    patcher.wrap_on_import(
        "mindspore.utils.dryrun:set_simulation", lambda _original: dryrun.set_simulation()
    )


def _read(operation: str, original: _Function, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
    if getattr(_thread, "reading", False):
        return original(tensor, *args, **kwargs)
    _thread.reading = True
    card.begin_reading()
    try:
        result = original(tensor, *args, **kwargs)
    finally:
        _thread.reading = False
        copied, guessed = card.end_reading()
    # MindSpore itself often looks at tensors that never left the host.
    if copied or not sys._getframe(2).f_code.co_filename.startswith(_PACKAGE):
        gives_values = result is not None and operation != "is_contiguous"
        guessed = guessed or (gives_values and parameters.is_unfilled(tensor))
        card.record_read(operation, guessed, _spell(result))
    return result


def _print(original: _Function, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _read("print", original, tensor, *args, **kwargs)


def _spell(value: Any) -> str:
    if not isinstance(value, numpy.ndarray):
        return reprlib.repr(value)
    return repr(value.tolist()) if value.size <= 6 else f"<an array of shape {value.shape}>"
