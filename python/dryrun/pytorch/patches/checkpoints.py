"""Saves never stay and take no space; loads read shapes rather than weights."""

import contextvars
import mmap
import os
import zipfile
from typing import Any

import torch

from dryrun import files, runs
from dryrun.patching import (
    ACCURACY,
    SAFETY,
    SPEED,
    Wrap,
    Wrapper,
)
from dryrun.pytorch import formats, native

_MAP_NORESERVE = 0x4000

_to_disk = contextvars.ContextVar("to_disk", default=False)


class _SparseArchive:
    """Leaves a hole in place of each large storage that holds no real values."""

    def __init__(self, archive: Any) -> None:
        self._archive = archive
        self.write_record_metadata = archive.write_record_metadata

    def write_record(self, name: str, data: Any, size: int) -> None:
        if isinstance(data, str | bytes) or native.module.storage_has_values(data):
            self._archive.write_record(name, data, size)
        else:
            runs.current().note(
                "hollow_save",
                "Large tensors were saved without their data; loaded on the host, they are zeros.",
            )
            self._archive.write_record_metadata(name, size)


# Beneath torch.save, so that a reference to it from before the run is covered too.
def _open_for_saving(original: Wrapper, f: Any, mode: str | None = None) -> Any:
    if mode == "rb":
        return original(f, mode)
    if isinstance(f, str | os.PathLike):
        f = files.writable(f)
    _to_disk.set(isinstance(f, str) or files.note_open_checkpoint(f))
    return original(f) if mode is None else original(f, mode)


def _write_archive(original: Wrapper, obj: Any, archive: Any, *args: Any, **kwargs: Any) -> Any:
    return original(obj, _SparseArchive(archive) if _to_disk.get() else archive, *args, **kwargs)


def _load(original: Wrapper, f: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(f, str | os.PathLike):
        f = files.readable(f)
        if kwargs.get("mmap") is None and zipfile.is_zipfile(f):
            kwargs["mmap"] = True
    return original(f, *args, **kwargs)


def _map_file(original: Wrapper, filename: str, shared: bool = False, nbytes: int = 0) -> Any:
    # PyTorch's own mapping fails for a file larger than the host's memory.
    if shared or nbytes == 0:
        return original(filename, shared, nbytes)
    with files.open_to_map(filename) as file:
        pages = mmap.mmap(file.fileno(), nbytes, mmap.MAP_PRIVATE | _MAP_NORESERVE)
    return torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()


def _save_script(original: Wrapper, module: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
    is_path = isinstance(f, str | os.PathLike)
    return original(module, files.writable(f) if is_path else f, *args, **kwargs)


def _load_script(original: Wrapper, f: Any, *args: Any, **kwargs: Any) -> Any:
    return original(files.readable(f) if isinstance(f, str | os.PathLike) else f, *args, **kwargs)


def _save_format(original: Wrapper, tensor: torch.Tensor) -> Any:
    return {**original(tensor), **formats.saved_metadata(tensor)}


def _load_format(original: Wrapper, tensor: torch.Tensor, metadata: dict[str, bool]) -> None:
    original(tensor, metadata)
    formats.restore(tensor, metadata)


PATCHES = [
    Wrap(
        ACCURACY, "torch._utils:get_tensor_metadata", _save_format, copies=False, when=runs.on_npu
    ),
    Wrap(
        ACCURACY, "torch._utils:set_tensor_metadata", _load_format, copies=False, when=runs.on_npu
    ),
    Wrap(SAFETY, "torch.serialization:_open_zipfile_writer", _open_for_saving, copies=False),
    Wrap(SAFETY, "torch.serialization:_open_file_like", _open_for_saving, copies=False),
    Wrap(SAFETY, "torch.serialization:_save", _write_archive, copies=False),
    Wrap(SAFETY, "torch:load", _load),
    Wrap(SPEED, "torch:UntypedStorage.from_file", _map_file),
    Wrap(SAFETY, "torch.jit._script:RecursiveScriptModule.save", _save_script),
    Wrap(SAFETY, "torch.jit._serialization:load", _load_script),
    Wrap(
        SAFETY,
        "torch.distributed.checkpoint.state_dict_saver:_save_state_dict",
        files.save_privately,
    ),
]
