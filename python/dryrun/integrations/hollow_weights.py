"""PyTorch's side of hollow files: writing tensors without data, and making up what is missing."""

import json
import types
from pathlib import Path
from typing import Any

import torch

from dryrun import runs
from dryrun.integrations import hollow_files
from dryrun.pytorch import native

# A storage has no shape, so one with this many elements is taken for a matrix.
_SMALLEST_MATRIX = 2**15


def _dtypes() -> dict[str, torch.dtype]:
    """By their names in a safetensors header."""
    import safetensors.torch

    dtypes: dict[str, torch.dtype] = safetensors.torch._TYPES
    return dtypes


def write(path: Path, tensors: dict[str, Any], metadata: dict[str, str] | None) -> None:
    """Keeps the data of a tensor only if it is small or is the host's own."""
    names = {dtype: name for name, dtype in _dtypes().items()}
    entries, data, end = {}, {}, 0
    # Widest first keeps every tensor aligned.
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
        start, end = end, end + tensor.numel() * tensor.itemsize
        entries[name] = {
            "dtype": names[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [start, end],
        }
        if not tensor.is_meta and native.module.has_values(tensor) and tensor.numel():
            data[name] = tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy()
    hollow_files.write_safetensors(path, entries, metadata or {}, data)


def made_up_weights(shape: list[int], dtype: torch.dtype, device: Any) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if runs.is_computing():
        native.module.report_uncomputed(
            "uncomputed",
            "weights are made up",
            "Their file is missing, holds no data, or is larger than --compute-limit.",
        )
    if tensor.device.type == "cpu":
        runs.current().note(
            "made_up_weights",
            "Weights that were skipped or never computed were given plausible values.",
        )
        native.module.fill_with_weights(tensor)
    else:
        native.module.forget(tensor)
    return tensor


def is_made_up_on_host(tensor: torch.Tensor) -> bool:
    return tensor.device.type == "cpu" and not native.module.has_values(tensor)


class Reader:
    """Wraps safetensors' own reader, and makes up the tensors that should not be read."""

    def __init__(self, opened: Any, device: Any, skip_from_bytes: int | None) -> None:
        self._opened = opened
        self._device = torch.device(device)
        self._skip_from_bytes = skip_from_bytes
        self._missing = set(
            json.loads((opened.metadata() or {}).get(hollow_files.MISSING_KEY, "[]"))
        )

    def __enter__(self) -> "Reader":
        return self

    def __exit__(self, *exception: object) -> None:
        self._opened.__exit__(*exception)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._opened, name)

    def metadata(self) -> dict[str, str] | None:
        metadata = self._opened.metadata() or {}
        return {
            key: value for key, value in metadata.items() if key != hollow_files.MISSING_KEY
        } or None

    def get_tensor(self, name: str) -> torch.Tensor:
        return self.get_slice(name)[...]

    def get_tensors(self) -> dict[str, torch.Tensor]:
        return {name: self.get_tensor(name) for name in self._opened.offset_keys()}

    def get_slice(self, name: str) -> "_Slice":
        whole = self._opened.get_slice(name)
        size = torch.Size(whole.get_shape()).numel() * _dtypes()[whole.get_dtype()].itemsize
        too_large = self._skip_from_bytes is not None and size >= self._skip_from_bytes
        return _Slice(whole, self._device, skipped=too_large or name in self._missing)


class _Slice:
    def __init__(self, whole: Any, device: torch.device, skipped: bool) -> None:
        self._whole, self._device, self._skipped = whole, device, skipped
        self.get_shape, self.get_dtype = whole.get_shape, whole.get_dtype

    def __getitem__(self, index: Any) -> torch.Tensor:
        if not self._skipped:
            return self._whole[index].to(self._device)
        shape = torch.empty(self.get_shape(), device="meta")[index].shape
        return made_up_weights(list(shape), _dtypes()[self.get_dtype()], self._device)


class Archive:
    """Wraps the reader of a torch.save file, and makes up the storages that should not be read."""

    def __init__(self, opened: Any, skip_from_bytes: int) -> None:
        self._opened, self._skip_from_bytes = opened, skip_from_bytes
        self._dtype = torch.uint8

    def __getattr__(self, name: str) -> Any:
        return getattr(self._opened, name)

    def get_storage_from_record(self, name: str, size: int, kind: Any) -> Any:
        if size < self._skip_from_bytes:
            return self._opened.get_storage_from_record(name, size, kind)
        count = size // self._dtype.itemsize
        shape = [1, count] if count >= _SMALLEST_MATRIX else [count]
        return made_up_weights(shape, self._dtype, "cpu")

    def watch(self, pickle_module: Any) -> Any:
        """The same unpickler, which also tells this archive the dtype of the next storage."""
        archive = self

        class Unpickler(pickle_module.Unpickler):
            def load(self) -> Any:
                load_storage = getattr(self, "persistent_load")  # noqa: B009

                def persistent_load(saved: Any) -> Any:
                    archive._dtype = getattr(saved[1], "dtype", torch.uint8)
                    return load_storage(saved)

                self.persistent_load = persistent_load
                return super().load()

        return types.SimpleNamespace(Unpickler=Unpickler)
