"""Choosing a card, and asking what it is."""

import dataclasses
import os
import re
import uuid
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from dryrun import _core, runs
from dryrun.pytorch import native

__all__ = [
    "_exchange_device",
    "_get_device_index",
    "_is_in_bad_fork",
    "_lazy_call",
    "_lazy_init",
    "_maybe_exchange_device",
    "can_device_access_peer",
    "current_device",
    "device",
    "device_count",
    "device_of",
    "get_device_capability",
    "get_device_name",
    "get_device_properties",
    "init",
    "ipc_collect",
    "is_available",
    "is_bf16_supported",
    "is_initialized",
    "set_device",
    "synchronize",
    "utilization",
]

Device: TypeAlias = "torch.device | str | int | None"


@dataclasses.dataclass(frozen=True)
class Properties:
    name: str
    total_memory: int
    major: int | None
    minor: int | None
    multi_processor_count: int
    cube_core_num: int
    vector_core_num: int
    L2_cache_size: int
    uuid: uuid.UUID
    gcnArchName: str
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    warp_size: int = 32


@dataclasses.dataclass(frozen=True, kw_only=True)
class CudaProperties(Properties):
    max_threads_per_multi_processor: int
    shared_memory_per_multiprocessor: int
    shared_memory_per_block_optin: int
    pci_bus_id: int
    pci_device_id: int = 0
    pci_domain_id: int = 0
    max_threads_per_block: int = 1024
    regs_per_multiprocessor: int = 65536
    shared_memory_per_block: int = 48 * 1024


# By the first compute capability that has them: a multiprocessor's threads, and the KiB of shared
# memory that it and one block may have. From the CUDA C++ Programming Guide.
_MULTIPROCESSORS = {
    (0, 0): (2048, 96, 96),
    (7, 5): (1024, 64, 64),
    (8, 0): (2048, 164, 163),
    (8, 6): (1536, 100, 99),
    (9, 0): (2048, 228, 227),
    (12, 0): (1536, 100, 99),
}


def index_of(card: Device) -> int:
    if isinstance(card, str):
        card = torch.device(card)
    if isinstance(card, torch.device):
        # A transferred script still says cuda.
        if card.type not in (native.device_type, "cuda"):
            raise ValueError(f"Expected a {native.device_type} device, but got: {card}")
        card = card.index
    if card is not None and card > torch.iinfo(torch.int8).max:
        raise RuntimeError(f"Invalid device ID {card}")
    return int(native.module.resolve(-1 if card is None else int(card)))


def _get_device_index(device: Device, optional: bool = False, allow_cpu: bool = False) -> int:
    is_host = isinstance(device, str | torch.device) and torch.device(device).type == "cpu"
    return -1 if allow_cpu and is_host else index_of(device)


def init() -> None:
    """A card comes up at its first use."""


_lazy_init = init


def _lazy_call(function: Callable[[], object], **_: Any) -> None:
    function()


def _is_in_bad_fork() -> bool:
    return bool(native.module.is_in_bad_fork())


def is_available() -> bool:
    return device_count() > 0


is_initialized = is_available


def device_count() -> int:
    return int(native.module.device_count())


def current_device() -> int:
    return index_of(None)


def set_device(device: Device) -> None:
    if not (isinstance(device, int) and device < 0):
        native.module.set_device(index_of(device))


def _exchange_device(index: int) -> int:
    before = current_device()
    set_device(index)
    return before if index >= 0 else -1


_maybe_exchange_device = _exchange_device


class device:
    """Selects a card for a `with` block. None and negative indices change nothing."""

    def __init__(self, device: Device) -> None:
        self.idx = device if isinstance(device, int) else -1 if device is None else index_of(device)
        self.prev_idx = -1

    def __enter__(self) -> None:
        self.prev_idx = _exchange_device(self.idx)

    def __exit__(self, *_: object) -> None:
        set_device(self.prev_idx)


class device_of(device):
    def __init__(self, obj: Any) -> None:
        super().__init__(obj.device if obj.device.type == native.device_type else None)


def synchronize(device: Device = None) -> None:
    torch.accelerator.synchronize(index_of(device))


def get_device_name(device: Device = None) -> str:
    return get_device_properties(device).name


def get_device_capability(device: Device = None) -> tuple[int, int] | None:
    declared = runs.current().profile.compute_capability
    text = declared or os.environ.get("TORCH_NPU_DEVICE_CAPABILITY")
    found = re.fullmatch(r"(\d+)\.(\d+)", text or "")
    return (int(found[1]), int(found[2])) if found else None


def get_device_properties(device: Device = None) -> Properties:
    profile = runs.current().profile
    major, minor = get_device_capability() or (None, None)
    vector_cores = profile.vector_cores or profile.cores
    common = Properties(
        name=profile.product_name,
        total_memory=_core.parse_bytes(profile.memory),
        major=major,
        minor=minor,
        multi_processor_count=profile.cores if native.device_type == "cuda" else vector_cores,
        cube_core_num=profile.cores,
        vector_core_num=vector_cores,
        L2_cache_size=_core.parse_bytes(profile.l2_cache or "0"),
        uuid=uuid.UUID(int=index_of(device)),
        gcnArchName=profile.product_name,
    )
    if native.device_type != "cuda":
        return common
    family = max(first for first in _MULTIPROCESSORS if first <= (major or 0, minor or 0))
    threads, shared, shared_by_block = _MULTIPROCESSORS[family]
    return CudaProperties(
        **vars(common),
        max_threads_per_multi_processor=threads,
        shared_memory_per_multiprocessor=shared * 1024,
        shared_memory_per_block_optin=shared_by_block * 1024,
        pci_bus_id=index_of(device) + 1,
    )


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return bool(runs.current().profile.bfloat16)


def can_device_access_peer(device: Device, peer_device: Device) -> bool:
    return index_of(device) != index_of(peer_device)


def utilization(device: Device = None) -> int:
    """The virtual card computes nothing."""
    return 0


def ipc_collect() -> None:
    """No memory is shared between processes."""
