"""Transformers: saves, loads and pushes."""

from dryrun.files import save_privately
from dryrun.integrations.huggingface_hub import skip_push
from dryrun.integrations.safetensors import load_model
from dryrun.patching import SAFETY, SPEED, Wrap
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

PATCHES = [
    *(Wrap(SAFETY, saver, save_privately) for saver in _SAVERS),
    Wrap(SAFETY, f"{_CONFIG}:PretrainedConfig.save_pretrained", save_privately, releases="<5"),
    Wrap(SAFETY, f"{_CONFIG}:PreTrainedConfig.save_pretrained", save_privately, releases=">=5"),
    Wrap(SPEED, f"{_MODEL}.from_pretrained", load_model),
    Wrap(
        SAFETY, "transformers.utils.hub:PushToHubMixin.push_to_hub", skip_push, when=blocks_uploads
    ),
]
