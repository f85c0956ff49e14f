"""torch.compile: Dynamo really traces, what it does is recorded, and graphs run unfused.

The exception is flex_attention, which is no use unfused.
"""

from types import ModuleType
from typing import Any

from dryrun import runs
from dryrun.patching import ACCURACY, Hook, Wrap, Wrapper
from dryrun.pytorch import api
from dryrun.pytorch.patches import flex_attention

_GRAPH, _RECOMPILE, _GRAPH_BREAK = range(3)
# Backends that torch_npu registers by name.
_ASCEND_BACKENDS = ("npu", "npugraph_ex", "npugraphs")

# By location, for functions that Dynamo is about to compile again.
_failed_guards: dict[str, str] = {}


def run_unfused(graph: Any, _inputs: Any, **_: Any) -> Any:
    return graph.forward


def _skip_inductor(_original: Wrapper, _self: Any, graph: Any, inputs: Any, **_: Any) -> Any:
    flex_attention.fuse(graph)
    return run_unfused(graph, inputs)


def _compile(original: Wrapper, graph: Any, /, *args: Any, **kwargs: Any) -> Any:
    simulator = runs.current().simulator
    code = graph.co_fields
    location = f"{code['co_filename']}:{code['co_firstlineno']}"
    guard = _failed_guards.pop(location, None)
    simulator.record_graph_event(_GRAPH if guard is None else _RECOMPILE, location, guard or "")
    runs.current().note(
        "unfused_graphs",
        "Memory under torch.compile is for unfused execution; fused graphs may need less.",
    )
    return original(graph, *args, **kwargs)


def _end_graph(original: Wrapper, graph: Any, translator: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = original(graph, translator, *args, **kwargs)
    reason = kwargs.get("reason") or args[0]
    if reason.graph_break:
        location = "".join(f"{frame.filename}:{frame.lineno}" for frame in reason.user_stack[-1:])
        cause = str(reason.reason).strip().partition("\n")[0]
        runs.current().simulator.record_graph_event(_GRAPH_BREAK, location, cause)
    return result


def _recompile(original: Wrapper, entries: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
    reasons = original(entries, frame, *args, **kwargs)
    if reasons:
        location = f"{frame.f_code.co_filename}:{frame.f_code.co_firstlineno}"
        _failed_guards[location] = (
            reasons[0].partition(": ")[2].partition("\n")[0].partition("  #")[0]
        )
    return reasons


def _register_npu(_run: runs.Run, dynamo: ModuleType) -> None:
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


def _has_triton(_original: Wrapper, /, *_: Any, **__: Any) -> bool:
    """Dynamo puts a Triton kernel into its graph only if this says so."""
    from torch.utils._triton import has_triton_package

    return bool(has_triton_package())


PATCHES = [
    *flex_attention.PATCHES,
    Wrap(ACCURACY, "torch.utils._triton:has_triton", _has_triton),
    Wrap(ACCURACY, "torch:_TorchCompileInductorWrapper.__call__", _skip_inductor),
    Wrap(ACCURACY, "torch._dynamo.output_graph:OutputGraph.call_user_compiler", _compile),
    Wrap(ACCURACY, "torch._dynamo.output_graph:OutputGraph.compile_subgraph", _end_graph),
    Wrap(ACCURACY, "torch._dynamo.guards:get_and_maybe_log_recompilation_reasons", _recompile),
    Hook(ACCURACY, "torch._dynamo", _register_npu, when=runs.on_npu),
]
