"""Reads a kernel's source to tell which of its arguments it may write through."""

import ast
import builtins
import collections
import functools
from collections.abc import Iterator
from typing import Any

_WRITERS = ("store", "atomic_", "scatter")
# Triton's functions that hand their arguments to code that we cannot read.
_OPAQUE = ("inline_asm", "extern_", "warp_specialize")
_LOCAL = object()


@functools.cache
def written_parameters(kernel: Any) -> frozenset[str]:
    """Errs towards written. A pointer that the kernel loads from memory is not followed."""
    return _written(kernel, ())


def _written(kernel: Any, callers: tuple[Any, ...]) -> frozenset[str]:
    if kernel in callers:
        return frozenset(kernel.arg_names)
    tree = ast.parse(kernel.src)
    sources: dict[str, set[str]] = collections.defaultdict(set)
    reached: set[str] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            for pointer in _written_by(node, kernel, (*callers, kernel)):
                reached.update(_names(pointer))
        for target, value in _assignments(node):
            for name in _names(target):
                sources[name].update(_names(value))
    while more := {source for name in reached for source in sources[name]} - reached:
        reached |= more
    return frozenset(reached.intersection(kernel.arg_names))


def _assignments(node: ast.AST) -> list[tuple[ast.AST, ast.AST]]:
    match node:
        case ast.Assign():
            return [(target, node.value) for target in node.targets]
        case ast.AugAssign() | ast.AnnAssign() | ast.NamedExpr() if node.value:
            return [(node.target, node.value)]
        case ast.For() | ast.comprehension():
            return [(node.target, node.iter)]
    return []


def _names(node: ast.AST) -> Iterator[str]:
    """The variables from which an expression may get an address."""
    match node:
        case ast.Name():
            yield node.id
        case ast.Call(func=ast.Attribute(attr="load")) | ast.Attribute(attr="dtype"):
            pass
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _names(child)


def _written_by(call: ast.Call, kernel: Any, callers: tuple[Any, ...]) -> list[ast.AST]:
    from triton import language

    callee = _resolve(call.func, kernel.fn.__globals__)
    module = getattr(callee, "__module__", None) or ""
    if callee is _LOCAL and isinstance(call.func, ast.Attribute):
        name = call.func.attr
        if name.startswith(_WRITERS):
            return [call.func.value]
        return [] if name == "load" or hasattr(language.tensor, name) else [call]
    if module == "builtins" or module.startswith("triton.language"):
        name = getattr(callee, "__name__", "")
        if name.startswith(_WRITERS) and call.args:
            return [call.args[0]]
        is_writer = any(part in name for part in (*_WRITERS, *_OPAQUE, "_put"))
        return [call] if is_writer else []
    if hasattr(callee, "src") and not any(isinstance(one, ast.Starred) for one in call.args):
        written = _written(callee, callers)
        given = [*zip(callee.arg_names, call.args, strict=False)]
        given += [(keyword.arg, keyword.value) for keyword in call.keywords]
        return [value for name, value in given if name is None or name in written]
    return [call]


def _resolve(node: ast.AST, scope: dict[str, Any]) -> Any:
    if isinstance(node, ast.Name):
        return scope.get(node.id, vars(builtins).get(node.id, _LOCAL))
    if isinstance(node, ast.Attribute):
        return getattr(_resolve(node.value, scope), node.attr, _LOCAL)
    return _LOCAL
