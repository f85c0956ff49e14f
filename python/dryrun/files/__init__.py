"""Keeps a dry run from changing the user's files. docs/files.md has the rules."""

from dryrun.files.functions import PATCHES
from dryrun.files.process import (
    bypassed,
    exempt,
    misses_native_code,
    note_open_checkpoint,
    open_to_map,
    private_file,
    readable,
    save_privately,
    saving,
    writable,
)
from dryrun.files.view import View, protect

__all__ = [
    "PATCHES",
    "View",
    "bypassed",
    "exempt",
    "misses_native_code",
    "note_open_checkpoint",
    "open_to_map",
    "private_file",
    "protect",
    "readable",
    "save_privately",
    "saving",
    "writable",
]
