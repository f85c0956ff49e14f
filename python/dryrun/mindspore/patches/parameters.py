"""Leaves large parameters unfilled on the host, where pages never touched take no memory."""

import weakref
from typing import Any

import mindspore
from mindspore import Tensor
from mindspore.common.initializer import One

from dryrun.patching import (
    SPEED,
    Wrap,
    Wrapper,
)

# In elements. The virtual card keeps the values of nothing larger.
_LARGEST_FILLED = 2**16

# Where the unfilled arrays start.
_unfilled: set[int] = set()


def is_unfilled(tensor: Any) -> bool:
    return tensor._data_ptr() in _unfilled


def _initialise(original: Wrapper, initializer: Any, array: Any) -> Any:
    if array.size <= _LARGEST_FILLED or mindspore.get_context("device_target") != "Ascend":
        return original(initializer, array)
    _unfilled.add(array.ctypes.data)
    weakref.finalize(array, _unfilled.discard, array.ctypes.data).atexit = False
    return None


def _copy(original: Wrapper, data: Any, *args: Any, **kwargs: Any) -> Any:
    """Optimizers copy each parameter to make its state."""
    if isinstance(data, Tensor) and not data.has_init and is_unfilled(data):
        data = Tensor(dtype=data.dtype, shape=data.shape, init=One()).init_data()
        return Tensor, data
    return original(data, *args, **kwargs)


PATCHES = [
    Wrap(SPEED, "mindspore.common.initializer:Initializer.__call__", _initialise),
    Wrap(SPEED, "mindspore:Parameter._get_parameter_new_args", _copy),
]
