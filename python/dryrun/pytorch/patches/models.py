"""Follows the calls of outermost modules, for their inputs, their KV caches and inference's steps.

A global hook would slow every module and change what Dynamo traces. So ours is in place only
between calls: the module that meets it takes it away, and puts it back when it returns.
"""

import contextlib
import itertools
import re
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from dryrun import runs, steps
from dryrun.patching import ACCURACY, SPEED, Hook, Wrap, Wrapper
from dryrun.pytorch import native

# What models call a KV cache that they keep, and one that is an argument or a result.
_KEPT_CACHE = re.compile(r"past_key_values?|cache_params|(k|v|kv|key|value)_caches?|cache_[kv]")
_CACHE = re.compile(f"cache|{_KEPT_CACHE.pattern}")
_MOST_INPUTS_SHOWN = 3
_DEEPEST_NESTING = 5


class _Watch:
    def __init__(self) -> None:
        self._on = False
        self._hook: RemovableHandle | None = None
        # For each model, which of its modules keep a cache, and under what name.
        self._own_caches: weakref.WeakKeyDictionary[Any, list[tuple[str, str]]] = (
            weakref.WeakKeyDictionary()
        )
        self._spent_hooks: list[RemovableHandle] = []
        self._caches_seen: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    @property
    def is_between_calls(self) -> bool:
        return self._hook is not None

    def start(self) -> None:
        self._on = True
        self._resume()

    def stop(self) -> None:
        self._on = False
        self._pause()
        self._remove_spent_hooks()

    def _remove_spent_hooks(self) -> None:
        while self._spent_hooks:
            self._spent_hooks.pop().remove()

    def _resume(self) -> None:
        if self._on and self._hook is None:
            self._hook = register_module_forward_pre_hook(self._enter)

    def _pause(self) -> None:
        hook, self._hook = self._hook, None
        if hook is not None:
            hook.remove()

    def _enter(self, module: torch.nn.Module, _args: Any) -> None:
        if torch.compiler.is_compiling() or torch._C._get_tracing_state() or not self._on:
            return
        # This layer leaves its fused path if it has a hook.
        if isinstance(module, torch.nn.TransformerEncoderLayer):
            return
        self._remove_spent_hooks()
        # Checkpointing calls layers again during backward. A loss or a transform has no weights.
        is_model = (
            torch._C._current_graph_task_id() == -1 and next(module.parameters(), None) is not None
        )
        if is_model:
            steps.before_call(module)

        def leave(_module: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
            # After an error PyTorch is iterating over the hooks, and only the last may go.
            if result is not None or list(module._forward_hooks)[-1] == hook.id:
                hook.remove()
            else:
                self._spent_hooks.append(hook)
            self._resume()
            if is_model and result is not None and runs.active():
                self._record(module, args, kwargs, result)

        # A scripted module's own method refuses.
        hook = torch.nn.Module.register_forward_hook(
            module, leave, with_kwargs=True, always_call=True
        )
        self._pause()

    def _record(self, model: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        inputs = list(_inputs("", [*args, kwargs], _DEEPEST_NESTING))
        tensors = (*itertools.islice(model.parameters(), 1), *(tensor for _, tensor in inputs))
        if not any(tensor.device.type == native.device_type for tensor in tensors):
            return
        given, own = _caches_in(kwargs), self._caches_kept_by(model)
        # In training the same keys and values are activations.
        if not torch.is_grad_enabled():
            for tensor in _tensors_in([*given, *own, *_caches_in(result)]):
                native.module.tag(tensor, native.module.Category.KV_CACHE)
        # Single tokens after a prompt are no news.
        if inputs and not any(self._is_continued(cache) for cache in given):
            shown = [f"{name} {list(each.shape)}".lstrip() for name, each in inputs]
            runs.current().simulator.record_inputs(
                _name_of(model),
                ", ".join(shown[:_MOST_INPUTS_SHOWN]),
                sum(tensor.numel() for _, tensor in inputs),
            )
        for cache in (*given, *_caches_in(result)):
            with contextlib.suppress(TypeError):
                self._caches_seen[id(cache)] = cache
        steps.after_call(model, generates=bool(given or own))

    def _is_continued(self, cache: Any) -> bool:
        return isinstance(cache, tuple | list) or id(cache) in self._caches_seen

    def _caches_kept_by(self, model: Any) -> list[Any]:
        if type(model).__hash__ is None:
            return []
        if model not in self._own_caches:
            self._own_caches[model] = [
                (path, name)
                for path, module in model.named_modules()
                for name in (*vars(module), *dict(module.named_buffers(recurse=False)))
                if _KEPT_CACHE.fullmatch(name)
            ]
        places = self._own_caches[model]
        caches = (getattr(model.get_submodule(path), name, None) for path, name in places)
        return [cache for cache in caches if cache is not None]


def _name_of(model: Any) -> str:
    """A wrapper for distribution or compilation goes by the name of what it wraps."""
    children = list(itertools.islice(model.named_children(), 2))
    if len(children) == 1 and children[0][0] in ("module", "_orig_mod", "_fsdp_wrapped_module"):
        return _name_of(children[0][1])
    return type(model).__name__


def _inputs(name: str, value: Any, depth: int) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        if not value.is_nested and value.dim() > 0:
            yield name, value
    elif depth and isinstance(value, Mapping):
        for key, item in value.items():
            if not _CACHE.fullmatch(str(key)):
                yield from _inputs(str(key), item, depth - 1)
    elif depth and isinstance(value, tuple | list):
        for item in value:
            yield from _inputs(name, item, depth - 1)


def _caches_in(fields: Any) -> list[Any]:
    items = fields.items() if isinstance(fields, Mapping) else ()
    return [item for key, item in items if item is not None and _CACHE.fullmatch(str(key))]


def _tensors_in(values: list[Any]) -> Iterator[torch.Tensor]:
    """It runs for every token, and a cache is usually both an argument and a result."""
    for _ in range(_DEEPEST_NESTING + 2):
        level, values = {id(value): value for value in values}, []
        for value in level.values():
            if isinstance(value, torch.Tensor):
                yield value
            elif isinstance(value, tuple | list):
                values += value
            else:
                fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
                values += fields.values()


_watch = _Watch()


def _start(run: runs.Run, _module: Any) -> None:
    _watch.start()
    run.cleanup.callback(_watch.stop)


def _yield_to_dynamo(original: Wrapper, /, *args: Any) -> Any:
    """A compiled function that calls modules would trace the hook, and guard on it."""
    if _watch.is_between_calls:
        _watch.stop()
        runs.current().note(
            "models_unwatched",
            "From the first compiled function on, the models' inputs, KV cache and calls were not "
            "followed. Inference then has steps only where it calls dryrun.step().",
        )
    return original(*args)


def _has_global_hook(original: Wrapper) -> Any:
    """torch.compile warns of global hooks, and ours is none of the user's doing."""
    if not _watch.is_between_calls:
        return original()
    _watch.stop()
    try:
        return original()
    finally:
        _watch.start()


def _make_optimizer(original: Wrapper, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
    original(optimizer, *args, **kwargs)
    if not torch.compiler.is_compiling():
        steps.optimizer_made(optimizer)


PATCHES = [
    Hook(ACCURACY, "torch.nn.modules.module", _start),
    Hook(ACCURACY, "torch._C:_current_graph_task_id"),
    Wrap(
        ACCURACY,
        "torch._dynamo.callback:CompilationCallbackHandler.run_start_callbacks",
        _yield_to_dynamo,
    ),
    Wrap(SPEED, "torch.nn.modules.module:_has_any_global_hook", _has_global_hook, copies=False),
    Wrap(ACCURACY, "torch.optim:Optimizer.__init__", _make_optimizer),
]
