"""Puts MindSpore's memory functions on the simulator's pool."""

from collections.abc import Callable
from typing import Any

import mindspore
from mindspore import _c_expression as native
from mindspore.graph.api import _pynative_executor
from mindspore.profiler.common.profiler_parameters import ProfilerParameters

from dryrun.cann import card
from dryrun.patches.patcher import Patcher

_Function = Callable[..., Any]
_GIB = 2**30
# MindSpore's way to say that there is no limit.
_UNLIMITED_GIB = 1024.0


def apply(patcher: Patcher) -> None:
    def on_card(method: Callable[[], Any]) -> _Function:
        def call(original: _Function, target: str) -> Any:
            _pynative_executor.sync()
            return method() if target == "Ascend" else original(target)

        return call

    for module in (mindspore.runtime.memory, mindspore.hal.memory):
        for name, method in {
            "_memory_stats": card.memory_stats,
            "_empty_cache": card.empty_cache,
            "_reset_max_mem_allocated": card.reset_peak_allocated,
            "_reset_max_mem_reserved": card.reset_peak_reserved,
        }.items():
            patcher.wrap(module, name, on_card(method))
    # To profile memory, MindSpore switches to a pool that cannot be followed.
    patcher.set(ProfilerParameters, "profile_memory", property(lambda _: False, lambda *_: None))
    patcher.wrap(native.RuntimeConf, "set_memory", _set_memory)
    patcher.wrap(native.MSContext, "set_param", _set_context)


def _set_memory(
    original: _Function, conf: Any, initial: float, increase: float, most: float, *others: Any
) -> Any:
    card.set_sizes(int(initial * _GIB), int(increase * _GIB), _limit(most))
    return original(conf, initial, increase, _UNLIMITED_GIB, *others)


def _set_context(original: _Function, context: Any, key: Any, value: Any) -> Any:
    if key == native.ms_ctx_param.max_device_memory:
        return card.set_sizes(None, None, _limit(value))
    if key == native.ms_ctx_param.mempool_block_size:
        card.set_sizes(None, int(value * _GIB), None)
    return original(context, key, value)


def _limit(gibibytes: float) -> int | None:
    return int(gibibytes * _GIB) if gibibytes < _UNLIMITED_GIB else None
