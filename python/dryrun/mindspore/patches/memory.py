"""Puts MindSpore's memory functions on the simulator's pool."""

from collections.abc import Callable
from typing import Any

from mindspore import _c_expression as native
from mindspore.graph.api import _pynative_executor

from dryrun.mindspore.cann import cann
from dryrun.patching import (
    ACCURACY,
    Add,
    Wrap,
    Wrapper,
)

_GIB = 2**30
# MindSpore's way to say that there is no limit.
_UNLIMITED_GIB = 1024.0


def _on_card(method: Callable[[], Any]) -> Wrapper:
    def call(original: Wrapper, target: str) -> Any:
        _pynative_executor.sync()
        return method() if target == "Ascend" else original(target)

    return call


def _set_memory(
    original: Wrapper, conf: Any, initial: float, increase: float, most: float, *others: Any
) -> Any:
    cann.set_sizes(int(initial * _GIB), int(increase * _GIB), _limit(most))
    return original(conf, initial, increase, _UNLIMITED_GIB, *others)


def _set_context(original: Wrapper, context: Any, key: Any, value: Any) -> Any:
    if key == native.ms_ctx_param.max_device_memory:
        return cann.set_sizes(None, None, _limit(value))
    if key == native.ms_ctx_param.mempool_block_size:
        cann.set_sizes(None, int(value * _GIB), None)
    return original(context, key, value)


def _limit(gibibytes: float) -> int | None:
    return int(gibibytes * _GIB) if gibibytes < _UNLIMITED_GIB else None


PATCHES = [
    *(
        Wrap(ACCURACY, f"mindspore.{module}.memory:{name}", _on_card(method), copies=False)
        for module in ("runtime", "hal")
        for name, method in {
            "_memory_stats": cann.memory_stats,
            "_empty_cache": cann.empty_cache,
            "_reset_max_mem_allocated": cann.reset_peak_allocated,
            "_reset_max_mem_reserved": cann.reset_peak_reserved,
        }.items()
    ),
    # To profile memory, MindSpore switches to a pool that cannot be followed.
    Add(
        ACCURACY,
        "mindspore.profiler.common.profiler_parameters:ProfilerParameters.profile_memory",
        property(lambda _: False, lambda *_: None),
    ),
    Wrap(ACCURACY, "mindspore._c_expression:RuntimeConf.set_memory", _set_memory),
    Wrap(ACCURACY, "mindspore._c_expression:MSContext.set_param", _set_context),
]
