"""torch.compile: Dynamo really traces, what it does is recorded, and graphs run unfused."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from dryrun import session
from dryrun.patches.patcher import Patcher
from dryrun.pytorch import api, native

_Function = Callable[..., Any]
_GRAPH, _RECOMPILE, _GRAPH_BREAK = range(3)
# Backends that torch_npu registers by name.
_ASCEND_BACKENDS = ("npu", "npugraph_ex", "npugraphs")

# By location, for functions that Dynamo is about to compile again.
_failed_guards: dict[str, str] = {}


def run_unfused(graph: Any, _inputs: Any, **_: Any) -> Any:
    return graph.forward


def record(patcher: Patcher) -> None:
    def skip_inductor(_original: _Function, _self: Any, graph: Any, inputs: Any, **_: Any) -> Any:
        return run_unfused(graph, inputs)

    patcher.wrap(torch._TorchCompileInductorWrapper, "__call__", skip_inductor)
    patcher.wrap_on_import("torch._dynamo.output_graph:OutputGraph.call_user_compiler", _compile)
    patcher.wrap_on_import("torch._dynamo.output_graph:OutputGraph.compile_subgraph", _end_graph)
    patcher.wrap_on_import(
        "torch._dynamo.guards:get_and_maybe_log_recompilation_reasons", _recompile
    )
    if native.device_type == "npu":
        patcher.when_imported("torch._dynamo")(_register_npu)


def _compile(original: _Function, graph: Any, /, *args: Any, **kwargs: Any) -> Any:
    simulator = session.current().simulator
    code = graph.co_fields
    location = f"{code['co_filename']}:{code['co_firstlineno']}"
    guard = _failed_guards.pop(location, None)
    simulator.record_graph_event(_GRAPH if guard is None else _RECOMPILE, location, guard or "")
    simulator.add_note(
        "Memory under torch.compile is for unfused execution; fused graphs may need less."
    )
    return original(graph, *args, **kwargs)


def _end_graph(
    original: _Function, graph: Any, translator: Any, reason: Any, *args: Any, **kwargs: Any
) -> Any:
    result = original(graph, translator, reason, *args, **kwargs)
    if reason.graph_break:
        location = "".join(f"{frame.filename}:{frame.lineno}" for frame in reason.user_stack[-1:])
        cause = str(reason.reason).strip().partition("\n")[0]
        session.current().simulator.record_graph_event(_GRAPH_BREAK, location, cause)
    return result


def _recompile(original: _Function, entries: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
    reasons = original(entries, frame, *args, **kwargs)
    if reasons:
        location = f"{frame.f_code.co_filename}:{frame.f_code.co_firstlineno}"
        _failed_guards[location] = (
            reasons[0].partition(": ")[2].partition("\n")[0].partition("  #")[0]
        )
    return reasons


def _register_npu(dynamo: ModuleType) -> None:
    from torch._dynamo import device_interface

    if "npu" in device_interface.device_interfaces:
        return
    members = {
        name: staticmethod(value) if callable(value) and not isinstance(value, type) else value
        for part in (api.devices, api.streams, api.memory)
        for name, value in api.exports(part).items()
    }
    interface = type("NpuInterface", (device_interface.DeviceInterface,), members)
    device_interface.register_interface_for_device("npu", interface)
    for name in _ASCEND_BACKENDS:
        dynamo.register_backend(run_unfused, name=name)
