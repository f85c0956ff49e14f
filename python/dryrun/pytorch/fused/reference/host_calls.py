"""Serves the calls that the device cannot give to a CPU kernel as they are."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from dryrun.pytorch.fused import dtypes
from dryrun.pytorch.fused.reference import registry

_WIDER = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.complex32: torch.complex64,
    torch.float8_e4m3fn: torch.float32,
    torch.float8_e5m2: torch.float32,
    torch.uint16: torch.int32,
    torch.uint32: torch.int64,
}


def run(name: str, overload: str, arguments: list[Any], device: int) -> Any:
    """Returns the results, or why there are none. The tensors are the host's."""
    operator, names, dtype_names = _find_operator(name, overload)
    named = dict(zip(names, arguments, strict=True))
    try:
        for key in dtype_names:
            if named[key] is not None:
                named[key] = getattr(torch, dtypes.name_of(named[key]))
        with registry.drawing_from(device):
            results = _implementation(operator)(**named)
    except IndexError:
        # An index out of range stops a card too.
        raise
    except (RuntimeError, TypeError, ValueError, AssertionError) as error:
        return str(error).partition("\n")[0].removesuffix(".")[:300] + "."
    count = len(operator._schema.returns)
    if count <= 1:
        return [results][:count]
    return [*results, *[None] * (count - len(results))]


@functools.cache
def _find_operator(name: str, overload: str) -> tuple[Any, list[str], list[str]]:
    namespace, _, short = name.partition("::")
    operator = getattr(getattr(getattr(torch.ops, namespace), short), overload or "default")
    arguments = operator._schema.arguments
    dtype_names = [each.name for each in arguments if "ScalarType" in str(each.real_type)]
    return operator, [each.name for each in arguments], dtype_names


def _implementation(operator: Any) -> Callable[..., Any]:
    if reference := registry.find(operator._schema):
        return reference
    has_kernel = torch._C._dispatch_has_computed_kernel_for_dispatch_key(operator.name(), "CPU")
    if operator.namespace != "aten":
        if not has_kernel:
            raise NotImplementedError("It has no CPU kernel and no reference")
        return functools.partial(_call, operator, operator)
    from torch._decomp import decomposition_table

    kernel = operator if has_kernel else decomposition_table.get(operator)
    if kernel is None:
        raise NotImplementedError("It has no CPU kernel and no reference")
    return functools.partial(_call_widened, kernel, operator)


def _call(kernel: Any, operator: Any, /, **named: Any) -> Any:
    declared = operator._schema.arguments
    positional = [named.pop(each.name) for each in declared if not each.kwarg_only]
    if torch.Tag.nondeterministic_seeded not in operator.tags or named.get("generator"):
        return kernel(*positional, **named)
    # The kernel draws from the host's generator, whose own sequence must stay as it is.
    before = torch.default_generator.get_state()
    torch.default_generator.set_state(registry.generator().get_state())
    try:
        return kernel(*positional, **named)
    finally:
        torch.default_generator.set_state(before)


def _call_widened(kernel: Any, operator: Any, /, **named: Any) -> Any:
    """For dtypes, and mixtures of them, that a card takes and the CPU does not."""
    written = {
        each.name
        for each in operator._schema.arguments
        if each.alias_info is not None and each.alias_info.is_write
    }
    if operator._schema.name == "aten::native_batch_norm":
        written |= {"running_mean", "running_var"}
    failure: Exception | None = None
    for widen in (_widened, _as_double):
        copies = {key: tree_map_only(Tensor, widen, value) for key, value in named.items()}
        for key in ("dtype", "out_dtype"):
            if copies.get(key) in _WIDER:
                copies[key] = _WIDER[copies[key]]
        if "half_to_float" in copies:
            copies["half_to_float"] = False
        if copies.get("input_dtype") in _WIDER:
            copies["input_dtype"] = torch.float32
        try:
            results = _call(kernel, operator, **copies)
        except RuntimeError as error:
            failure = failure or error
            continue
        for key in written:
            for target, copy in zip(_listed(named[key]), _listed(copies[key]), strict=True):
                if target is not None and copy is not target:
                    target.copy_(copy)
        return results
    assert failure is not None
    raise failure


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _widened(tensor: Tensor) -> Tensor:
    # Always a copy: a card also takes arguments that overlap, and the CPU does not.
    return tensor.to(_WIDER.get(tensor.dtype, tensor.dtype), copy=True)


def _as_double(tensor: Tensor) -> Tensor:
    """Indices stay integers."""
    if tensor.dtype in (torch.int32, torch.int64):
        return tensor.to(torch.int64, copy=True)
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64, copy=True)
