"""Everything that differs in Python between the releases of PyTorch.

A patch whose target only some releases have says so where it is declared.
"""

import contextlib
import importlib
import types
import unittest.mock
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

RELEASE = tuple(int(part) for part in torch.__version__.split(".")[:2])
OLDEST = (2, 7)
# From here on gloo and nccl are entries in the table of backends, like any other.
BUILTIN_BACKENDS_ARE_PLUGINS = RELEASE >= (2, 14)
# Later releases take cuBLAS's workspace for each product.
KEEPS_BLAS_WORKSPACE = RELEASE < (2, 15)
# Whether the CUDA allocator reads PYTORCH_ALLOC_CONF. For an NPU the software stack decides.
CUDA_READS_COMMON_VARIABLE = RELEASE >= (2, 10)
# Settings of the CUDA allocator, by the last release that is known to refuse them.
_CUDA_KEYS_AFTER = {
    (2, 7): ("graph_capture_record_stream_reuse",),
    (2, 9): ("per_process_memory_fraction", "pinned_reserve_segment_size_mb"),
    (2, 10): ("large_segment_size_mb", "pinned_free_catch_all", "throw_on_cudamalloc_oom"),
    (2, 12): ("pinned_max_cached_size_mb", "pinned_max_round_threshold_mb"),
    (2, 14): ("expandable_segments_reserve", "expandable_segments_reserve_by_class"),
}


def unknown_allocator_keys(device_type: str) -> list[str]:
    lacking = (keys for last, keys in _CUDA_KEYS_AFTER.items() if last >= RELEASE)
    return [key for keys in lacking for key in keys] if device_type == "cuda" else []


# A library's kernels last as long as it does.
_libraries: list[torch.library.Library] = []


def pybind11_flags() -> list[str]:
    """Before pybind11 3, an extension shares PyTorch's classes only if it names its compiler."""
    if RELEASE >= (2, 9):
        return []
    names = ("PYBIND11_COMPILER_TYPE", "PYBIND11_STDLIB", "PYBIND11_BUILD_ABI")
    values = {name: getattr(torch._C, f"_{name}", None) for name in names}
    return [f'-D{name}="{value}"' for name, value in values.items() if value is not None]


def add_autograd_fallback() -> None:
    """Older releases leave it to torch_npu. Without one, no collective reaches an NPU."""
    if not torch._C._dispatch_has_backend_fallback(torch._C.DispatchKey.AutogradPrivateUse1):
        _libraries.append(torch.library.Library("_", "IMPL"))
        _libraries[-1].fallback(torch.library.fallthrough_kernel, "AutogradPrivateUse1")


def prepare_meta_kernels() -> None:
    """They import Dynamo at first use. Before 2.9 that import fails inside an operator."""
    if RELEASE < (2, 9):
        importlib.import_module("torch._dynamo")


def widen_index(index: torch.Tensor) -> torch.Tensor:
    """CANN takes int32 indices. Before 2.8 the Meta kernels of gather and scatter do not."""
    if index.dtype == torch.int32:
        return torch.empty(index.shape, dtype=torch.int64, device="meta")
    return index


def let_gather_take_int32() -> None:
    if RELEASE >= (2, 8):
        return

    def gather(source: Any, dim: int, index: Any, sparse_grad: bool = False) -> Any:
        return torch._meta_registrations.meta_gather(source, dim, widen_index(index), sparse_grad)

    torch.library._impls.discard("aten/gather/Meta")
    _libraries.append(torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _libraries[-1].impl("gather", gather, "Meta")


@contextlib.contextmanager
def builtin_backends(
    virtual: type, creator: Callable[[str], Callable[..., Any]], request: Mapping[str, Any]
) -> Iterator[None]:
    """Makes ProcessGroupGloo and ProcessGroupNCCL give `virtual` backends, as plug-ins would.

    `request` holds the arguments of the c10d function that is making the group.
    """
    if BUILTIN_BACKENDS_ARE_PLUGINS:
        yield
        return

    class Maker(type):
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, virtual)

        def __call__(cls, store: Any, rank: int, size: int, options: Any = None, **_: Any) -> Any:
            # NCCL is told of the group through its options, and gloo not at all.
            known = {**request, **(vars(options) if options else {})}
            given = types.SimpleNamespace(
                store=store,
                group_rank=rank,
                group_size=size,
                group_id=known["group_name"],
                global_ranks_in_group=known["global_ranks_in_group"],
            )
            return creator(cls.__name__)(given, None)

    c10d = torch.distributed.distributed_c10d
    members = {"Options": types.SimpleNamespace}
    classes: dict[str, Any] = {
        f"ProcessGroup{name}": Maker(name.lower(), (), dict(members)) for name in ("Gloo", "NCCL")
    }
    # The real classes have these, and c10d uses them while it makes a group.
    extras: dict[str, Any] = {
        "options": types.SimpleNamespace(),
        "comm_split_count": lambda _self: 0,
    }
    with (
        unittest.mock.patch.multiple(c10d, create=True, **classes),
        unittest.mock.patch.multiple(virtual, create=True, **extras),
    ):
        yield


def let_dtensors_detach(dispatcher: Any) -> None:
    """Our derivatives detach some outputs in place, for which older releases have no rule."""
    detach = torch.ops.aten.detach_.default
    if detach not in dispatcher.sharding_propagator.op_strategy_funcs and RELEASE < (2, 11):
        dispatcher._custom_op_handlers[detach] = lambda _operator, args, _kwargs: args[0]
