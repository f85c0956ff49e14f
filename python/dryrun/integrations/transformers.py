"""Transformers: saves, loads and pushes."""

import inspect
import uuid
from pathlib import Path
from typing import Any

from dryrun import runs
from dryrun.files import save_privately
from dryrun.integrations.huggingface_hub import skip_push
from dryrun.integrations.model_loading import (
    has_only_a_config,
    is_absent,
    load_model,
    note_config_only,
    stored_dtype,
)
from dryrun.patching import ACCURACY, SAFETY, SPEED, Wrap, Wrapper
from dryrun.runs import blocks_uploads

_MODEL = "transformers.modeling_utils:PreTrainedModel"
_CONFIG = "transformers.configuration_utils"
# These write several files, and remove or replace older ones.
_SAVERS = (
    "transformers.generation.configuration_utils:GenerationConfig.save_pretrained",
    f"{_MODEL}.save_pretrained",
    "transformers.processing_utils:ProcessorMixin.save_pretrained",
    "transformers.tokenization_utils_base:PreTrainedTokenizerBase.save_pretrained",
    "transformers.trainer:Trainer._save_checkpoint",
    "transformers.trainer:Trainer.create_model_card",
    "transformers.trainer:Trainer.save_metrics",
    "transformers.trainer:Trainer.save_model",
    "transformers.trainer:Trainer.save_state",
)
# These copy whole tensors, such as every expert of a layer into one.
_CONVERSIONS = ("Concatenate", "MergeModulelist")

# For each hollow file that is yet to be given its tensors, the folder that had no weights.
_folders: dict[str, Path] = {}


def _find_weights(original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    """A local folder without weights gets a hollow file, which `_load_weights` completes."""
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    name = given["pretrained_model_name_or_path"]
    if name is None or given.get("gguf_file") or not Path(name).is_dir():
        return original(*args, **kwargs)
    folder = Path(name, (given.get("download_kwargs") or given).get("subfolder") or "")
    try:
        found = original(*args, **kwargs)
        if not all(is_absent(Path(file)) for file in found[0]):
            return found
    except OSError:
        if not has_only_a_config(folder):
            raise
    import torch

    from dryrun.integrations import hollow_weights

    path = runs.current().scratch / f"{uuid.uuid4().hex}.safetensors"
    # dtype="auto" looks at the first tensor.
    sample = torch.empty(1, dtype=stored_dtype(folder), device="meta")
    hollow_weights.write(path, {"sample": sample}, {"format": "pt"})
    _folders[str(path)] = folder
    return [str(path)], None


def _load_weights(original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    path = next(iter(call.arguments.get("checkpoint_files") or ()), None)
    if path in _folders:
        from dryrun.integrations import hollow_weights

        folder, model = _folders.pop(path), call.arguments["model"]
        tensors = _as_saved(model, stored_dtype(folder))
        if "key_mapping" in call.arguments:
            # Before release 5 this renames old keys, and ours are the model's own.
            call.arguments["key_mapping"] = None
        else:
            from transformers.core_model_loading import revert_weight_conversion

            tensors = revert_weight_conversion(model, tensors)
        hollow_weights.write(Path(path), tensors, {"format": "pt"})
        note_config_only(folder, model.dtype)
    return original(*call.args, **call.kwargs)


def _as_saved(model: Any, dtype: Any) -> dict[str, Any]:
    """Meta tensors for what the model's checkpoint would hold: tied weights appear once."""
    import torch

    tied, main_dtype = getattr(model, "all_tied_weights_keys", None) or (), model.dtype
    seen, tensors = set(), {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, torch.Tensor) and name not in tied and id(tensor) not in seen:
            seen.add(id(tensor))
            # ZeRO-3 has already emptied its parameters.
            shape = getattr(tensor, "ds_shape", tensor.shape)
            stored = dtype if dtype and tensor.dtype == main_dtype else tensor.dtype
            tensors[name] = torch.empty(shape, dtype=stored, device="meta")
    return tensors


def _convert(original: Wrapper, operation: Any, input_dict: Any, *args: Any, **kwargs: Any) -> Any:
    """Made-up weights take no host memory until they are copied, so the copy is made up too."""
    import torch
    from torch.utils._pytree import tree_all_only, tree_map_only

    from dryrun.integrations import hollow_weights

    if not tree_all_only(torch.Tensor, hollow_weights.is_made_up_on_host, input_dict):
        return original(operation, input_dict, *args, **kwargs)
    shapes = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), input_dict)
    return tree_map_only(
        torch.Tensor,
        lambda result: hollow_weights.made_up_weights(list(result.shape), result.dtype, "cpu"),
        original(operation, shapes, *args, **kwargs),
    )


def start(run: runs.Run) -> None:
    if blocks_uploads(run):
        # Loading a .bin file from the Hub otherwise has a service open a pull request there.
        run.set_variable("DISABLE_SAFETENSORS_CONVERSION", "true")


PATCHES = [
    Wrap(ACCURACY, "transformers.modeling_utils:_get_resolved_checkpoint_files", _find_weights),
    Wrap(ACCURACY, f"{_MODEL}._load_pretrained_model", _load_weights),
    *(
        Wrap(SPEED, f"transformers.core_model_loading:{name}.convert", _convert, releases=">=5")
        for name in _CONVERSIONS
    ),
    *(Wrap(SAFETY, saver, save_privately) for saver in _SAVERS),
    Wrap(SAFETY, f"{_CONFIG}:PretrainedConfig.save_pretrained", save_privately, releases="<5"),
    Wrap(SAFETY, f"{_CONFIG}:PreTrainedConfig.save_pretrained", save_privately, releases=">=5"),
    Wrap(SPEED, f"{_MODEL}.from_pretrained", load_model),
    Wrap(
        SAFETY, "transformers.utils.hub:PushToHubMixin.push_to_hub", skip_push, when=blocks_uploads
    ),
]
