"""Keeps made-up values out of the caches of Hugging Face Datasets."""

import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dryrun import session
from dryrun.overlay import Overlay
from dryrun.patches.patcher import Patcher

_Function = Callable[..., Any]


def divert(patcher: Patcher, overlay: Overlay) -> None:
    scratch = patcher.run.scratch

    def private(path: str) -> str:
        """A result that a real run cached is as good as ever."""
        if Path(path).exists() or scratch in Path(path).parents:
            return path
        session.current().record_diversion("dataset cache", Path(path).parent)
        return str(scratch / Path(path).name)

    def cache_path(original: _Function, dataset: Any, fingerprint: str) -> str:
        return private(original(dataset, fingerprint))

    def map_rows(original: _Function, dataset: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("cache_file_name"):
            session.current().record_diversion("dataset cache", kwargs["cache_file_name"])
        # Told to ignore a cached result, map would write over it.
        if kwargs.get("cache_file_name") or kwargs.get("load_from_cache_file") is False:
            kwargs["cache_file_name"] = (
                None if kwargs.get("keep_in_memory") else str(scratch / f"{uuid.uuid4().hex}.arrow")
            )
        return original(dataset, *args, **kwargs)

    def from_generator(original: _Function, /, *args: Any, **kwargs: Any) -> Any:
        session.current().record_diversion("dataset cache", "Dataset.from_generator")
        return original(*args, **{**kwargs, "cache_dir": str(scratch)})

    def save(original: _Function, /, *args: Any, **kwargs: Any) -> Any:
        with overlay.saving():
            return original(*args, **kwargs)

    def read_table(original: _Function, filename: str, *args: Any, **kwargs: Any) -> Any:
        return original(overlay.readable(filename), *args, **kwargs)

    patcher.wrap_on_import("datasets.arrow_dataset:Dataset._get_cache_file_path", cache_path)
    patcher.wrap_on_import("datasets.arrow_dataset:Dataset.map", map_rows)
    patcher.wrap_on_import("datasets.arrow_dataset:Dataset.from_generator", from_generator)
    patcher.wrap_on_import("datasets.arrow_dataset:Dataset.save_to_disk", save)
    patcher.wrap_on_import("datasets.dataset_dict:DatasetDict.save_to_disk", save)
    patcher.wrap_on_import(
        "datasets.table:_memory_mapped_record_batch_reader_from_file", read_table
    )
    patcher.wrap_on_import("datasets.table:_in_memory_arrow_table_from_file", read_table)
