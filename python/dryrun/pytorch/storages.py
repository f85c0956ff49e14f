"""torch_npu's ways to give a tensor memory that it does not own."""

import math
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from dryrun import runs
from dryrun.pytorch import formats, options
from dryrun.pytorch.api import devices

# Below the cards' addresses, and above the host's.
_FIRST_SWAPPED_ADDRESS = 2**55
_MOVABLE = (torch.float32, torch.float16, torch.bfloat16)

# On a card a moved tensor keeps a storage of its own size. Here it is a view of a larger one.
_sizes_before_moving = WeakIdKeyDictionary()


def get_storage_size(tensor: torch.Tensor) -> int:
    """In elements, with a format's padding."""
    whole = tensor.untyped_storage().nbytes() // tensor.element_size()
    return int(_sizes_before_moving.get(tensor, whole))


def room_for(tensor: torch.Tensor) -> int:
    """The elements that it takes in a combined tensor."""
    padded = formats.is_internal(tensor) or tensor in _sizes_before_moving
    return get_storage_size(tensor) if padded else int(tensor.numel())


def npu_change_data_ptr(dst: torch.Tensor, src: torch.Tensor, index: int) -> int:
    """Frees the memory of `dst`, which becomes the part of `src` from element `index` on."""
    if dst.dtype != src.dtype or src.dtype not in _MOVABLE:
        raise RuntimeError(f"Expected one dtype out of {_MOVABLE}, not {dst.dtype} and {src.dtype}")
    if not 0 <= index <= get_storage_size(src) - dst.numel():
        raise RuntimeError(f"Offsets overflow: {dst.numel()} elements from {index} are not in src")
    _sizes_before_moving[dst] = room_for(dst)
    dst.data = src.detach().as_strided(dst.shape, dst.stride(), src.storage_offset() + index)
    return 0


def _at(address: int, size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    storage = torch._C._construct_storage_from_data_pointer(address, device, size)
    return torch.empty(0, dtype=dtype, device=device).set_(storage)


def weak_reference(tensor: torch.Tensor) -> torch.Tensor:
    """The same address, without keeping it allocated. Its values are guesses."""
    storage = tensor.untyped_storage()
    whole = _at(storage.data_ptr(), storage.nbytes(), tensor.dtype, tensor.device)
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()


def empty_with_swapped_memory(size: Any, dtype: Any = None, device: Any = None) -> torch.Tensor:
    """A tensor of the card's whose memory is the host's."""
    runs.current().note(
        "swapped_memory",
        "Tensors in swapped memory take none of the card's, and their values are guesses. Times "
        "leave out their slower access.",
    )
    dtype = dtype or torch.get_default_dtype()
    length = math.prod(size) * dtype.itemsize
    address = options.settings().get("swapped", _FIRST_SWAPPED_ADDRESS)
    options.settings()["swapped"] = address + (length // 4096 + 1) * 4096
    card = torch.device("npu", devices.index_of(device))
    return _at(address, length, dtype, card).view(size).detach()
