"""Follows cells, gradients and optimizers, to tell a MindSpore program's phases and tensors apart.

MindSpore sends a parameter to the card when a kernel first needs it, so parameters are tagged
afterwards, whenever an outermost call ends.
"""

import contextlib
import enum
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from mindspore import Parameter
from mindspore.graph.api import _pynative_executor

from dryrun import steps
from dryrun.mindspore.cann import cann
from dryrun.patching import Wrapper


class _Phase(enum.IntEnum):
    FORWARD = 1
    BACKWARD = 2
    OPTIMIZER = 3


class _Category(enum.IntEnum):
    PARAMETER = 0
    GRADIENT = 1
    OPTIMIZER_STATE = 2


class Training:
    """Each public method takes the original function, and the call's arguments."""

    def __init__(self, on_graph_step: Callable[[], None]) -> None:
        self._on_graph_step = on_graph_step
        # By id, because comparing tensors launches kernels.
        self._parameters: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        # Of cells and parameters.
        self._scopes: dict[int, int] = {}
        self._running_scopes = [0]
        self._phase = _Phase.FORWARD
        self._tagged_at: int | None = None

    def add_parameter(self, parameter: Any) -> None:
        self._parameters[id(parameter)] = parameter
        self._tagged_at = None

    def add_optimizer(self, optimizer: Any) -> None:
        self._optimizers[id(optimizer)] = optimizer

    def call_cell(self, original: Wrapper, cell: Any, /, *args: Any, **kwargs: Any) -> Any:
        if id(cell) in self._optimizers and self._phase != _Phase.OPTIMIZER:
            return self._step(original, cell, *args, **kwargs)
        if id(cell) not in self._scopes:
            self._name(cell)
        self._running_scopes.append(self._scopes[id(cell)])
        cann.set_scope(self._running_scopes[-1])
        cann.set_phase(self._phase)
        try:
            return original(cell, *args, **kwargs)
        finally:
            self._running_scopes.pop()
            cann.set_scope(self._running_scopes[-1])
            if len(self._running_scopes) == 1:
                self.tag()

    def run_backward(self, original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
        with self._in_phase(_Phase.BACKWARD):
            return original(*args, **kwargs)

    def run_graph(self, original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
        """A compiled graph may hold an optimizer, whose Python code then never runs."""
        cann.synchronize()
        launches = cann.launches
        result = original(*args, **kwargs)
        _pynative_executor.sync()
        cann.synchronize()
        self.tag()
        for optimizer in list(self._optimizers.values()) if self._phase == _Phase.FORWARD else ():
            if any(cann.last_use(_address(state)) > launches for state in _state_of(optimizer)):
                self._on_graph_step()
                steps.count_step(optimizer)
        return result

    def tag(self) -> None:
        if self._tagged_at == cann.persistent_allocations:
            return
        self._tagged_at = cann.persistent_allocations
        for key, parameter in list(self._parameters.items()):
            cann.tag(_address(parameter), _Category.PARAMETER, self._scopes.get(key, 0))
        for optimizer in list(self._optimizers.values()):
            for state in _state_of(optimizer):
                cann.tag(_address(state), _Category.OPTIMIZER_STATE, 0)

    def _step(self, original: Wrapper, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        for gradient in _flatten([*args[:1], kwargs.get("gradients")]):
            if hasattr(gradient, "_data_ptr"):
                cann.tag(_address(gradient), _Category.GRADIENT, 0)
        with self._in_phase(_Phase.OPTIMIZER):
            result = original(optimizer, *args, **kwargs)
        steps.count_step(optimizer)
        return result

    @contextlib.contextmanager
    def _in_phase(self, phase: _Phase) -> Iterator[None]:
        before = self._phase
        self._enter(phase)
        try:
            yield
        finally:
            self._enter(before)
            self.tag()

    def _enter(self, phase: _Phase) -> None:
        _pynative_executor.sync()
        self._phase = phase
        cann.set_phase(phase)

    def _name(self, root: Any) -> None:
        """A cell is named by its path from the outermost one that was running at first sight."""
        for name, cell in root.cells_and_names(name_prefix=type(root).__name__):
            scope = cann.scope_named(name)
            for member in (cell, *cell._params.values()):
                if member is not None and id(member) not in self._scopes:
                    self._scopes[id(member)] = scope
                    weakref.finalize(member, self._scopes.pop, id(member), None).atexit = False


def _address(tensor: Any) -> int:
    return int(tensor._data_ptr())


def _flatten(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _flatten(item)
    else:
        yield value


def _state_of(optimizer: Any) -> list[Any]:
    trained = set(map(id, optimizer.parameters))
    return [
        value
        for value in _flatten(vars(optimizer))
        if isinstance(value, Parameter) and id(value) not in trained
    ]
