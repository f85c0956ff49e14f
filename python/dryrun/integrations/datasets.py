"""Keeps made-up values out of the caches of Hugging Face Datasets."""

import uuid
from pathlib import Path
from typing import Any

from dryrun import files, runs
from dryrun.integrations.huggingface_hub import skip_push
from dryrun.patching import SAFETY, Wrap, Wrapper

_DATASET = "datasets.arrow_dataset:Dataset"
_SPLITS = "datasets.dataset_dict:DatasetDict"


def _cache_path(original: Wrapper, dataset: Any, fingerprint: str) -> str:
    path = Path(original(dataset, fingerprint))
    scratch = runs.outermost().scratch
    # A result that a real run cached is as good as ever.
    if path.exists() or scratch in path.parents:
        return str(path)
    runs.current().record_diversion("dataset cache", path.parent)
    return str(scratch / path.name)


def _map_rows(original: Wrapper, dataset: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("cache_file_name"):
        runs.current().record_diversion("dataset cache", kwargs["cache_file_name"])
    # Told to ignore a cached result, map would write over it.
    if kwargs.get("cache_file_name") or kwargs.get("load_from_cache_file") is False:
        private = runs.outermost().scratch / f"{uuid.uuid4().hex}.arrow"
        kwargs["cache_file_name"] = None if kwargs.get("keep_in_memory") else str(private)
    return original(dataset, *args, **kwargs)


def _from_generator(original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    runs.current().record_diversion("dataset cache", "Dataset.from_generator")
    return original(*args, **{**kwargs, "cache_dir": str(runs.outermost().scratch)})


def _read_table(original: Wrapper, filename: str, *args: Any, **kwargs: Any) -> Any:
    return original(files.readable(filename), *args, **kwargs)


PATCHES = [
    Wrap(SAFETY, f"{_DATASET}._get_cache_file_path", _cache_path),
    Wrap(SAFETY, f"{_DATASET}.map", _map_rows),
    Wrap(SAFETY, f"{_DATASET}.from_generator", _from_generator),
    Wrap(SAFETY, f"{_DATASET}.save_to_disk", files.save_privately),
    Wrap(SAFETY, f"{_SPLITS}.save_to_disk", files.save_privately),
    Wrap(SAFETY, "datasets.table:_memory_mapped_record_batch_reader_from_file", _read_table),
    Wrap(SAFETY, "datasets.table:_in_memory_arrow_table_from_file", _read_table),
    Wrap(SAFETY, f"{_DATASET}.push_to_hub", skip_push, when=runs.blocks_uploads),
    Wrap(SAFETY, f"{_SPLITS}.push_to_hub", skip_push, when=runs.blocks_uploads),
]
