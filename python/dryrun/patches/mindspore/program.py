"""Follows a MindSpore program: its device, its training steps and its compilations."""

import collections
import contextlib
import gc
import io
import os
from collections.abc import Callable
from typing import Any

import mindspore
import numpy
from mindspore import _c_expression as native
from mindspore.experimental import optim
from mindspore.graph import api

from dryrun import _core, session
from dryrun.cann import card
from dryrun.cann.training import Training
from dryrun.patches.patcher import Patcher

_Function = Callable[..., Any]
_GRAPH, _RECOMPILE = 0, 1
_UNFUSED = "Graphs at jit_level O1 ran without operator fusion; the card may need less memory."


def apply(patcher: Patcher, imported_before: bool) -> None:
    # Each operator then runs on the thread that called it, whose stack says where it came from.
    mindspore.runtime.launch_blocking()
    _run_graphs_as_a_server_does()
    if imported_before:
        _switch_to_ascend(patcher.run)
    if not numpy.__version__.startswith("1."):
        _get_past_numpy_check()
    patcher.run.out_of_memory_tests.append(
        lambda error: isinstance(error, RuntimeError) and card.out_of_memory
    )
    _follow_training(patcher, imported_before)
    _record_compilations(patcher)


def _run_graphs_as_a_server_does() -> None:
    """By default a small host gets one dispatch thread, and then another runtime for graphs."""
    context = native.MSContext.get_instance()
    context.set_param(native.ms_ctx_param.inter_op_parallel_num, 2)
    context.set_param(native.ms_ctx_param.runtime_num_threads, 0)
    if os.cpu_count() == 1:
        session.current().simulator.add_note(
            "On a host with one core, compiled graphs keep their inputs longer than on a server."
        )


def _switch_to_ascend(run: session.Run) -> None:
    """It would have been the default, had CANN been there at the import."""
    if not native.DeviceManagerConf.get_instance().is_device_enable():
        mindspore.context._context().set_device_target("Ascend")
    host = native.DeviceContextManager.get_instance().get_device_context("CPU")
    if host is not None and host.initialized():
        # MindSpore settles at its first operator whether they run in the background.
        run.before_report.append(api._pynative_executor.sync)
        run.simulator.add_note(
            "MindSpore ran operators before the dry run began, so memory may be put down to the "
            "wrong lines, and held longer. Start the dry run first, or use `dryrun run`."
        )


def _get_past_numpy_check() -> None:
    """MindSpore is built for NumPy 1. Under 2, the first call that looks for it fails."""
    with contextlib.redirect_stderr(io.StringIO()), contextlib.suppress(TypeError, SystemError):
        mindspore.mint.add(mindspore.Tensor(0), object())
    session.current().simulator.add_note(
        f"MindSpore {mindspore.__version__} needs numpy<2. With NumPy {numpy.__version__} its "
        "operators refuse NumPy scalars, and a real run may fail where this one did not."
    )


def _follow_training(patcher: Patcher, imported_before: bool) -> None:
    training = Training(
        on_graph_step=lambda: session.current().simulator.add_note(
            "A whole training step ran as one compiled graph, where gradients cannot be told from "
            "activations."
        )
    )
    optimizers = (mindspore.nn.Optimizer, optim.Optimizer)

    def then(add: Callable[[Any], None]) -> _Function:
        def construct(original: _Function, made: Any, /, *args: Any, **kwargs: Any) -> None:
            original(made, *args, **kwargs)
            add(made)

        return construct

    patcher.wrap(mindspore.Parameter, "__init__", then(training.add_parameter))
    for optimizer in optimizers:
        patcher.wrap(optimizer, "__init__", then(training.add_optimizer))
    for value in gc.get_objects() if imported_before else ():
        if issubclass(type(value), mindspore.Parameter):
            training.add_parameter(value)
        elif issubclass(type(value), optimizers):
            training.add_optimizer(value)
    patcher.wrap(mindspore.nn.Cell, "__call__", training.call_cell)
    patcher.wrap(api._PyNativeExecutor, "grad", training.run_backward)
    patcher.wrap(api._PyNativeExecutor, "grad_jit", training.run_graph)
    patcher.wrap(api._CellGraphExecutor, "_exec_pip", training.run_graph)


def _record_compilations(patcher: Patcher) -> None:
    """MindSpore asks its compiler only for a signature that its own cache lacks."""
    compiled: collections.Counter[int] = collections.Counter()

    def compile_graph(
        original: _Function, executor: Any, source: Any, inputs: Any, /, *args: Any
    ) -> Any:
        result = original(executor, source, inputs, *args)
        name = getattr(source, "__qualname__", type(source).__name__)
        session.current().simulator.record_graph_event(
            _RECOMPILE if compiled[id(source)] else _GRAPH,
            _core.current_location(),
            f"{name}{_spell(tuple(inputs))}",
        )
        compiled[id(source)] += 1
        if any(isinstance(config, dict) and config.get("jit_level") == "O1" for config in args):
            session.current().simulator.add_note(_UNFUSED)
        return result

    for executor in (native.JitExecutor_, native.GraphExecutor_):
        patcher.wrap(executor, "compile", compile_graph)


def _spell(value: Any) -> str:
    if isinstance(value, mindspore.Tensor):
        return f"{str(value.dtype).lower()}{list(value.shape)}"
    if isinstance(value, tuple | list):
        return f"({', '.join([*map(_spell, value[:4]), *['...'] * (len(value) > 4)])})"
    return repr(value) if isinstance(value, int | float | str | None) else type(value).__name__
