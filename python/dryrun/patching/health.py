"""Checks declared patches against the installed libraries."""

import importlib
import importlib.util
from collections.abc import Iterable

from dryrun.patching.patch import Patch


def unresolved(patches: Iterable[Patch]) -> list[tuple[Patch, str]]:
    """The patches whose targets are missing, each with the reason. Imports every target."""
    found = []
    for patch in patches:
        if importlib.util.find_spec(patch.package) and patch.is_for_installed_release:
            try:
                patch.locate(importlib.import_module(patch.module))
            except Exception as error:
                if not _lacks_optional_dependency(patch, error):
                    found.append((patch, f"{type(error).__name__}: {error}".partition("\n")[0]))
    return found


def _lacks_optional_dependency(patch: Patch, error: Exception) -> bool:
    """The program could not import such a module either."""
    missing = error.name or "" if isinstance(error, ModuleNotFoundError) else patch.package
    return missing.partition(".")[0] != patch.package
