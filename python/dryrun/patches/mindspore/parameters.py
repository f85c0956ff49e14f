"""Leaves large parameters unfilled on the host, where pages never touched take no memory."""

import weakref
from collections.abc import Callable
from typing import Any

import mindspore
from mindspore import Parameter, Tensor
from mindspore.common.initializer import Initializer, One

from dryrun.patches.patcher import Patcher

_Function = Callable[..., Any]
# In elements. The virtual card keeps the values of nothing larger.
_LARGEST_FILLED = 2**16

# Where the unfilled arrays start.
_unfilled: set[int] = set()


def leave_unfilled(patcher: Patcher) -> None:
    patcher.wrap(Initializer, "__call__", _initialise)
    patcher.wrap(Parameter, "_get_parameter_new_args", _copy)


def is_unfilled(tensor: Any) -> bool:
    return tensor._data_ptr() in _unfilled


def _initialise(original: _Function, initializer: Any, array: Any) -> Any:
    if array.size <= _LARGEST_FILLED or mindspore.get_context("device_target") != "Ascend":
        return original(initializer, array)
    _unfilled.add(array.ctypes.data)
    weakref.finalize(array, _unfilled.discard, array.ctypes.data).atexit = False
    return None


def _copy(original: _Function, data: Any, *args: Any, **kwargs: Any) -> Any:
    """Optimizers copy each parameter to make its state."""
    if isinstance(data, Tensor) and not data.has_init and is_unfilled(data):
        data = Tensor(dtype=data.dtype, shape=data.shape, init=One()).init_data()
        return Tensor, data
    return original(data, *args, **kwargs)
