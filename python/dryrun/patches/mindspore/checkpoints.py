"""MindSpore's saves go to the overlay, and leave out the weights of a large model."""

import inspect
from collections.abc import Callable
from typing import Any

from dryrun import session
from dryrun.overlay import Overlay
from dryrun.patches.patcher import Patcher

_Function = Callable[..., Any]
_MODULE = "mindspore.train.serialization"
_LARGEST_SAVED = 2**28
_SMALLEST_LEFT_OUT = 2**20


def divert(patcher: Patcher, overlay: Overlay) -> None:
    def in_overlay(original: _Function, /, *args: Any, **kwargs: Any) -> Any:
        with overlay.saving():
            return original(*args, **kwargs)

    def save(original: _Function, /, *args: Any, **kwargs: Any) -> Any:
        # Saving in the background copies the whole model to the host first.
        call = inspect.signature(original).bind(*args, **kwargs)
        call.arguments["async_save"] = False
        return in_overlay(original, *call.args, **call.kwargs)

    def write(original: _Function, path: str, entries: dict[str, Any], /, *args: Any) -> Any:
        diverted = overlay.writable(path)
        with overlay.bypassed():
            return original(diverted, _without_large_weights(entries), *args)

    def find(original: _Function, /, *args: Any, **kwargs: Any) -> Any:
        return overlay.readable(original(*args, **kwargs))

    patcher.wrap_on_import(f"{_MODULE}:save_checkpoint", save)
    patcher.wrap_on_import(f"{_MODULE}:_exec_save", write)
    patcher.wrap_on_import(f"{_MODULE}:_check_file", find)
    for name in ("export", "_save_graph"):
        patcher.wrap_on_import(f"{_MODULE}:{name}", in_overlay)


def _without_large_weights(entries: dict[str, Any]) -> dict[str, Any]:
    sizes = {name: getattr(entry[-1], "nbytes", 0) for name, entry in entries.items()}
    if sum(sizes.values()) <= _LARGEST_SAVED:
        return entries
    session.current().simulator.add_note(
        "A MindSpore checkpoint was saved without its large tensors."
    )
    return {name: entry for name, entry in entries.items() if sizes[name] < _SMALLEST_LEFT_OUT}
