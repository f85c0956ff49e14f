"""Collects the fused operators, and defines them under torch.ops.npu."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from dryrun.pytorch import native

_Shapes = TypeVar("_Shapes", bound=Callable[..., Any])

_operators: list[tuple[str, Callable[..., Any]]] = []
_derivatives: list[tuple[str, str, list[str], dict[str, int]]] = []
_libraries: list[torch.library.Library] = []


def operator(*schemas: str) -> Callable[[_Shapes], _Shapes]:
    """The decorated function gets meta tensors, and returns ones shaped as the outputs."""

    def add(shapes: _Shapes) -> _Shapes:
        _operators.extend((" ".join(schema.split()), shapes) for schema in schemas)
        return shapes

    return add


def derivative(forward: str, backward: str, gradients: str, **outputs: int) -> None:
    """Saves what `backward` takes: forward's arguments by name, and the `outputs` by position."""
    _derivatives.append((f"npu::{forward}", f"npu::{backward}", gradients.split(), outputs))


def optional_tensors(names: str) -> str:
    return ", ".join(f"Tensor? {name}=None" for name in names.split())


def like(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    return tensor.new_empty(tensor.shape, dtype=dtype)


def install() -> None:
    library = torch.library.Library("npu", "FRAGMENT")
    _libraries.append(library)
    for schema, shapes in _operators:
        name = schema.partition("(")[0]
        library.define(schema)
        library.impl(name, shapes, "Meta")
        native.module.install_fused_operator(f"npu::{name}")
    for wiring in _derivatives:
        native.module.install_derivative(*wiring)
