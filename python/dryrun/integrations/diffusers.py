"""Diffusers: saves, loads and pushes."""

from dryrun.files import save_privately
from dryrun.integrations.huggingface_hub import skip_push
from dryrun.integrations.safetensors import load_model
from dryrun.patching import SAFETY, SPEED, Wrap
from dryrun.runs import blocks_uploads

_MODEL = "diffusers.models.modeling_utils:ModelMixin"
_SAVERS = (
    "diffusers.configuration_utils:ConfigMixin.save_config",
    f"{_MODEL}.save_pretrained",
    "diffusers.pipelines.pipeline_utils:DiffusionPipeline.save_pretrained",
)

PATCHES = [
    *(Wrap(SAFETY, saver, save_privately) for saver in _SAVERS),
    Wrap(SPEED, f"{_MODEL}.from_pretrained", load_model),
    Wrap(
        SAFETY,
        "diffusers.utils.hub_utils:PushToHubMixin.push_to_hub",
        skip_push,
        when=blocks_uploads,
    ),
]
