"""Reversible changes to modules, which wait until the program imports them."""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from types import FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import wrapt

from dryrun.session import Run

_Hook = TypeVar("_Hook", bound=Callable[[ModuleType], None])
# By the id of a function or class, the modules that hold it and its names there.
_Holders = dict[int, list[tuple[ModuleType, str]]]
_MISSING = object()
_originals: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


class Patcher:
    def __init__(self, run: Run) -> None:
        self.run = run
        self._active = True
        self._indexed_modules = 0
        self._holders: _Holders = {}
        run.cleanup.callback(setattr, self, "_active", False)

    def when_imported(self, name: str) -> Callable[[_Hook], _Hook]:
        """Calls the decorated function with the module: now, or right after its import."""

        def register(hook: _Hook) -> _Hook:
            wrapt.register_post_import_hook(lambda module: self._active and hook(module), name)
            return hook

        return register

    def set(self, owner: Any, name: str, value: Any) -> None:
        before = vars(owner).get(name, _MISSING)
        setattr(owner, name, value)
        if before is _MISSING:
            self.run.cleanup.callback(delattr, owner, name)
        else:
            self.run.cleanup.callback(setattr, owner, name, before)

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> Any:
        """Sends calls to `wrapper(original, *args, **kwargs)`. Returns the replacement."""
        declared = inspect.getattr_static(owner, name)
        is_bound = isinstance(declared, classmethod | staticmethod)
        original = declared.__func__ if is_bound else getattr(owner, name)

        @functools.wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            # Someone may have kept a reference beyond the run.
            return wrapper(original, *args, **kwargs) if self._active else original(*args, **kwargs)

        _originals[replacement] = original
        self.set(owner, name, type(declared)(replacement) if is_bound else replacement)
        return replacement

    def wrap_on_import(self, path: str, wrapper: Callable[..., Any]) -> None:
        """Wraps "module:function" or "module:Class.method", if this release has it.

        Copies made earlier by `from module import function` are replaced too.
        """
        module_name, _, attribute = path.partition(":")
        class_name, _, name = attribute.rpartition(".")
        imported_before = module_name in sys.modules

        @self.when_imported(module_name)
        def wrap_now(module: ModuleType) -> None:
            owner = getattr(module, class_name, None) if class_name else module
            if not hasattr(owner, name):
                return
            original = getattr(owner, name)
            replacement = self.wrap(owner, name, wrapper)
            if not class_name:
                holders = (
                    self._all_holders() if imported_before else _holders_of_callables([module])
                )
                for copy in _copies_of(original):
                    for holder, key in holders.get(id(copy), ()):
                        if vars(holder).get(key) is copy:
                            self.set(holder, key, replacement)
            elif isinstance(original, FunctionType):
                self._rebind(module, name, original, replacement)

    def _all_holders(self) -> _Holders:
        """Thousands of modules may be loaded, so they are indexed once for many patches."""
        if self._indexed_modules != len(sys.modules):
            self._indexed_modules = len(sys.modules)
            self._holders = _holders_of_callables(list(sys.modules.values()))
        return self._holders

    def _rebind(self, module: ModuleType, name: str, original: Any, replacement: Any) -> None:
        """A package may export the methods of one shared object as its functions."""
        for holder in {module, sys.modules[module.__name__.partition(".")[0]]}:
            bound = vars(holder).get(name)
            if type(bound) is MethodType and bound.__func__ in _copies_of(original):
                self.set(holder, name, MethodType(replacement, bound.__self__))


def _copies_of(original: Any) -> list[Any]:
    """A module imported during an earlier run holds that run's replacement."""
    return [original, *(stale for stale, wrapped in _originals.items() if wrapped is original)]


def _holders_of_callables(modules: list[Any]) -> _Holders:
    holders: _Holders = {}
    for module in modules:
        for name, value in list(vars(module).items()) if isinstance(module, ModuleType) else ():
            if callable(value):
                holders.setdefault(id(value), []).append((module, name))
    return holders
