"""Tokenizers, whose files are written and read by native code."""

from pathlib import Path
from typing import Any

from dryrun import files
from dryrun.patching import SAFETY, Wrap, Wrapper


def _save(original: Wrapper, tokenizer: Any, path: str, *args: Any, **kwargs: Any) -> Any:
    overlay = files.overlay()
    place = overlay.writable(path) if overlay.is_saving else path
    return original(tokenizer, place, *args, **kwargs)


def _save_vocabulary(original: Wrapper, model: Any, folder: str, *args: Any, **kwargs: Any) -> Any:
    overlay = files.overlay()
    if overlay.is_saving:
        folder = str(Path(overlay.writable(Path(folder, "vocabulary"))).parent)
    return original(model, folder, *args, **kwargs)


def _load(original: Wrapper, path: str) -> Any:
    return original(files.overlay().readable(path))


PATCHES = [
    Wrap(SAFETY, "tokenizers:Tokenizer.save", _save),
    Wrap(SAFETY, "tokenizers.models:Model.save", _save_vocabulary),
    Wrap(SAFETY, "tokenizers:Tokenizer.from_file", _load),
]
