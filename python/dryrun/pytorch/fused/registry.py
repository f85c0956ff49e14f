"""Defines, under torch.ops.npu, every operator whose record has a schema."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from dryrun import _core, messages
from dryrun.pytorch import native

_Shapes = TypeVar("_Shapes", bound=Callable[..., Any])

SHAPES: dict[str, Callable[..., Any]] = {}
_libraries: list[torch.library.Library] = []


def shapes(*names: str) -> Callable[[_Shapes], _Shapes]:
    """The decorated function gets meta tensors, and returns ones shaped as the outputs.

    A name with no overload covers all of them. An operator with no such function returns one tensor
    like its first argument.
    """

    def add(function: _Shapes) -> _Shapes:
        SHAPES.update(dict.fromkeys(names, function))
        return function

    return add


def like(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    return tensor.new_empty(tensor.shape, dtype=dtype)


def _like_first(first: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return like(first)


@functools.cache
def records() -> list[Any]:
    catalogue = messages.Catalogue.FromString(_core.built_in_records())
    return [record for record in catalogue.record if record.schema]


def install() -> None:
    library = torch.library.Library("npu", "FRAGMENT")
    _libraries.append(library)
    for record in records():
        for schema in record.schema:
            name = schema.partition("(")[0]
            library.define(schema)
            library.impl(name, SHAPES.get(name, SHAPES.get(record.name, _like_first)), "Meta")
            native.module.install_fused_operator(f"npu::{name}")
    for record in records():
        if (wiring := record.derivative).backward:
            native.module.install_derivative(
                f"npu::{record.name}",
                f"npu::{wiring.backward}",
                wiring.gradients.split(),
                wiring.outputs.split(),
                wiring.output_gradients.split(),
            )
