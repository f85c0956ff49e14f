"""safetensors: saves are hollow and private, and a large model's weights are not read."""

import contextvars
from pathlib import Path
from typing import Any

from dryrun import files
from dryrun.patching import SAFETY, Wrap, Wrapper

# A smaller model is really read, so that one left on the host computes what it should.
_LARGEST_MODEL_READ = 2**30
_SMALLEST_SKIPPED = 2**20

_loading_model = contextvars.ContextVar("loading_model", default=False)


def load_model(original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps a function whose safetensors files are a model's weights."""
    token = _loading_model.set(True)
    try:
        return original(*args, **kwargs)
    finally:
        _loading_model.reset(token)


def _save_file(_original: Wrapper, tensors: Any, filename: Any, metadata: Any = None) -> None:
    import safetensors.torch

    from dryrun.integrations import hollow_weights

    safetensors.torch._evaluate_tensors_for_save(tensors)
    hollow_weights.write(Path(files.writable(filename)), tensors, metadata)


def _serialize_file(
    original: Wrapper, tensor_dict: Any, filename: Any, *args: Any, **kwargs: Any
) -> Any:
    return original(tensor_dict, files.writable(filename), *args, **kwargs)


def _safe_open(
    original: Wrapper, filename: Any, framework: str, device: Any = "cpu", **kwargs: Any
) -> Any:
    readable = files.readable(filename)
    if framework not in ("pt", "torch", "pytorch"):
        return original(readable, framework, device, **kwargs)
    from dryrun.integrations import hollow_weights

    opened = original(readable, framework, "cpu")
    skips = _loading_model.get() and _model_bytes(Path(filename)) > _LARGEST_MODEL_READ
    return hollow_weights.Reader(opened, device or "cpu", _SMALLEST_SKIPPED if skips else None)


def _model_bytes(shard: Path) -> int:
    return sum(path.stat().st_size for path in shard.parent.glob("*.safetensors"))


PATCHES = [
    Wrap(SAFETY, "safetensors:safe_open", _safe_open),
    Wrap(SAFETY, "safetensors:serialize_file", _serialize_file),
    Wrap(SAFETY, "safetensors.torch:save_file", _save_file),
]
