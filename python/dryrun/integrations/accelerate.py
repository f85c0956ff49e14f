"""Accelerate: its saves write several files, and remove or replace older ones."""

from dryrun.files import save_privately
from dryrun.patching import SAFETY, Wrap

PATCHES = [
    Wrap(SAFETY, "accelerate.accelerator:Accelerator.save_model", save_privately),
    Wrap(SAFETY, "accelerate.accelerator:Accelerator.save_state", save_privately),
]
