"""Defines, under torch.ops.npu or torch.ops.atb, every operator whose record has a schema.

A function that is registered here gets every argument, with the schema's defaults filled in. A name
with no overload covers all of them, except for `composed`.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from dryrun import _core, messages
from dryrun.pytorch import native

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Table = dict[str, Callable[..., Any]]

SHAPES: _Table = {}
_COMPOSED: _Table = {}
_AROUND: _Table = {}
_libraries: dict[str, torch.library.Library] = {}


def _adding(table: _Table, names: tuple[str, ...]) -> Callable[[_Function], _Function]:
    def add(function: _Function) -> _Function:
        table.update(dict.fromkeys(names, function))
        return function

    return add


def shapes(*names: str) -> Callable[[_Function], _Function]:
    """The decorated function gets meta tensors, and returns ones shaped as the outputs.

    None is needed for an operator that returns only arguments, or one tensor like its first.
    """
    return _adding(SHAPES, names)


def composed(*names: str) -> Callable[[_Function], _Function]:
    """The decorated function is the operator, and only calls others."""
    return _adding(_COMPOSED, names)


def around(*names: str) -> Callable[[_Function], _Function]:
    """The decorated function does what torch_npu does on the host, before and after the kernel.

    It gets a function that launches the kernel, and then all arguments by name. While
    torch.compile traces, the tensors are on the meta device.
    """
    return _adding(_AROUND, names)


def like(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    return tensor.new_empty(tensor.shape, dtype=dtype)


def is_transposed(matrix: torch.Tensor) -> bool:
    return bool(matrix.stride(-2) == 1 and matrix.stride(-1) == matrix.shape[-2])


@functools.cache
def records() -> list[Any]:
    catalogue = messages.Catalogue.FromString(_core.built_in_records())
    return [record for record in catalogue.record if record.schema]


class _Overload:
    def __init__(self, namespace: str, name: str) -> None:
        self._namespace, self._name = namespace, name

    def find(self, table: _Table) -> Callable[..., Any] | None:
        return table.get(self._name, table.get(self._name.partition(".")[0]))

    @functools.cached_property
    def _operator(self) -> Any:
        name, _, overload = self._name.partition(".")
        return getattr(getattr(getattr(torch.ops, self._namespace), name), overload or "default")

    @functools.cached_property
    def _defaults(self) -> dict[str, Any]:
        return {each.name: each.default_value for each in self._operator._schema.arguments}

    def _named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return {**self._defaults, **dict(zip(self._defaults, args, strict=False)), **kwargs}

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        named = self._named(args, kwargs)
        declared = self._operator._schema.arguments
        return function(
            *[named.pop(each.name) for each in declared if not each.kwarg_only], **named
        )

    def describe(self, /, *args: Any, **kwargs: Any) -> Any:
        schema = self._operator._schema
        if all(result.alias_info for result in schema.returns):
            named = self._named(args, kwargs)
            written = [named[each.name] for each in schema.arguments if each.alias_info]
            return (
                tuple(written)
                if len(schema.returns) > 1
                else written[0]
                if schema.returns
                else None
            )
        function = self.find(SHAPES)
        return self.call(function, *args, **kwargs) if function else like(args[0])

    def surround(self, step: Callable[..., Any], keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        below = keys & torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
        launch = functools.partial(self._operator.redispatch, below, *args, **kwargs)
        return step(launch, **self._named(args, kwargs))


def _define(schema: str) -> None:
    namespace, _, name = schema.partition("(")[0].rpartition("::")
    namespace = namespace or "npu"
    library, overload = _libraries[namespace], _Overload(namespace, name)
    library.define(schema.removeprefix(f"{namespace}::"))
    if parts := _COMPOSED.get(name):
        library.impl(name, functools.partial(overload.call, parts), "CompositeImplicitAutograd")
        return
    library.impl(name, overload.describe, "Meta")
    native.module.install_fused_operator(f"{namespace}::{name}")
    if step := overload.find(_AROUND):
        kernel = functools.partial(overload.surround, step)
        library.impl(name, kernel, "BackendSelect", with_keyset=True)


def install() -> None:
    _libraries.update({name: torch.library.Library(name, "FRAGMENT") for name in ("npu", "atb")})
    for record in records():
        for schema in record.schema:
            _define(schema)
    for record in records():
        if (wiring := record.derivative).backward:
            native.module.install_derivative(
                f"npu::{record.name}",
                f"npu::{wiring.backward}",
                wiring.gradients.split(),
                wiring.outputs.split(),
                wiring.output_gradients.split(),
            )
