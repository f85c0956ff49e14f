"""Reversible changes to modules, which wait until the program imports them."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import MethodType, ModuleType
from typing import Any, TypeVar

import wrapt

from dryrun.session import Run

_Hook = TypeVar("_Hook", bound=Callable[[ModuleType], None])
_MISSING = object()


class Patcher:
    def __init__(self, run: Run) -> None:
        self.run = run
        self._active = True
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
        def _(module: ModuleType) -> None:
            owner = getattr(module, class_name, None) if class_name else module
            if not hasattr(owner, name):
                return
            original = getattr(owner, name)
            replacement = self.wrap(owner, name, wrapper)
            for holder in list(sys.modules.values()) if imported_before else [module]:
                if isinstance(holder, ModuleType):
                    self._replace_copies(holder, original, replacement)

    def _replace_copies(self, module: ModuleType, original: Any, replacement: Any) -> None:
        for name, value in list(vars(module).items()):
            if value is original:
                self.set(module, name, replacement)
            elif type(value) is MethodType and value.__func__ is original:
                self.set(module, name, MethodType(replacement, value.__self__))
