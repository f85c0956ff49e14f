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

from dryrun import _core, runs
from dryrun.mindspore.cann import cann
from dryrun.mindspore.training import Training
from dryrun.patching import (
    ACCURACY,
    Wrap,
    Wrapper,
)

_GRAPH, _RECOMPILE = 0, 1
_UNFUSED = "Graphs at jit_level O1 ran without operator fusion; the card may need less memory."

# Both are the current run's.
_training: Training
_compiled: collections.Counter[int] = collections.Counter()


def prepare(run: runs.Run, imported_before: bool) -> None:
    # Each operator then runs on the thread that called it, whose stack says where it came from.
    mindspore.runtime.launch_blocking()
    _run_graphs_as_a_server_does()
    if imported_before:
        _switch_to_ascend(run)
    if not numpy.__version__.startswith("1."):
        _get_past_numpy_check()
    run.out_of_memory_tests.append(
        lambda error: isinstance(error, RuntimeError) and cann.out_of_memory
    )
    _follow_training(imported_before)
    _compiled.clear()


def _run_graphs_as_a_server_does() -> None:
    """By default a small host gets one dispatch thread, and then another runtime for graphs."""
    context = native.MSContext.get_instance()
    context.set_param(native.ms_ctx_param.inter_op_parallel_num, 2)
    context.set_param(native.ms_ctx_param.runtime_num_threads, 0)
    if os.cpu_count() == 1:
        runs.current().note(
            "one_core",
            "On a host with one core, compiled graphs keep their inputs longer than on a server.",
        )


def _switch_to_ascend(run: runs.Run) -> None:
    """It would have been the default, had CANN been there at the import."""
    if not native.DeviceManagerConf.get_instance().is_device_enable():
        mindspore.context._context().set_device_target("Ascend")
    host = native.DeviceContextManager.get_instance().get_device_context("CPU")
    if host is not None and host.initialized():
        # MindSpore settles at its first operator whether they run in the background.
        run.before_report.append(api._pynative_executor.sync)
        run.note(
            "late_start",
            "MindSpore ran operators before the dry run began, so memory may be put down to the "
            "wrong lines, and held longer. Start the dry run first, or use `dryrun run`.",
        )


def _get_past_numpy_check() -> None:
    """MindSpore is built for NumPy 1. Under 2, the first call that looks for it fails."""
    with contextlib.redirect_stderr(io.StringIO()), contextlib.suppress(TypeError, SystemError):
        mindspore.mint.add(mindspore.Tensor(0), object())
    runs.current().note(
        "numpy_release",
        f"MindSpore {mindspore.__version__} needs numpy<2. With NumPy {numpy.__version__} its "
        "operators refuse NumPy scalars, and a real run may fail where this one did not.",
    )


def _follow_training(imported_before: bool) -> None:
    global _training
    _training = Training(
        on_graph_step=lambda: runs.current().note(
            "graph_step",
            "A whole training step ran as one compiled graph, where gradients cannot be told from "
            "activations.",
        )
    )
    for value in gc.get_objects() if imported_before else ():
        if issubclass(type(value), mindspore.Parameter):
            _training.add_parameter(value)
        elif issubclass(type(value), mindspore.nn.Optimizer | optim.Optimizer):
            _training.add_optimizer(value)


def _then(add: Callable[[Training, Any], None]) -> Wrapper:
    def construct(original: Wrapper, made: Any, /, *args: Any, **kwargs: Any) -> None:
        original(made, *args, **kwargs)
        add(_training, made)

    return construct


def _through(method: Wrapper) -> Wrapper:
    return lambda *args, **kwargs: method(_training, *args, **kwargs)


def _compile_graph(
    original: Wrapper, executor: Any, source: Any, inputs: Any, /, *args: Any
) -> Any:
    """MindSpore asks its compiler only for a signature that its own cache lacks."""
    result = original(executor, source, inputs, *args)
    name = getattr(source, "__qualname__", type(source).__name__)
    runs.current().simulator.record_graph_event(
        _RECOMPILE if _compiled[id(source)] else _GRAPH,
        _core.current_location(),
        f"{name}{_spell(tuple(inputs))}",
    )
    _compiled[id(source)] += 1
    if any(isinstance(config, dict) and config.get("jit_level") == "O1" for config in args):
        runs.current().note("unfused_graphs", _UNFUSED)
    return result


def _spell(value: Any) -> str:
    if isinstance(value, mindspore.Tensor):
        return f"{str(value.dtype).lower()}{list(value.shape)}"
    if isinstance(value, tuple | list):
        return f"({', '.join([*map(_spell, value[:4]), *['...'] * (len(value) > 4)])})"
    return repr(value) if isinstance(value, int | float | str | None) else type(value).__name__


_API = "mindspore.graph.api"

PATCHES = [
    Wrap(ACCURACY, "mindspore:Parameter.__init__", _then(Training.add_parameter)),
    Wrap(ACCURACY, "mindspore.nn:Optimizer.__init__", _then(Training.add_optimizer)),
    Wrap(
        ACCURACY, "mindspore.experimental.optim:Optimizer.__init__", _then(Training.add_optimizer)
    ),
    Wrap(ACCURACY, "mindspore.nn:Cell.__call__", _through(Training.call_cell)),
    Wrap(ACCURACY, f"{_API}:_PyNativeExecutor.grad", _through(Training.run_backward)),
    Wrap(ACCURACY, f"{_API}:_PyNativeExecutor.grad_jit", _through(Training.run_graph)),
    Wrap(ACCURACY, f"{_API}:_CellGraphExecutor._exec_pip", _through(Training.run_graph)),
    Wrap(ACCURACY, "mindspore._c_expression:JitExecutor_.compile", _compile_graph),
    Wrap(ACCURACY, "mindspore._c_expression:GraphExecutor_.compile", _compile_graph),
]
