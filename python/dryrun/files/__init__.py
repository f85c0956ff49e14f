"""Keeps a dry run from changing the user's files."""

from dryrun.files.functions import PATCHES, overlay, protect, save_privately

__all__ = ["PATCHES", "overlay", "protect", "save_privately"]
