"""The caching allocator's counters, settings, pools and snapshots."""

import contextlib
import itertools
import os
import re
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from dryrun import _core, runs
from dryrun.pytorch import native
from dryrun.pytorch.api import devices, streams
from dryrun.pytorch.api.devices import Device, index_of
from dryrun.reports import snapshots

__all__ = [
    "MemPool",
    "_dump_snapshot",
    "_record_memory_history",
    "_set_allocator_settings",
    "_snapshot",
    "caching_allocator_alloc",
    "caching_allocator_delete",
    "change_current_allocator",
    "empty_cache",
    "get_allocator_backend",
    "get_per_process_memory_fraction",
    "max_memory_allocated",
    "max_memory_cached",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_cached",
    "memory_reserved",
    "memory_snapshot",
    "memory_stats",
    "memory_stats_as_nested_dict",
    "memory_summary",
    "reset_accumulated_memory_stats",
    "reset_max_memory_allocated",
    "reset_max_memory_cached",
    "reset_peak_memory_stats",
    "set_per_process_memory_fraction",
    "use_mem_pool",
]

# On an NPU the other keys are read only from the environment.
_NPU_KEYS_AT_RUN_TIME = (
    "expandable_segments",
    "max_non_split_rounding_mb",
    "max_split_size_mb",
    "per_process_memory_fraction",
    "pinned_max_cached_size_mb",
    "pinned_max_round_threshold_mb",
    "release_lock_on_npumalloc",
    "throw_on_npumalloc_oom",
)

_pool_ids = itertools.count(1)
_raw_allocations: dict[int, torch.Tensor] = {}


def memory_stats_as_nested_dict(device: Device = None) -> dict[str, Any]:
    stats: dict[str, Any] = native.module.memory_stats(index_of(device))
    return stats


def memory_stats(device: Device = None) -> dict[str, int]:
    def flatten(prefix: str, value: Any) -> Iterator[tuple[str, int]]:
        if not isinstance(value, dict):
            yield prefix[1:], value
            return
        for key, inner in value.items():
            yield from flatten(f"{prefix}.{key}", inner)

    return dict(sorted(flatten("", memory_stats_as_nested_dict(device))))


def _counter(stat: str, field: str) -> Callable[..., int]:
    def read(device: Device = None) -> int:
        return int(memory_stats_as_nested_dict(device)[stat]["all"][field])

    return read


memory_allocated = _counter("allocated_bytes", "current")
max_memory_allocated = _counter("allocated_bytes", "peak")
memory_reserved = memory_cached = _counter("reserved_bytes", "current")
max_memory_reserved = max_memory_cached = _counter("reserved_bytes", "peak")


def memory_summary(device: Device = None, abbreviated: bool = False) -> str:
    stats = memory_stats_as_nested_dict(device)
    fields = ("current", "peak", "allocated", "freed")
    row = "{:<24}{:>14}{:>14}{:>14}{:>14}\n".format
    text = row(f"{native.device_type}:{index_of(device)}", *fields)
    for name, pools in stats.items():
        if isinstance(pools, dict) and "all" in pools:
            spell: Callable[[int], str] = _core.format_bytes if name.endswith("bytes") else str
            for pool in ("all",) if abbreviated else ("all", "large_pool", "small_pool"):
                label = name if pool == "all" else f"  {pool}"
                text += row(label, *(spell(pools[pool][field]) for field in fields))
    return f"{text}{stats['num_ooms']} out-of-memory errors, {stats['num_alloc_retries']} retries\n"


def reset_peak_memory_stats(device: Device = None) -> None:
    native.module.reset_peak_stats(index_of(device))


reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats


def reset_accumulated_memory_stats(device: Device = None) -> None:
    native.module.reset_accumulated_stats(index_of(device))


def empty_cache() -> None:
    native.module.empty_cache()


def mem_get_info(device: Device = None) -> tuple[int, int]:
    free, total = native.module.memory_info(index_of(device))
    return free, total


def get_per_process_memory_fraction(device: Device = None) -> float:
    return runs.current().simulator.memory_fraction(index_of(device))


def set_per_process_memory_fraction(fraction: float, device: Device = None) -> None:
    if not isinstance(fraction, float):
        raise TypeError("Invalid type for fraction argument, must be `float`")
    if not 0 <= fraction <= 1:
        raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
    runs.current().simulator.set_memory_fraction(index_of(device), fraction)


def _set_allocator_settings(env: str) -> None:
    if native.device_type == "npu":
        for key in re.findall(r"([a-zA-Z]\w*)\s*:", env):
            if key not in _NPU_KEYS_AT_RUN_TIME:
                raise ValueError(
                    f"_set_allocator_settings() unsupported setting: {key}. Set it in "
                    f"PYTORCH_NPU_ALLOC_CONF. It takes {', '.join(_NPU_KEYS_AT_RUN_TIME)}."
                )
    runs.current().simulator.configure_allocator(index_of(None), env)


def get_allocator_backend() -> str:
    return "native"


def change_current_allocator(allocator: object) -> None:
    raise NotImplementedError("dryrun simulates the caching allocator, and cannot run another one")


def caching_allocator_alloc(size: int, device: Device = None, stream: Any = None) -> int:
    if isinstance(stream, int):
        stream = streams.ExternalStream(stream, device)
    with devices.device(device), streams.stream(stream):
        block = torch.empty(size, dtype=torch.uint8, device=native.device_type)
    _raw_allocations[block.data_ptr()] = block
    return int(block.data_ptr())


def caching_allocator_delete(mem_ptr: int) -> None:
    if _raw_allocations.pop(mem_ptr, None) is None:
        raise RuntimeError(f"invalid device pointer: {mem_ptr:#x}")


def new_pool_id() -> tuple[int, int]:
    return 0, next(_pool_ids)


class MemPool:
    def __init__(
        self, allocator: object = None, use_on_oom: bool = False, no_split: bool = False
    ) -> None:
        self.id = new_pool_id()
        self.allocator = allocator
        if allocator is not None:
            runs.current().warn(
                "pool_allocator",
                "A memory pool's own allocator is not run. The pool takes its memory from the "
                "card, and keeps whatever that allocator would have moved or unmapped.",
            )
        self._users = 0
        simulator, index = runs.current().simulator, index_of(None)
        simulator.retain_pool(index, self.id[1], use_on_oom, no_split)
        weakref.finalize(self, simulator.release_pool, index, self.id[1])

    def use_count(self) -> int:
        return 1 + self._users

    def snapshot(self) -> list[dict[str, Any]]:
        return memory_snapshot(self.id)


class use_mem_pool(contextlib.ContextDecorator):
    def __init__(self, pool: MemPool, device: Device = None) -> None:
        self._pool, self._index = pool, index_of(device)

    def __enter__(self) -> None:
        runs.current().simulator.begin_pool(self._index, self._pool.id[1])
        self._pool._users += 1

    def __exit__(self, *_: object) -> None:
        self._pool._users -= 1
        runs.current().simulator.end_pool(self._index, self._pool.id[1])

    @staticmethod
    def __wrapped__(pool: MemPool, device: Device = None) -> Iterator[None]:
        """In PyTorch 2.14 this is made from a generator, which Dynamo looks up as it loads."""
        with use_mem_pool(pool, device):
            yield


def memory_snapshot(mempool_id: tuple[int, int] | None = None) -> list[dict[str, Any]]:
    segments = snapshots.to_pytorch(runs.current().simulator.snapshot(False))["segments"]
    return [segment for segment in segments if mempool_id in (None, segment["segment_pool_id"])]


def _record_memory_history(enabled: object = "all", *_: Any, **__: Any) -> None:
    run = runs.current()
    # A trace of the whole run has this history in it.
    if run.traced:
        return
    if enabled:
        run.simulator.start_trace(str(run.scratch / f"history-{os.getpid()}"))
    else:
        run.simulator.stop_trace()


def _snapshot(device: Device = None, **_: Any) -> dict[str, Any]:
    return snapshots.to_pytorch(runs.current().simulator.snapshot(True))


def _dump_snapshot(filename: "str | os.PathLike[str]" = "dump_snapshot.pickle", **_: Any) -> None:
    snapshots.write(_snapshot(), Path(filename))
