"""Saves go to the overlay and take no space; loads read shapes rather than weights."""

import contextvars
import io
import mmap
import os
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dryrun import session
from dryrun.overlay import Overlay
from dryrun.patches.patcher import Patcher

_Function = Callable[..., Any]

# These write several files, and remove or replace older ones.
_SAVERS = (
    "accelerate.accelerator:Accelerator.save_model",
    "accelerate.accelerator:Accelerator.save_state",
    "deepspeed.runtime.engine:DeepSpeedEngine.save_16bit_model",
    "deepspeed.runtime.engine:DeepSpeedEngine.save_checkpoint",
    "diffusers.configuration_utils:ConfigMixin.save_config",
    "diffusers.models.modeling_utils:ModelMixin.save_pretrained",
    "diffusers.pipelines.pipeline_utils:DiffusionPipeline.save_pretrained",
    "huggingface_hub.hub_mixin:ModelHubMixin.save_pretrained",
    "huggingface_hub.repocard:RepoCard.save",
    "peft.peft_model:PeftModel.save_pretrained",
    "torch.distributed.checkpoint.state_dict_saver:_save_state_dict",
    "transformers.configuration_utils:PreTrainedConfig.save_pretrained",
    "transformers.generation.configuration_utils:GenerationConfig.save_pretrained",
    "transformers.modeling_utils:PreTrainedModel.save_pretrained",
    "transformers.processing_utils:ProcessorMixin.save_pretrained",
    "transformers.tokenization_utils_base:PreTrainedTokenizerBase.save_pretrained",
    "transformers.trainer:Trainer._save_checkpoint",
    "transformers.trainer:Trainer.create_model_card",
    "transformers.trainer:Trainer.save_metrics",
    "transformers.trainer:Trainer.save_model",
    "transformers.trainer:Trainer.save_state",
)
_LOADERS = (
    "diffusers.models.modeling_utils:ModelMixin.from_pretrained",
    "transformers.modeling_utils:PreTrainedModel.from_pretrained",
)
# A smaller model is really read, so that one left on the host computes what it should.
_LARGEST_MODEL_READ = 2**30
_SMALLEST_SKIPPED = 2**20
_MAP_NORESERVE = 0x4000

_loading_model = contextvars.ContextVar("loading_model", default=False)


def divert(patcher: Patcher, overlay: Overlay) -> None:
    def save_in_overlay(original: _Function, /, *args: Any, **kwargs: Any) -> Any:
        with overlay.saving():
            return original(*args, **kwargs)

    def load_model(original: _Function, /, *args: Any, **kwargs: Any) -> Any:
        token = _loading_model.set(True)
        try:
            return original(*args, **kwargs)
        finally:
            _loading_model.reset(token)

    for path in _SAVERS:
        patcher.wrap_on_import(path, save_in_overlay)
    for path in _LOADERS:
        patcher.wrap_on_import(path, load_model)
    _divert_torch(patcher, overlay)
    _divert_safetensors(patcher, overlay)
    _divert_tokenizers(patcher, overlay)

    def save_lightning(
        _original: _Function, _self: Any, checkpoint: Any, path: Any, *_: Any, **__: Any
    ) -> None:
        # Its own way builds the whole file in memory.
        import torch

        with overlay.saving():
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            torch.save(checkpoint, path)

    for package in ("lightning.fabric", "lightning_fabric"):
        patcher.wrap_on_import(
            f"{package}.plugins.io.torch_io:TorchCheckpointIO.save_checkpoint", save_lightning
        )


class _SparseArchive:
    """Leaves a hole in place of each large storage that holds no real values."""

    def __init__(self, archive: Any) -> None:
        self._archive = archive
        self.write_record_metadata = archive.write_record_metadata

    def write_record(self, name: str, data: Any, size: int) -> None:
        from dryrun.pytorch import native

        if isinstance(data, str | bytes) or native.module.storage_has_values(data):
            self._archive.write_record(name, data, size)
        else:
            session.current().simulator.add_note(
                "Large tensors were saved without their data; loaded on the host, they are zeros."
            )
            self._archive.write_record_metadata(name, size)


def _divert_torch(patcher: Patcher, overlay: Overlay) -> None:
    to_disk = contextvars.ContextVar("to_disk", default=False)

    # Beneath torch.save, so that a reference to it from before the run is covered too.
    def open_for_saving(original: _Function, f: Any, mode: str | None = None) -> Any:
        if mode == "rb":
            return original(f, mode)
        if isinstance(f, str | os.PathLike):
            f = overlay.writable(f)
        elif isinstance(f, io.IOBase) and isinstance(getattr(f, "name", None), str):
            _move_open_file(f, overlay)
        to_disk.set(isinstance(f, str) or isinstance(getattr(f, "name", None), str))
        return original(f) if mode is None else original(f, mode)

    def write_archive(
        original: _Function, obj: Any, archive: Any, *args: Any, **kwargs: Any
    ) -> Any:
        return original(obj, _SparseArchive(archive) if to_disk.get() else archive, *args, **kwargs)

    def load(original: _Function, f: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(f, str | os.PathLike):
            f = overlay.readable(f)
            if kwargs.get("mmap") is None and zipfile.is_zipfile(f):
                kwargs["mmap"] = True
        return original(f, *args, **kwargs)

    def map_file(original: _Function, filename: str, shared: bool = False, nbytes: int = 0) -> Any:
        # PyTorch's own mapping fails for a file larger than the host's memory.
        import torch

        if shared or nbytes == 0:
            return original(filename, shared, nbytes)
        with Path(filename).open("rb") as file:
            pages = mmap.mmap(file.fileno(), nbytes, mmap.MAP_PRIVATE | _MAP_NORESERVE)
        return torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()

    def save_script(original: _Function, module: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        is_path = isinstance(f, str | os.PathLike)
        return original(module, overlay.writable(f) if is_path else f, *args, **kwargs)

    def load_script(original: _Function, f: Any, *args: Any, **kwargs: Any) -> Any:
        return original(
            overlay.readable(f) if isinstance(f, str | os.PathLike) else f, *args, **kwargs
        )

    @patcher.when_imported("torch")
    def _(torch: Any) -> None:
        patcher.wrap(torch.serialization, "_open_zipfile_writer", open_for_saving)
        patcher.wrap(torch.serialization, "_open_file_like", open_for_saving)
        patcher.wrap_on_import("torch:load", load)
        patcher.wrap(torch.serialization, "_save", write_archive)
        original = torch.UntypedStorage.from_file
        patcher.set(
            torch.UntypedStorage,
            "from_file",
            staticmethod(lambda *args, **kwargs: map_file(original, *args, **kwargs)),
        )
        patcher.wrap_on_import("torch.jit._script:RecursiveScriptModule.save", save_script)
        patcher.wrap_on_import("torch.jit:load", load_script)


def _move_open_file(file: Any, overlay: Overlay) -> None:
    """The program opened a new real file before anyone knew that it would be a checkpoint."""
    path = Path(file.name).resolve()
    with overlay.bypassed():
        if overlay.root in str(path) or not path.is_file() or overlay.predates_run(str(path)):
            return
        file.flush()
        with Path(overlay.divert_write(str(path), keep_content=True)).open("r+b") as diverted:
            diverted.seek(file.tell())
            os.dup2(diverted.fileno(), file.fileno())
        path.unlink()


def _divert_safetensors(patcher: Patcher, overlay: Overlay) -> None:
    def save_file(_original: _Function, tensors: Any, filename: Any, metadata: Any = None) -> None:
        import safetensors.torch

        from dryrun.pytorch import stand_ins

        safetensors.torch._evaluate_tensors_for_save(tensors)
        stand_ins.write(Path(overlay.writable(filename)), tensors, metadata)

    def serialize_file(
        original: _Function, tensor_dict: Any, filename: Any, *args: Any, **kwargs: Any
    ) -> Any:
        return original(tensor_dict, overlay.writable(filename), *args, **kwargs)

    def safe_open(
        original: _Function, filename: Any, framework: str, device: Any = "cpu", **kwargs: Any
    ) -> Any:
        if framework not in ("pt", "torch", "pytorch"):
            return original(overlay.readable(filename), framework, device, **kwargs)
        from dryrun.pytorch import stand_ins

        opened = original(overlay.readable(filename), framework, "cpu")
        skips = _loading_model.get() and _model_bytes(Path(filename)) > _LARGEST_MODEL_READ
        return stand_ins.Reader(opened, device or "cpu", _SMALLEST_SKIPPED if skips else None)

    patcher.wrap_on_import("safetensors:safe_open", safe_open)
    patcher.wrap_on_import("safetensors:serialize_file", serialize_file)
    patcher.wrap_on_import("safetensors.torch:save_file", save_file)


def _model_bytes(shard: Path) -> int:
    return sum(path.stat().st_size for path in shard.parent.glob("*.safetensors"))


def _divert_tokenizers(patcher: Patcher, overlay: Overlay) -> None:
    """Its files are written and read by native code."""

    def save(original: _Function, tokenizer: Any, path: str, *args: Any, **kwargs: Any) -> Any:
        return original(
            tokenizer, overlay.writable(path) if overlay.is_saving else path, *args, **kwargs
        )

    def save_vocabulary(
        original: _Function, model: Any, folder: str, *args: Any, **kwargs: Any
    ) -> Any:
        if overlay.is_saving:
            folder = str(Path(overlay.writable(Path(folder, "vocabulary"))).parent)
        return original(model, folder, *args, **kwargs)

    patcher.wrap_on_import("tokenizers:Tokenizer.save", save)
    patcher.wrap_on_import("tokenizers.models:Model.save", save_vocabulary)
    patcher.wrap_on_import(
        "tokenizers:Tokenizer.from_file", lambda original, path: original(overlay.readable(path))
    )
