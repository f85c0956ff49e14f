"""What a dry run changes in the libraries above the frameworks, one module for each.

An integration is a module with a list `PATCHES`, and perhaps a function `start(run)`, which is
called first. Other packages name theirs under the entry point `dryrun.integrations`.
"""

import importlib
import importlib.metadata
from collections.abc import Iterable
from types import ModuleType

from dryrun import patching
from dryrun.errors import SetupError
from dryrun.runs import Run

ENTRY_POINT = "dryrun.integrations"
_AT_START = """accelerate data_formats datasets diffusers hub_changes huggingface_hub lightning
    model_loading modelscope peft safetensors tokenizers threads trackers transformers
    triton.launch"""
_OVER_PYTORCH = """bitsandbytes deepspeed.engine flash_attn megatron mindspeed.builders
    vllm.engine vllm.extension vllm.filler vllm.worker"""


def at_start() -> list[ModuleType]:
    """Importing these imports no library."""
    return [*_own(_AT_START), *map(_load, importlib.metadata.entry_points(group=ENTRY_POINT))]


def over_pytorch() -> list[ModuleType]:
    """Importing these imports PyTorch."""
    return _own(_OVER_PYTORCH)


def start(run: Run, integrations: Iterable[ModuleType]) -> None:
    patches = []
    for integration in integrations:
        if hasattr(integration, "start"):
            integration.start(run)
        patches += integration.PATCHES
    patching.apply(run, patches)


def _own(names: str) -> list[ModuleType]:
    return [importlib.import_module(f"{__name__}.{name}") for name in names.split()]


def _load(entry: importlib.metadata.EntryPoint) -> ModuleType:
    try:
        integration: ModuleType = entry.load()
        list(integration.PATCHES)
    except Exception as error:
        raise SetupError(
            f"the integration {entry.name} ({entry.value}) does not load: {error!r}"
        ) from error
    return integration
