"""Hollow weights files: they name each tensor and its shape, and hold none of its data.

This module needs no framework. dryrun.integrations.hollow_weights reads such files into PyTorch.
"""

import importlib.util
import json
import struct
import zipfile
from pathlib import Path
from typing import IO, Any

# A safetensors header lists the tensors that have no data under this key of its metadata.
MISSING_KEY = "dryrun.missing"
# An archive in torch.save's format has this record if its storages have no data.
HOLLOW_RECORD = "dryrun.hollow"
ARCHIVE_SUFFIXES = (".bin", ".ckpt", ".pt", ".pth")

_LENGTH = struct.Struct("<Q")
_LONGEST_HEADER = 100_000_000  # safetensors' own limit
# TorchScript and exported programs have these, and are read by native code.
_PROGRAM_RECORDS = ("constants.pkl", "archive_format")


class FormatError(ValueError):
    """The file is not in a format that can be made hollow."""


def write_safetensors(
    path: Path, tensors: dict[str, Any], metadata: dict[str, str], data: dict[str, Any]
) -> None:
    """`tensors` are the header's entries. Those that are not in `data` take no disk space."""
    missing = json.dumps([name for name in tensors if name not in data])
    text = json.dumps({**tensors, "__metadata__": {**metadata, MISSING_KEY: missing}}).encode()
    text += b" " * (-len(text) % 8)
    end = max((entry["data_offsets"][1] for entry in tensors.values()), default=0)
    with path.open("wb") as file:
        base = file.write(_LENGTH.pack(len(text)) + text)
        for name, content in data.items():
            file.seek(base + tensors[name]["data_offsets"][0])
            file.write(content)
        file.truncate(base + end)


def copy(source: IO[bytes], suffix: str, target: Path) -> None:
    """Writes a hollow copy, reading only the parts of `source` that describe its tensors."""
    try:
        if suffix == ".safetensors":
            header = _header(source)
            write_safetensors(target, header, header.pop("__metadata__", None) or {}, {})
        else:
            _copy_archive(source, target)
    except (AttributeError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise FormatError(str(error)) from error


def is_hollow(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            if path.suffix == ".safetensors":
                return MISSING_KEY in (_header(file).get("__metadata__") or {})
            return path.suffix in ARCHIVE_SUFFIXES and HOLLOW_RECORD in _records(
                zipfile.ZipFile(file)
            )
    except (OSError, ValueError, zipfile.BadZipFile):
        return False


def _header(file: IO[bytes]) -> dict[str, Any]:
    length = int.from_bytes(file.read(_LENGTH.size), "little")
    header = json.loads(file.read(length)) if length <= _LONGEST_HEADER else None
    if not isinstance(header, dict):
        raise FormatError("it has no safetensors header")
    return header


def _records(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    """By their names inside the archive's one folder."""
    return {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}


def _copy_archive(source: IO[bytes], target: Path) -> None:
    """The pickle is copied as bytes. Nothing in it is run here."""
    archive = zipfile.ZipFile(source)
    records = _records(archive)
    if "data.pkl" not in records or any(name in records for name in _PROGRAM_RECORDS):
        raise FormatError("torch.save did not write it")
    if not importlib.util.find_spec("torch"):
        raise FormatError("PyTorch is not installed")
    import torch

    pickled = archive.read(records["data.pkl"])
    writer = torch._C.PyTorchFileWriter(str(target))
    writer.write_record("data.pkl", pickled, len(pickled))
    writer.write_record(HOLLOW_RECORD, "1", 1)
    for name, entry in records.items():
        if name.startswith("data/"):
            writer.write_record_metadata(name, entry.file_size)
    writer.write_end_of_file()
