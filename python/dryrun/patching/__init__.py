"""Changes to other people's modules, for which they have no extension point.

A library's module lists its changes in `PATCHES`. They are made when the program imports what they
change, and undone when the run ends.
"""

from dryrun.patching.patch import Add, Hook, Patch, Rebuild, Replace, Role, Wrap, Wrapper
from dryrun.patching.patcher import apply

SAFETY, ACCURACY, SPEED = Role.SAFETY, Role.ACCURACY, Role.SPEED

__all__ = [
    "ACCURACY",
    "SAFETY",
    "SPEED",
    "Add",
    "Hook",
    "Patch",
    "Rebuild",
    "Replace",
    "Role",
    "Wrap",
    "Wrapper",
    "apply",
]
