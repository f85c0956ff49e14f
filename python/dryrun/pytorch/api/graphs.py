"""Graph capture. Captured work allocates from a private pool, and a replay allocates nothing."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree

from dryrun import runs
from dryrun.pytorch import native, options
from dryrun.pytorch.api import devices, memory, streams

__all__ = ["graph", "graph_pool_handle", "is_current_stream_capturing", "make_graphed_callables"]

_PoolId = tuple[int, int]
# Among the settings: where the latest replay ran.
REPLAYING_STREAM = "replaying stream"

graph_pool_handle = memory.new_pool_id


def is_current_stream_capturing() -> bool:
    run = runs.active()
    return run is not None and run.simulator.capturing(devices.current_device())


class Graph:
    """torch.npu.NPUGraph and torch.cuda.CUDAGraph."""

    def __init__(self, keep_graph: bool = False) -> None:
        self._pool: _PoolId | None = None
        self._release: Callable[[], object] = lambda: None
        self._captured: Any = None

    def capture_begin(self, pool: Any = None, capture_error_mode: str = "global", **_: Any) -> None:
        if self._pool is not None:
            raise RuntimeError(
                "This graph instance already owns a captured graph. To capture a new graph, "
                "create a new instance."
            )
        pool = getattr(pool, "id", pool) or graph_pool_handle()
        simulator, stream = runs.current().simulator, streams.current_stream()
        simulator.begin_capture(stream.device_index, stream.stream_id, pool[1])
        self._pool = pool
        self._release = weakref.finalize(self, simulator.release_pool, stream.device_index, pool[1])
        native.module.begin_capture()

    def capture_end(self) -> None:
        stream = streams.current_stream()
        runs.current().simulator.end_capture(stream.device_index, stream.stream_id)
        self._captured = native.module.end_capture()

    def replay(self) -> None:
        if self._captured is None:
            raise RuntimeError("Called replay() without a preceding successful capture.")
        options.settings()[REPLAYING_STREAM] = streams.current_stream()
        self._captured.replay()

    def reset(self) -> None:
        self._release()
        self._pool = self._captured = None

    def pool(self) -> _PoolId:
        if self._pool is None:
            raise RuntimeError("Called pool() without a preceding successful capture.")
        return self._pool

    def register_generator_state(self, generator: torch.Generator) -> None:
        """A replay draws from a generator as any other call does."""

    def update(self, cpu_update_input: object) -> None:
        """Host-side arguments change no allocation, but a replay's values would be stale."""
        if self._captured is not None:
            self._captured.give_up_values()


class graph:
    """Captures the work of a `with` block, on a side stream."""

    default_capture_stream: streams.Stream | None = None

    def __init__(
        self, captured: Graph | None = None, pool: Any = None, stream: Any = None, **named: Any
    ) -> None:
        if graph.default_capture_stream is None:
            graph.default_capture_stream = streams.Stream()
        self._graph: Graph = captured or named.get("npu_graph") or named["cuda_graph"]
        self._pool = pool
        self._stream = streams.stream(graph.default_capture_stream if stream is None else stream)

    def __enter__(self) -> None:
        devices.synchronize()
        memory.empty_cache()
        self._stream.__enter__()
        try:
            self._graph.capture_begin(self._pool)
        except BaseException:
            self._stream.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            self._graph.capture_end()
        finally:
            self._stream.__exit__()


def _refill(static: Sequence[Any], given: Sequence[Any]) -> None:
    for tensor, values in zip(static, given, strict=True):
        if tensor is not None and tensor.data_ptr() != values.data_ptr():
            tensor.detach().copy_(values)


class _Graphed:
    """One callable's captured forward and backward passes, with their static tensors."""

    def __init__(self, function: Any, samples: Sequence[Any]) -> None:
        self.function, self.samples = function, samples
        is_module = isinstance(function, torch.nn.Module)
        self.parameters = tuple(function.parameters()) if is_module else ()
        self.inputs = (*_pytree.tree_leaves(samples), *self.parameters)
        self.forward, self.backward = Graph(), Graph()

    def run_forward(self) -> None:
        self.outputs, self.structure = _pytree.tree_flatten(self.function(*self.samples))

    def make_output_gradients(self) -> None:
        self.output_gradients = [
            torch.empty_like(o) if o.requires_grad else None for o in self.outputs
        ]

    def run_backward(self, allow_unused: bool) -> None:
        outputs = [output for output in self.outputs if output.requires_grad]
        wanted = [tensor for tensor in self.inputs if tensor.requires_grad]
        given = [gradient for gradient in self.output_gradients if gradient is not None]
        found = iter(
            torch.autograd.grad(outputs, wanted, given, allow_unused=allow_unused)
            if outputs
            else ()
        )
        self.gradients = [next(found, None) if i.requires_grad else None for i in self.inputs]

    def replaying(self) -> Any:
        graphed = self

        class Replay(torch.autograd.Function):
            @staticmethod
            def forward(_context: Any, *inputs: Any) -> tuple[torch.Tensor, ...]:
                _refill(graphed.inputs, inputs)
                graphed.forward.replay()
                return tuple(output.detach() for output in graphed.outputs)

            @staticmethod
            def backward(_context: Any, *gradients: Any) -> tuple[Any, ...]:
                _refill(graphed.output_gradients, gradients)
                graphed.backward.replay()
                return tuple(g if g is None else g.detach() for g in graphed.gradients)

        def call(*args: Any) -> Any:
            outputs = Replay.apply(*_pytree.tree_leaves(args), *self.parameters)
            return _pytree.tree_unflatten(outputs, self.structure)

        module = self.function
        if not isinstance(module, torch.nn.Module):
            return call
        eager, training = module.forward, module.training
        module.forward = lambda *args: (call if module.training == training else eager)(*args)
        return module


def make_graphed_callables(
    callables: Any,
    sample_args: Any,
    num_warmup_iters: int = 3,
    allow_unused_input: bool = False,
    pool: _PoolId | None = None,
) -> Any:
    several = isinstance(callables, tuple)
    pairs = zip(callables, sample_args, strict=True) if several else [(callables, sample_args)]
    parts = [_Graphed(function, samples) for function, samples in pairs]
    with streams.stream(streams.Stream()):
        for part in parts:
            for _ in range(num_warmup_iters):
                warm_up = _Graphed(part.function, part.samples)
                warm_up.run_forward()
                warm_up.make_output_gradients()
                warm_up.run_backward(allow_unused_input)
                del warm_up
    pool = pool or graph_pool_handle()
    for part in parts:
        with graph(part.forward, pool):
            part.run_forward()
    for part in reversed(parts):
        part.make_output_gradients()
        with graph(part.backward, pool):
            part.run_backward(allow_unused_input)
        part.outputs = [output.detach() for output in part.outputs]
    replaying = tuple(part.replaying() for part in parts)
    return replaying if several else replaying[0]
