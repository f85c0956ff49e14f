"""Work on a stream that is not a kernel: groups of captured tasks, signals and host functions."""

from collections.abc import Callable
from typing import Any

from dryrun.pytorch import native, options, unsimulated
from dryrun.pytorch.api import graphs, streams

__all__ = [
    "ExternalEvent",
    "NPUGraph",
    "NpuGraphOpHandler",
    "SyncLaunchStream",
    "_launch_host_func",
    "_subscribe_report",
    "_unsubscribe_report",
    "graph_task_group_begin",
    "graph_task_group_end",
    "graph_task_update_begin",
    "graph_task_update_end",
    "register_npu_graph_handler",
    "super_kernel_scope_begin",
    "super_kernel_scope_end",
]

NPUGraph = graphs.Graph


class SyncLaunchStream(streams.Stream):
    """Skips the host's queue of launches, which a virtual card does not have."""

    def set_data_preprocess_stream(self, is_data_preprocess_stream: bool = False) -> None:
        unsimulated.note_no_effect("set_data_preprocess_stream", "the stream is like any other")


class ExternalEvent:
    """Lets a captured graph wait for work outside it."""

    def __init__(self) -> None:
        self._event: Any = streams.Event()

    def record(self, stream: Any = None) -> None:
        self._event.record(streams.current_stream() if stream is None else stream)

    def wait(self, stream: Any = None) -> None:
        self._event.wait(streams.current_stream() if stream is None else stream)

    def reset(self, stream: Any = None) -> None:
        self._event = streams.Event()


class TaskGroup:
    """The handle of captured launches whose arguments may be replaced."""


def _begin(kind: str, stream: Any) -> None:
    if options.settings().get((kind, stream)):
        raise RuntimeError(f"graph_task_{kind}_begin was called twice on this stream")
    options.settings()[kind, stream] = True


def _end(kind: str, stream: Any) -> None:
    if not options.settings().pop((kind, stream), False):
        raise RuntimeError(f"graph_task_{kind}_end needs graph_task_{kind}_begin on its stream")


def graph_task_group_begin(stream: Any) -> None:
    if not graphs.is_current_stream_capturing():
        raise RuntimeError("graph_task_group_begin works only while a graph is being captured")
    _begin("group", stream)
    # A replay would compute with the arguments from before any update.
    if capture := native.module.current_capture():
        capture.give_up_values()
        capture.set_timed(False)


def graph_task_group_end(stream: Any) -> TaskGroup:
    _end("group", stream)
    if capture := native.module.current_capture():
        capture.set_timed(True)
    return TaskGroup()


def graph_task_update_begin(stream: Any, handle: TaskGroup) -> None:
    if not isinstance(handle, TaskGroup):
        raise TypeError(f"handle must come from graph_task_group_end, and is a {type(handle)}")
    _begin("update", stream)
    # An update may follow the replay that waits for it. So a group takes its time here, with its
    # new arguments, on the stream that replays.
    settings = options.settings()
    settings["stream before update"] = streams.current_stream()
    streams.set_stream(settings.get(graphs.REPLAYING_STREAM, streams.default_stream()))


def graph_task_update_end(stream: Any) -> None:
    _end("update", stream)
    streams.set_stream(options.settings().pop("stream before update"))


def super_kernel_scope_begin(scope_name: str | None = None) -> None:
    if scope_name is not None and not scope_name.strip():
        raise RuntimeError("scope_name should be None or a non-empty string.")
    unsimulated.note_no_effect("A super kernel's scope", "its kernels are launched one by one")


super_kernel_scope_end = super_kernel_scope_begin


class NpuGraphOpHandler:
    """The base of classes that tell a graph how to update an operator's arguments."""


def register_npu_graph_handler(op_names: "str | list[str]") -> Callable[[type], type]:
    unsimulated.note_no_effect("register_npu_graph_handler", "a graph's update calls no handler")
    return lambda handler: handler


def _launch_host_func(op_stream: Any, fn: Callable[[Any], object], user_data: Any) -> None:
    """The stream's earlier work is already done."""
    if graphs.is_current_stream_capturing():
        unsimulated.note_no_effect("A host function in a graph", "a replay does not call it")
    else:
        fn(user_data)


def _subscribe_report(op_stream: Any) -> None:
    """Host functions run on the thread that launches them."""


_unsubscribe_report = _subscribe_report
