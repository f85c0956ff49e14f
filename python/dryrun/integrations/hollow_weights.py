"""Safetensors files that hold shapes, and take no disk space for large tensors."""

import json
import struct
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from dryrun import runs
from dryrun.pytorch import native

_DTYPES: dict[str, torch.dtype] = safetensors.torch._TYPES
_LENGTH = struct.Struct("<Q")
# The header lists the tensors that have no data under this key of its metadata.
_MISSING_KEY = "dryrun.missing"


def write(path: Path, tensors: dict[str, Any], metadata: dict[str, str] | None) -> None:
    """Keeps the data of a tensor only if it is small or is the host's own."""
    names = {dtype: name for name, dtype in _DTYPES.items()}
    entries = {name: (names[tensor.dtype], list(tensor.shape)) for name, tensor in tensors.items()}
    data = {
        name: tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy()
        for name, tensor in tensors.items()
        if native.module.has_values(tensor) and tensor.numel()
    }
    write_entries(path, entries, metadata or {}, data)


def write_entries(
    path: Path,
    entries: dict[str, tuple[str, list[int]]],
    metadata: dict[str, str],
    data: dict[str, Any],
) -> None:
    header: dict[str, Any] = {}
    end = 0
    # Widest first keeps every tensor aligned.
    for name in sorted(entries, key=lambda name: -_DTYPES[entries[name][0]].itemsize):
        dtype, shape = entries[name]
        start, end = end, end + torch.Size(shape).numel() * _DTYPES[dtype].itemsize
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    missing = json.dumps([name for name in entries if name not in data])
    text = json.dumps({**header, "__metadata__": {**metadata, _MISSING_KEY: missing}}).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        base = file.write(_LENGTH.pack(len(text)) + text)
        for name, content in data.items():
            file.seek(base + header[name]["data_offsets"][0])
            file.write(content)
        file.truncate(base + end)


def made_up_weights(shape: list[int], dtype: torch.dtype, device: Any) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if tensor.device.type == "cpu":
        runs.current().note(
            "made_up_weights",
            "Weights that were skipped or never computed were given plausible values.",
        )
        native.module.fill_with_weights(tensor)
    else:
        native.module.forget(tensor)
    return tensor


class Reader:
    """Wraps safetensors' own reader, and makes up the tensors that should not be read."""

    def __init__(self, opened: Any, device: Any, skip_from_bytes: int | None) -> None:
        self._opened = opened
        self._device = torch.device(device)
        self._skip_from_bytes = skip_from_bytes
        self._missing = set(json.loads((opened.metadata() or {}).get(_MISSING_KEY, "[]")))

    def __enter__(self) -> "Reader":
        return self

    def __exit__(self, *exception: object) -> None:
        self._opened.__exit__(*exception)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._opened, name)

    def metadata(self) -> dict[str, str] | None:
        metadata = self._opened.metadata() or {}
        return {key: value for key, value in metadata.items() if key != _MISSING_KEY} or None

    def get_tensor(self, name: str) -> torch.Tensor:
        return self.get_slice(name)[...]

    def get_tensors(self) -> dict[str, torch.Tensor]:
        return {name: self.get_tensor(name) for name in self._opened.offset_keys()}

    def get_slice(self, name: str) -> "_Slice":
        whole = self._opened.get_slice(name)
        size = torch.Size(whole.get_shape()).numel() * _DTYPES[whole.get_dtype()].itemsize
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
        return made_up_weights(list(shape), _DTYPES[self.get_dtype()], self._device)
