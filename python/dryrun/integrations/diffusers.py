"""Diffusers: saves, loads and pushes."""

import shutil
import uuid
from pathlib import Path
from typing import Any

from dryrun import runs
from dryrun.files import save_privately
from dryrun.integrations.huggingface_hub import skip_push
from dryrun.integrations.model_loading import has_only_a_config, load_model, note_config_only
from dryrun.patching import ACCURACY, SAFETY, Wrap, Wrapper
from dryrun.runs import blocks_uploads

_MODEL = "diffusers.models.modeling_utils:ModelMixin"
_SAVERS = (
    "diffusers.configuration_utils:ConfigMixin.save_config",
    f"{_MODEL}.save_pretrained",
    "diffusers.pipelines.pipeline_utils:DiffusionPipeline.save_pretrained",
)


def _from_pretrained(
    original: Wrapper, cls: Any, pretrained_model_name_or_path: Any, **kwargs: Any
) -> Any:
    """A local folder without weights is replaced by one with a hollow file."""
    name = pretrained_model_name_or_path
    folder = Path(name, kwargs.get("subfolder") or "")
    if not has_only_a_config(folder):
        return load_model(original, cls, name, **kwargs)
    import accelerate

    from dryrun.integrations import hollow_weights

    settings = {key: value for key, value in kwargs.items() if key != "dtype"}
    with accelerate.init_empty_weights():
        empty = cls.from_config(cls.load_config(folder), **settings)
    hollow = runs.current().scratch / uuid.uuid4().hex
    hollow.mkdir()
    shutil.copyfile(folder / "config.json", hollow / "config.json")
    tensors = empty.state_dict()
    hollow_weights.write(hollow / "diffusion_pytorch_model.safetensors", tensors, {"format": "pt"})
    plain = {"subfolder": None, "variant": None, "use_safetensors": True}
    loaded = load_model(original, cls, hollow, **{**kwargs, **plain})
    model = loaded[0] if kwargs.get("output_loading_info") else loaded
    model.register_to_config(_name_or_path=name)
    note_config_only(folder, model.dtype)
    return loaded


PATCHES = [
    *(Wrap(SAFETY, saver, save_privately) for saver in _SAVERS),
    Wrap(ACCURACY, f"{_MODEL}.from_pretrained", _from_pretrained),
    Wrap(
        SAFETY,
        "diffusers.utils.hub_utils:PushToHubMixin.push_to_hub",
        skip_push,
        when=blocks_uploads,
    ),
]
