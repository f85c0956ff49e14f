"""Makes declared changes as the program imports their modules, and notices what is missing."""

import collections
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterable
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import wrapt

from dryrun.patching.patch import Hook, Patch, Rebuild, Replace, Role, Wrap, release_of
from dryrun.runs import Run

# By its id, a function and the one that replaces it.
_Swaps = dict[int, tuple[Any, Any]]
_MISSING = object()
_originals: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


def apply(run: Run, patches: Iterable[Patch]) -> None:
    """They last until `run` ends."""
    _Patcher(run).register([patch for patch in patches if patch.when(run)])


class _Patcher:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._active = True
        # Of functions that any module may have copied before the run began.
        self._swaps: _Swaps = {}
        run.cleanup.callback(setattr, self, "_active", False)

    def register(self, patches: list[Patch]) -> None:
        by_package = collections.defaultdict(list)
        for patch in patches:
            by_package[patch.package].append(patch)
            make = functools.partial(self._make, patch, patch.module in sys.modules)
            self._when_imported(patch.module, make)
        if self._swaps:
            self._swap(list(sys.modules.values()), self._swaps)
            self._swaps.clear()
        for package, its_patches in by_package.items():
            self._when_imported(package, functools.partial(self._look_for_modules, its_patches))

    def _when_imported(self, name: str, hook: Callable[[ModuleType], None]) -> None:
        wrapt.register_post_import_hook(lambda module: hook(module) if self._active else None, name)

    def _look_for_modules(self, patches: list[Patch], _package: ModuleType) -> None:
        """The hook on a module that has moved would never be called."""
        for patch in patches:
            if not patch.module_exists and patch.is_for_installed_release:
                self._miss(patch)

    def _make(self, patch: Patch, imported_before: bool, module: ModuleType) -> None:
        if not patch.is_for_installed_release:
            return
        try:
            owner, name = patch.locate(module)
        except AttributeError:
            self._miss(patch)
            return
        match patch:
            case Wrap():
                self._wrap(patch, module, owner, name, imported_before)
            case Replace():
                self._set(owner, name, patch.value)
            case Rebuild():
                self._set(owner, name, patch.make(getattr(owner, name)))
            case Hook():
                patch.hook(self._run, getattr(owner, name) if name else module)

    def _miss(self, patch: Patch) -> None:
        release = release_of(patch.package)
        # It may be a patch for another release.
        if patch.releases and not release:
            return
        library = f"{patch.package} {release}".rstrip()
        if patch.role is Role.SAFETY:
            self._refuse(
                patch,
                f"{library} has no {patch.target}, which a dry run must change to keep your files "
                "and remote services safe; `dryrun doctor` lists the tested releases",
            )
        elif patch.role is Role.ACCURACY:
            self._run.warn_throughout(
                "missing_patch",
                f"{library} has no {patch.target}, which a dry run relies on, so the figures may "
                "be wrong. `dryrun doctor` lists the tested releases.",
            )

    def _refuse(self, patch: Patch, message: str) -> None:
        """A module's hooks run once, and a notebook or pytest may import it again."""

        def find_spec(name: str, *_: object) -> None:
            if name in (patch.module, patch.package):
                self._run.abort(message)

        finder: Any = SimpleNamespace(find_spec=find_spec)
        sys.meta_path.insert(0, finder)
        self._run.cleanup.callback(sys.meta_path.remove, finder)
        self._run.abort(message)

    def _set(self, owner: Any, name: str, value: Any) -> None:
        before = vars(owner).get(name, _MISSING)
        setattr(owner, name, value)
        if before is _MISSING:
            self._run.cleanup.callback(delattr, owner, name)
        else:
            self._run.cleanup.callback(setattr, owner, name, before)

    def _wrap(
        self, patch: Wrap, module: ModuleType, owner: Any, name: str, imported_before: bool
    ) -> None:
        declared = inspect.getattr_static(owner, name, None)
        is_bound = isinstance(declared, classmethod | staticmethod)
        original = getattr(declared, "__func__") if is_bound else getattr(owner, name)  # noqa: B009
        wrapper = patch.wrapper

        @functools.wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            # Someone may have kept a reference beyond the run.
            return wrapper(original, *args, **kwargs) if self._active else original(*args, **kwargs)

        _originals[replacement] = original
        bind: Any = type(declared)
        self._set(owner, name, bind(replacement) if is_bound else replacement)
        if not patch.copies:
            return
        if owner is module:
            swaps = {id(copy): (copy, replacement) for copy in _copies_of(original)}
            del swaps[id(replacement)]
            if imported_before:
                self._swaps.update(swaps)
            else:
                self._swap([module], swaps)
        elif isinstance(original, FunctionType):
            self._rebind(module, name, original, replacement)

    def _swap(self, modules: list[Any], swaps: _Swaps) -> None:
        """Thousands of modules may be loaded, so they are searched once for many patches."""
        ids = set(swaps)
        for module in modules:
            names = vars(module).copy() if isinstance(module, ModuleType) else {}
            if ids.isdisjoint(map(id, names.values())):
                continue
            for name, value in names.items():
                # A function may have been wrapped more than once.
                while id(value) in swaps:
                    value = swaps[id(value)][1]
                    self._set(module, name, value)

    def _rebind(self, module: ModuleType, name: str, original: Any, replacement: Any) -> None:
        """A package may export the methods of one shared object as its functions."""
        for holder in {module, sys.modules[module.__name__.partition(".")[0]]}:
            bound = vars(holder).get(name)
            if type(bound) is MethodType and bound.__func__ in _copies_of(original):
                self._set(holder, name, MethodType(replacement, bound.__self__))


def _copies_of(original: Any) -> list[Any]:
    """A module imported during an earlier run holds that run's replacement."""
    return [original, *(stale for stale, wrapped in _originals.items() if wrapped is original)]
