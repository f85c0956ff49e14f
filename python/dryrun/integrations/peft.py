"""PEFT: saves of adapters."""

from dryrun.files import save_privately
from dryrun.patching import SAFETY, Wrap

PATCHES = [Wrap(SAFETY, "peft.peft_model:PeftModel.save_pretrained", save_privately)]
