"""safetensors: saves are hollow and private, and a large model's weights are not read."""

from pathlib import Path
from typing import Any

from dryrun import files
from dryrun.integrations import model_loading
from dryrun.patching import SAFETY, Wrap, Wrapper


def _save_file(_original: Wrapper, tensors: Any, filename: Any, metadata: Any = None) -> None:
    import safetensors.torch

    from dryrun.integrations import hollow_weights

    # Older releases make these checks as they copy the data.
    if check := getattr(safetensors.torch, "_evaluate_tensors_for_save", None):
        check(tensors)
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
    return hollow_weights.Reader(opened, device or "cpu", model_loading.skip_from_bytes(filename))


PATCHES = [
    Wrap(SAFETY, "safetensors:safe_open", _safe_open),
    Wrap(SAFETY, "safetensors:serialize_file", _serialize_file),
    Wrap(SAFETY, "safetensors.torch:save_file", _save_file),
]
