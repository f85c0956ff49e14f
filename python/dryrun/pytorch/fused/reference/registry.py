"""Which function is an operator's reference, and what references share."""

import contextlib
import contextvars
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from dryrun.pytorch import native

_Reference = TypeVar("_Reference", bound=Callable[..., Any])


class _Entry(NamedTuple):
    function: Callable[..., Any]
    parameters: frozenset[str]
    ignored: frozenset[str]
    renames: Mapping[str, str]


# By qualified name.
_REFERENCES: dict[str, _Entry] = {}
# These choose among a card's kernels, and leave the mathematics alone.
_TUNING = "inner_precise gen_mask_parallel sync tuning_config"

_device = contextvars.ContextVar("device", default=0)


def reference(
    *names: str, ignores: str = "", renames: Mapping[str, str] | None = None
) -> Callable[[_Reference], _Reference]:
    """The decorated function computes the operators `names`, of the namespace npu unless named.

    It gets, as host tensors, the arguments of the schema that it has parameters for, perhaps under
    `renames`. `self` is called `x` where that name is free. Any other argument that is not among
    `ignores` must have its default, or the call counts as having no reference. The results are cast
    to the card's dtypes, and None leaves one unknown.
    """

    def add(function: _Reference) -> _Reference:
        parameters = frozenset(inspect.signature(function).parameters)
        entry = _Entry(
            function, parameters, frozenset(f"{ignores} {_TUNING}".split()), renames or {}
        )
        _REFERENCES.update((name if "::" in name else f"npu::{name}", entry) for name in names)
        return function

    return add


def replaced_cpu_kernels() -> list[str]:
    return [name.removeprefix("aten::") for name in _REFERENCES if name.startswith("aten::")]


def find(schema: Any) -> Callable[..., Any] | None:
    if schema.name not in _REFERENCES:
        return None
    function, parameters, ignored, renames = _REFERENCES[schema.name]

    def call(**named: Any) -> Any:
        taken = {}
        for key, value in named.items():
            parameter = "x" if key == "self" and "x" not in named else renames.get(key, key)
            if parameter in parameters:
                taken[parameter] = value
            elif value is not None and key not in ignored and not _is_default(schema, key, value):
                raise NotImplementedError(f"Its reference does not take {key}")
        return function(**taken)

    return call


def _is_default(schema: Any, name: str, value: Any) -> bool:
    if isinstance(value, Tensor):
        return bool(value.numel() == 0)
    default = next(each.default_value for each in schema.arguments if each.name == name)
    return bool(value in ([], default))


def require(holds: object, what: str) -> None:
    if not holds:
        raise NotImplementedError(f"Its reference does not cover {what}")


@contextlib.contextmanager
def drawing_from(device: int) -> Iterator[None]:
    token = _device.set(device)
    try:
        yield
    finally:
        _device.reset(token)


def generator() -> torch.Generator:
    """For one draw. It follows the seed of the card that runs the operator."""
    return native.module.next_host_generator(_device.get())


def wide(tensor: Tensor) -> Tensor:
    """Fused kernels work in float32, and round once at the end."""
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def gradients(
    function: Callable[..., Tensor], inputs: Sequence[Tensor | None], output_gradient: Tensor
) -> list[Tensor | None]:
    """Of `function(*inputs)`, one for each input that is not None."""
    leaves = [None if each is None else wide(each).detach().requires_grad_() for each in inputs]
    # The program's own hooks, for checkpointing or offloading, must not see these tensors.
    unhooked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with torch.enable_grad(), unhooked:
        output = function(*leaves)
        given = [each for each in leaves if each is not None]
        weights = output_gradient.to(output.dtype).reshape(output.shape)
        found = iter(torch.autograd.grad(output, given, weights, materialize_grads=True))
    return [None if each is None else next(found) for each in leaves]
