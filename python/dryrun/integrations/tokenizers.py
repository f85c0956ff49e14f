"""Tokenizers, whose files are written and read by native code."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from dryrun import files, runs
from dryrun.patching import SAFETY, Wrap, Wrapper


def _save(original: Wrapper, tokenizer: Any, path: str, *args: Any, **kwargs: Any) -> Any:
    return original(tokenizer, files.writable(path, checkpoint=False), *args, **kwargs)


def _save_vocabulary(original: Wrapper, model: Any, folder: str, *args: Any, **kwargs: Any) -> Any:
    # Only the model knows the names of its files.
    with tempfile.TemporaryDirectory(dir=runs.outermost().scratch) as draft:
        written = original(model, draft, *args, **kwargs)
        return [str(shutil.copyfile(path, Path(folder, Path(path).name))) for path in written]


def _load(original: Wrapper, path: str) -> Any:
    return original(files.readable(path))


PATCHES = [
    Wrap(SAFETY, "tokenizers:Tokenizer.save", _save),
    Wrap(SAFETY, "tokenizers.models:Model.save", _save_vocabulary),
    Wrap(SAFETY, "tokenizers:Tokenizer.from_file", _load),
]
