"""Turns a kernel's launch into a recorded operator, and tunes kernels without timing them."""

import functools
import importlib.util
import types
from collections.abc import Callable, Iterator
from typing import Any

from dryrun import runs
from dryrun.integrations.triton.driver import Driver
from dryrun.integrations.triton.writes import written_parameters
from dryrun.patching import ACCURACY, SAFETY, Hook, Wrap, Wrapper

_TUNER = "triton.runtime.autotuner:Autotuner"
_LARGEST_CUDA_GRID = (2**31 - 1, 65535, 65535)


class _Compiled:
    """What a launch or a warm-up returns. Its use of registers and shared memory is a guess."""

    n_regs = 32
    n_spills = 0

    def __init__(self, kernel: Any, options: dict[str, Any]) -> None:
        self._kernel = kernel
        self.name = kernel.fn.__name__
        self.metadata = types.SimpleNamespace(
            name=self.name, shared=1024, num_warps=options.get("num_warps", 4)
        )

    def _init_handles(self) -> None:
        pass

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        def launch(*args: Any, stream: Any = None) -> None:
            parameters = self._kernel.params
            # Before Triton 3.3 a compiled kernel does not take its constants again.
            if len(args) < len(parameters):
                parameters = [one for one in parameters if not one.is_constexpr]
            names = [one.name for one in parameters]
            _launch(self._kernel, grid, dict(zip(names, args, strict=False)))

        return launch


def _run(
    _original: Wrapper, kernel: Any, /, *args: Any, grid: Any, warmup: bool, **named: Any
) -> Any:
    for hook in kernel.pre_run_hooks:
        hook(*args, **named)
    # The other names are options for the compiler.
    call = kernel.signature.bind(*args, **{k: v for k, v in named.items() if k in kernel.arg_names})
    call.apply_defaults()
    if not warmup:
        _launch(kernel, grid(call.arguments) if callable(grid) else grid, call.arguments)
    return _Compiled(kernel, named)


def _launch(kernel: Any, grid: Any, arguments: dict[str, Any]) -> None:
    from dryrun.pytorch import launches

    run, name = runs.current(), kernel.fn.__name__
    written = written_parameters(kernel)
    reads: list[Any] = []
    writes: list[Any] = []
    for parameter, argument in arguments.items():
        for tensor in _tensors(argument):
            if not tensor.is_cpu:
                (writes if parameter in written else reads).append(tensor)
            elif tensor.numel() and not tensor.is_pinned():
                raise ValueError(
                    f"Pointer argument {parameter} of {name} cannot be accessed from Triton (cpu "
                    "tensor?); move it to the card"
                )
    sizes = [int(size) for size in grid]
    if runs.on_cuda(run) and any(map(int.__gt__, sizes, _LARGEST_CUDA_GRID)):
        raise RuntimeError(
            f"Triton Error [CUDA]: invalid argument. The grid of {name} is {tuple(sizes)}, and the "
            f"largest is {_LARGEST_CUDA_GRID}; put the long axis first."
        )
    _note(run)
    if all(sizes):
        launches.launch(f"triton_{name}", reads, writes)


def _tensors(argument: Any) -> Iterator[Any]:
    import torch

    if isinstance(argument, torch.Tensor):
        yield argument
    elif isinstance(argument, tuple):
        for item in argument:
            yield from _tensors(item)
    elif isinstance(base := getattr(argument, "base", None), torch.Tensor):
        # A tensor descriptor, or the result of triton.reinterpret.
        yield base


@functools.cache
def _is_triton_ascend() -> bool:
    return importlib.util.find_spec("triton.backends.ascend") is not None


def _note(run: runs.Run) -> None:
    run.note(
        "triton_kernels",
        "Triton kernels were recorded and not compiled, so an error inside one goes unseen. The "
        "time of each is that of reading and writing its tensors once.",
    )
    if runs.on_npu(run) and not _is_triton_ascend():
        run.note(
            "stock_triton",
            "This Triton cannot launch a kernel on a real NPU. Install triton-ascend there.",
        )


def _try_once(call: Callable[[], None], quantiles: Any = None) -> list[float]:
    """All configurations tie, so the first wins. Timing them on a card takes this buffer."""
    cache = Driver().get_empty_cache_for_benchmark()
    call()
    del cache
    return [1.0, 1.0, 1.0]


def _bench(original: Wrapper, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    before, tuner.do_bench = tuner.do_bench, _try_once
    try:
        return original(tuner, *args, **kwargs)
    finally:
        tuner.do_bench = before


def _skip_disk_cache(_original: Wrapper, _tuner: Any, _key: Any, _configs: Any, tune: Any) -> bool:
    """A real run would take our choice for a measured one."""
    tune()
    return False


def _set_driver(run: runs.Run, drivers: Any) -> None:
    run.cleanup.callback(vars(drivers).update, dict(vars(drivers)))
    drivers.set_active(Driver())


def _add_ascend_names(run: runs.Run, triton: Any) -> None:
    """On an NPU, libraries import this from where triton-ascend has it."""
    from triton.language.extra import libdevice

    if not hasattr(triton.language.math, "tanh"):
        triton.language.math.tanh = libdevice.tanh
        run.cleanup.callback(delattr, triton.language.math, "tanh")


PATCHES = [
    Hook(ACCURACY, "triton", _add_ascend_names, when=runs.on_npu),
    Hook(ACCURACY, "triton.runtime.driver:driver", _set_driver),
    Wrap(ACCURACY, "triton.runtime.jit:JITFunction.run", _run),
    Wrap(ACCURACY, f"{_TUNER}._bench", _bench),
    Wrap(SAFETY, f"{_TUNER}.check_disk_cache", _skip_disk_cache, releases=">=3.4"),
]
