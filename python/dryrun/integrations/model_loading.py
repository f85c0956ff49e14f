"""Decides which weights on disk are not worth reading, and skips them in torch.save's files."""

import contextvars
import json
import os
from pathlib import Path
from typing import Any

from dryrun import runs
from dryrun.integrations import hollow_files
from dryrun.patching import ACCURACY, SPEED, Wrap, Wrapper

# A smaller model is really read, so that one left on the host computes what it should.
_LARGEST_MODEL_READ = 2**30
_SMALLEST_SKIPPED = 2**20
_WEIGHTS = (".safetensors", ".gguf", ".h5", ".msgpack", *hollow_files.ARCHIVE_SUFFIXES)
_LFS_POINTER = b"version https://git-lfs"

_loading_model = contextvars.ContextVar("loading_model", default=False)
_archive_skips_from = contextvars.ContextVar[int | None]("archive_skips_from", default=None)


def load_model(original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps a function whose files are a model's weights."""
    token = _loading_model.set(True)
    try:
        return original(*args, **kwargs)
    finally:
        _loading_model.reset(token)


def skip_from_bytes(file: Any) -> int | None:
    """The size from which this file's tensors are made up. None if all are read."""
    if not (_loading_model.get() and isinstance(file, str | os.PathLike)):
        return None
    shards = Path(file).parent.glob(f"*{Path(file).suffix}")
    size = sum(shard.stat().st_size for shard in shards if shard.is_file())
    largest = max(_LARGEST_MODEL_READ, runs.current().compute_limit)
    return _SMALLEST_SKIPPED if size > largest else None


def is_absent(file: Path) -> bool:
    """A clone made without Git LFS has a short text in place of each large file."""
    if not file.is_file():
        return True
    with file.open("rb") as opened:
        return opened.read(len(_LFS_POINTER)) == _LFS_POINTER


def has_only_a_config(folder: Path) -> bool:
    """A folder with weights in another format or variant must fail as it would on a card."""
    return (folder / "config.json").is_file() and all(
        is_absent(file)
        for pattern in ("*model*", "consolidated*", "*.safetensors", "*.gguf")
        for file in folder.glob(pattern)
        if file.suffix in (*_WEIGHTS, ".gguf")
    )


def _config(folder: Path) -> Any:
    file = folder / "config.json"
    return json.loads(file.read_text(encoding="utf-8")) if file.is_file() else {}


def stored_dtype(folder: Path) -> Any:
    """The dtype that a folder's config states for its weights, or None."""
    import torch

    config = _config(folder)
    for part in (config, config.get("text_config") or {}):
        if isinstance(name := part.get("dtype") or part.get("torch_dtype"), str):
            return getattr(torch, name, None)
    return None


def note_config_only(folder: Path, dtype: Any) -> None:
    runs.current().note(
        "config_only",
        f"{folder} lacks the model's weights, which a real run needs. The model was loaded from "
        f"its config, in {str(dtype).removeprefix('torch.')}, as if they were there.",
    )
    if _config(folder).get("quantization_config"):
        runs.current().warn(
            "config_only_quantised",
            f"the config in {folder} is of quantised weights, and does not say how they are "
            "packed, so their size may be wrong. Load the model by its name on a hub.",
        )


def _load(original: Wrapper, f: Any, *args: Any, **kwargs: Any) -> Any:
    token = _archive_skips_from.set(skip_from_bytes(f))
    try:
        return original(f, *args, **kwargs)
    finally:
        _archive_skips_from.reset(token)


def _load_archive(
    original: Wrapper, opened: Any, map_location: Any, pickle_module: Any, *args: Any, **kwargs: Any
) -> Any:
    skip_from = 0 if opened.has_record(hollow_files.HOLLOW_RECORD) else _archive_skips_from.get()
    if skip_from is not None:
        from dryrun.integrations import hollow_weights

        opened = hollow_weights.Archive(opened, skip_from)
        pickle_module = opened.watch(pickle_module)
        # This is the mapped file, from which storages would be cut without asking the archive.
        kwargs.pop("overall_storage", None)
    return original(opened, map_location, pickle_module, *args, **kwargs)


PATCHES = [
    Wrap(SPEED, "torch:load", _load),
    Wrap(ACCURACY, "torch.serialization:_load", _load_archive, copies=False),
]
