"""Names MindSpore's host reads.

The virtual CANN sees every copy to the host, but not which method asked for it or what it gave.
"""

import functools
import os
import reprlib
import sys
import threading
from pathlib import Path
from typing import Any

import mindspore
import numpy

import dryrun
from dryrun import _core
from dryrun.mindspore.cann import cann
from dryrun.mindspore.patches import parameters
from dryrun.patching import (
    ACCURACY,
    Wrap,
    Wrapper,
)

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
    ("/mindspore/patches/host_reads.py", "_print"),
    ("/mindspore/common/parameter.py", ""),
    ("/mindspore/common/initializer.py", ""),
    ("/mindspore/train/serialization.py", ""),
)
_PACKAGE = f"{Path(mindspore.__file__).parent}{os.sep}"

_thread = threading.local()

for _frame in _QUIET_FRAMES:
    _core.add_quiet_frame(*_frame)


def _read(operation: str, original: Wrapper, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
    if getattr(_thread, "reading", False):
        return original(tensor, *args, **kwargs)
    _thread.reading = True
    cann.begin_reading()
    try:
        result = original(tensor, *args, **kwargs)
    finally:
        _thread.reading = False
        copied, guessed = cann.end_reading()
    # MindSpore itself often looks at tensors that never left the host.
    if copied or not sys._getframe(2).f_code.co_filename.startswith(_PACKAGE):
        gives_values = result is not None and operation != "is_contiguous"
        guessed = guessed or (gives_values and parameters.is_unfilled(tensor))
        cann.record_read(operation, guessed, _spell(result))
    return result


def _print(original: Wrapper, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _read("print", original, tensor, *args, **kwargs)


def _spell(value: Any) -> str:
    if not isinstance(value, numpy.ndarray):
        return reprlib.repr(value)
    return repr(value.tolist()) if value.size <= 6 else f"<an array of shape {value.shape}>"


PATCHES = [
    *(
        Wrap(ACCURACY, f"mindspore:Tensor.{method}", functools.partial(_read, operation))
        for method, operation in _READS.items()
    ),
    *(Wrap(ACCURACY, f"mindspore:Tensor.{method}", _print) for method in _PRINTS),
    # Replaces MindSpore's own, which would repeat our warnings, and warn of printing too.
    Wrap(ACCURACY, "mindspore.utils.dryrun:set_simulation", lambda _: dryrun.set_simulation()),
]
