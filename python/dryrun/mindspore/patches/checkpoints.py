"""MindSpore's saves never stay, and leave out the weights of a large model."""

import inspect
from typing import Any

from dryrun import files, runs
from dryrun.patching import (
    SAFETY,
    Wrap,
    Wrapper,
)

_MODULE = "mindspore.train.serialization"
_LARGEST_SAVED = 2**28
_SMALLEST_LEFT_OUT = 2**20


def _save(original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    # Saving in the background copies the whole model to the host first.
    call = inspect.signature(original).bind(*args, **kwargs)
    call.arguments["async_save"] = False
    return files.save_privately(original, *call.args, **call.kwargs)


def _write(original: Wrapper, path: str, entries: dict[str, Any], /, *args: Any) -> Any:
    return original(files.writable(path), _without_large_weights(entries), *args)


def _find(original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    return files.readable(original(*args, **kwargs))


def _without_large_weights(entries: dict[str, Any]) -> dict[str, Any]:
    sizes = {name: getattr(entry[-1], "nbytes", 0) for name, entry in entries.items()}
    if sum(sizes.values()) <= _LARGEST_SAVED:
        return entries
    runs.current().note(
        "hollow_save", "A MindSpore checkpoint was saved without its large tensors."
    )
    return {name: entry for name, entry in entries.items() if sizes[name] < _SMALLEST_LEFT_OUT}


PATCHES = [
    Wrap(SAFETY, f"{_MODULE}:save_checkpoint", _save),
    Wrap(SAFETY, f"{_MODULE}:_exec_save", _write),
    Wrap(SAFETY, f"{_MODULE}:_check_file", _find),
    Wrap(SAFETY, f"{_MODULE}:export", files.save_privately),
    Wrap(SAFETY, f"{_MODULE}:_save_graph", files.save_privately),
]
