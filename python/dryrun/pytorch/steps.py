"""Follows optimizers, to count training steps and to tell their state from other memory."""

import contextlib
import contextvars
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from dryrun import runs
from dryrun.pytorch import native
from dryrun.steps import count_step, optimizer_used

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_in_larger_step = contextvars.ContextVar("in_larger_step", default=False)


def watch_optimizers(run: runs.Run) -> None:
    run.cleanup.callback(register_optimizer_step_pre_hook(_before_step).remove)
    run.cleanup.callback(register_optimizer_step_post_hook(_after_step).remove)


@contextlib.contextmanager
def one_step(owner: object) -> Iterator[None]:
    """Counts as one step of `owner`, however many optimizers it steps inside."""
    native.module.set_in_optimizer(True)
    token = _in_larger_step.set(True)
    try:
        yield
    finally:
        _in_larger_step.reset(token)
        native.module.set_in_optimizer(False)
    count_step(owner)


def _before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments:
    if not torch.compiler.is_compiling():
        _enter(optimizer)
        args = (args[0], *(_outside_optimizer(a, optimizer) for a in args[1:2]), *args[2:])
        if "closure" in kwargs:
            kwargs = {**kwargs, "closure": _outside_optimizer(kwargs["closure"], optimizer)}
    return args, kwargs


def _after_step(optimizer: Any, _args: tuple[Any, ...], _kwargs: dict[str, Any]) -> None:
    if torch.compiler.is_compiling():
        return
    _tag(optimizer)
    # A container, such as torchtitan's, may step its parts by functions that call no hook.
    parts = vars(optimizer).get("optimizers")
    for each in (optimizer, *(parts if isinstance(parts, list) else ())):
        optimizer_used(each)
    if not (_in_larger_step.get() or _is_inside_another_step()):
        native.module.set_in_optimizer(False)
        count_step(optimizer)


def _enter(optimizer: Any) -> None:
    native.module.set_in_optimizer(True)
    _tag(optimizer)


def _tag(optimizer: Any) -> None:
    state = optimizer.state
    native.module.tag_optimizer(
        list(optimizer.param_groups), state if isinstance(state, dict) else {}
    )


def _outside_optimizer(closure: Any, optimizer: Any) -> Any:
    """A closure runs the forward and backward passes."""
    if not callable(closure):
        return closure
    function: Callable[..., Any] = closure

    @functools.wraps(function, updated=())
    def run_passes(*args: Any, **kwargs: Any) -> Any:
        native.module.set_in_optimizer(False)
        result = function(*args, **kwargs)
        _enter(optimizer)
        return result

    return run_passes


def _is_inside_another_step() -> bool:
    """Wrappers and subclasses call the step of the optimizer beneath them."""
    hook_caller = sys._getframe(2)
    frame = hook_caller.f_back
    while frame is not None and frame.f_code is not hook_caller.f_code:
        frame = frame.f_back
    return frame is not None
