"""Moves many tensors into one block of memory, so that one kernel can update them all."""

from collections.abc import Sequence

import torch

from dryrun.pytorch import storages


@torch.no_grad()
def npu_combine_tensors(
    list_of_tensor: Sequence[torch.Tensor], require_copy_value: bool = True
) -> torch.Tensor | None:
    for tensor in list_of_tensor:
        if tensor is None:
            raise RuntimeError("Tensors to combine must not have `None`.")
        if tensor.dtype != list_of_tensor[0].dtype:
            raise RuntimeError("Tensors to combine must have the same dtype.")
        if tensor.device.type != "npu":
            raise RuntimeError(f"Tensors to combine must be on NPU, got {tensor.device.type}.")
        if not tensor.is_contiguous():
            raise RuntimeError("Tensors to combine must be contiguous.")
    rooms = [storages.room_for(tensor) for tensor in list_of_tensor]
    if not any(rooms):
        return None
    block, start = list_of_tensor[0].new_zeros(sum(rooms)), 0
    for tensor, room in zip(list_of_tensor, rooms, strict=True):
        # A card also moves the values through a copy, which counts towards the peak.
        values = tensor.clone() if require_copy_value else None
        storages.npu_change_data_ptr(tensor, block, start)
        if values is not None:
            tensor.copy_(values)
        start += room
    return block


def get_part_combined_tensor(
    combined_tensor: torch.Tensor | None, index: int, size: int
) -> torch.Tensor | None:
    if combined_tensor is None or not size:
        return None
    if index + size > combined_tensor.numel():
        raise RuntimeError(
            f"(index + size) ({index + size}) > torch_npu.get_storage_size(combined_tensor) "
            f"({combined_tensor.numel()})"
        )
    # On a card too, the part has memory of its own for a moment.
    part = combined_tensor.new_zeros(size)
    storages.npu_change_data_ptr(part, combined_tensor, index)
    return part


def is_combined_tensor_valid(
    combined_tensor: torch.Tensor | None, list_of_tensor: Sequence[torch.Tensor | None]
) -> bool:
    return all(
        combined_tensor is not None
        and tensor is not None
        and tensor.is_contiguous()
        and 0 <= tensor.data_ptr() - combined_tensor.data_ptr() < combined_tensor.nbytes
        for tensor in list_of_tensor
    )
