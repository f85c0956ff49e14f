"""Turns one test method into a test for each dtype and format."""

import inspect
import itertools
from collections.abc import Callable
from typing import Any

import torch

from dryrun.pytorch import unsimulated

__getattr__ = unsimulated.other_names(__name__)


def _marking(kind: str, values: tuple[Any, ...]) -> Callable[[Any], Any]:
    if not values:
        raise RuntimeError(f"No {kind} given")

    def mark(test: Any) -> Any:
        setattr(test, kind, values)
        return test

    return mark


def Dtypes(*args: torch.dtype) -> Callable[[Any], Any]:
    if not all(isinstance(dtype, torch.dtype) for dtype in args):
        raise RuntimeError(f"Unknown dtype in {args}")
    return _marking("dtypes", args)


def Formats(*args: int) -> Callable[[Any], Any]:
    return _marking("formats", args)


def _variant(test: Any, chosen: dict[str, Any]) -> Callable[[Any], Any]:
    """A value goes to the parameter whose name contains its kind, such as npu_format."""
    offered = {"device": "npu", **chosen}
    arguments = {
        parameter: value
        for parameter in inspect.signature(test).parameters
        for kind, value in offered.items()
        if kind in parameter
    }

    def run(self: Any) -> Any:
        return test(self, **arguments)

    # Keeps the marks of unittest and pytest, and hides the parameters from pytest's fixtures.
    vars(run).update((key, mark) for key, mark in vars(test).items() if key != "__wrapped__")
    return run


def instantiate_tests(arg: type, **_: Any) -> type:
    for name, test in list(vars(arg).items()):
        kinds = [kind for kind in ("dtype", "format") if hasattr(test, f"{kind}s")]
        if kinds:
            delattr(arg, name)
            for values in itertools.product(*(getattr(test, f"{kind}s") for kind in kinds)):
                suffix = "".join(f"_{value}".replace("torch.", "") for value in values)
                setattr(arg, name + suffix, _variant(test, dict(zip(kinds, values, strict=True))))
    return arg
