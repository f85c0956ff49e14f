"""Services of CANN's runtime that a virtual card lacks: dumps, tuning, repair and allocators."""

from typing import Any

from dryrun.pytorch.api import memory
from dryrun.pytorch.unsimulated import refused, without_effect

_NO_DUMP = "no operator's data is dumped"
_NO_FAULTS = "a virtual card has no faults"
_NO_PINNED_CACHE = "pinned host memory is not counted"

_WITHOUT_EFFECT = {
    "_sleep": "it adds nothing to the stream's time",
    "finalize_dump": _NO_DUMP,
    "host_empty_cache": _NO_PINNED_CACHE,
    "init_dump": _NO_DUMP,
    "reset_accumulated_host_memory_stats": _NO_PINNED_CACHE,
    "reset_peak_host_memory_stats": _NO_PINNED_CACHE,
    "set_aoe": "no graph is saved for tuning",
    "set_dump": _NO_DUMP,
    "set_op_timeout_ms": "no operator times out",
}
# Each gives 0 on a healthy card.
_HEALTH_CHECKS = ("check_uce_in_memory", "restart_device", "stop_device", "stress_detect")
_REFUSED = {
    "host_memory_stats": _NO_PINNED_CACHE,
    "host_memory_stats_as_nested_dict": _NO_PINNED_CACHE,
    **dict.fromkeys(
        ("obfuscation_calculate", "obfuscation_finalize", "obfuscation_initialize"),
        "it needs the card's trusted environment",
    ),
}


class NPUPluggableAllocator:
    """The library is not loaded, since it would call CANN."""

    def __init__(self, path_to_so_file: str, alloc_fn_name: str, free_fn_name: str) -> None:
        self._allocator = self

    def allocator(self) -> "NPUPluggableAllocator":
        return self


FUNCTIONS: dict[str, Any] = {
    **{name: without_effect(f"torch.npu.{name}", why) for name, why in _WITHOUT_EFFECT.items()},
    **{name: without_effect(f"torch.npu.{name}", _NO_FAULTS, 0) for name in _HEALTH_CHECKS},
    **{name: refused(f"torch.npu.{name}", why) for name, why in _REFUSED.items()},
    "NPUPluggableAllocator": NPUPluggableAllocator,
    # A card keeps the unmapped pages for its next request, so they are as good as free.
    "empty_virt_addr_cache": memory.empty_cache,
}
RECOVERY = {
    "restart_device": FUNCTIONS["restart_device"],
    "stop_device": FUNCTIONS["stop_device"],
    "update_npu_tensor_to_safe": without_effect("update_npu_tensor_to_safe", _NO_FAULTS),
}
