"""The declaration of one change: what it changes, why, and in which releases."""

import dataclasses
import enum
import functools
import importlib.machinery
import importlib.metadata
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from dryrun.runs import Run

# Called as wrapper(original, *args, **kwargs).
Wrapper = Callable[..., Any]


class Role(enum.Enum):
    """What is lost when the target is missing."""

    # The user's files or remote services could change, so the run stops.
    SAFETY = "safety"
    # A figure could be wrong, so the report warns.
    ACCURACY = "accuracy"
    # The run is only slower.
    SPEED = "speed"


@dataclasses.dataclass(frozen=True)
class Patch:
    role: Role
    # "module", "module:name" or "module:Class.name".
    target: str
    _: dataclasses.KW_ONLY
    # The library's releases that have the target, such as ">=4.50,<5". Empty for all.
    releases: str = ""
    # Whether a run needs the change.
    when: Callable[[Run], bool] = lambda _run: True

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    @property
    def is_for_installed_release(self) -> bool:
        if not self.releases:
            return True
        from packaging.specifiers import SpecifierSet
        from packaging.version import Version

        release = release_of(self.package)
        return not release or Version(release).base_version in SpecifierSet(self.releases)

    def locate(self, module: ModuleType) -> tuple[Any, str]:
        """The target's owner, and its name there. Raises AttributeError if it is missing."""
        *owners, name = self.target.partition(":")[2].split(".")
        owner = functools.reduce(getattr, owners, module)
        if name and not isinstance(self, Add):
            inspect.getattr_static(owner, name, None) or getattr(owner, name)
        return owner, name

    @property
    def module_exists(self) -> bool:
        """Imports nothing. Requires that the package is imported."""
        name, *parts = self.module.split(".")
        folders = getattr(sys.modules.get(name), "__path__", None)
        for part in parts:
            name = f"{name}.{part}"
            if name in sys.modules:
                folders = getattr(sys.modules[name], "__path__", None)
            elif spec := importlib.machinery.PathFinder.find_spec(part, list(folders or ())):
                folders = spec.submodule_search_locations
            else:
                return False
        return True


@dataclasses.dataclass(frozen=True)
class Wrap(Patch):
    """Sends a function's calls to `wrapper(original, *args, **kwargs)`."""

    wrapper: Wrapper
    # Whether copies that `from module import function` made earlier are replaced too.
    copies: bool = dataclasses.field(default=True, kw_only=True)


@dataclasses.dataclass(frozen=True)
class Replace(Patch):
    """Gives a name that exists another value."""

    value: Any


@dataclasses.dataclass(frozen=True)
class Add(Replace):
    """Sets a name that the library need not have. Its owner must exist."""


@dataclasses.dataclass(frozen=True)
class Rebuild(Patch):
    """Gives a name the value `make(original)`."""

    make: Callable[[Any], Any]


@dataclasses.dataclass(frozen=True)
class Hook(Patch):
    """Calls `hook(run, target)`. With no hook, it only declares that we rely on the target."""

    hook: Callable[[Run, Any], object] = lambda _run, _target: None


def release_of(package: str) -> str:
    """Empty if it is unknown. A library that is run from a checkout has no metadata."""
    stated = getattr(sys.modules.get(package), "__version__", None)
    try:
        return str(stated or importlib.metadata.version(package))
    except importlib.metadata.PackageNotFoundError:
        return ""
