"""Changes to PyTorch that every virtual card needs, and those that torch_npu itself makes."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from dryrun import session
from dryrun.patches import compiler, cuda, distributed, transfer
from dryrun.patches.patcher import Patcher
from dryrun.pytorch import formats, native

_Function = Callable[..., Any]
_TORCH = f"{Path(torch.__file__).parent}/"


def apply(patcher: Patcher, outermost: bool) -> None:
    run = patcher.run
    if outermost:
        patcher.wrap(torch.nn.init, "_no_grad_trunc_normal_", _truncated_normal)
        patcher.wrap(torch.UntypedStorage, "cpu", _storage_to_host)
        patcher.wrap(torch.UntypedStorage, "_write_file", _write_storage)
        patcher.wrap(torch.UntypedStorage, "_set_from_file", _read_storage)
        _adopt_described_operators(patcher)
        compiler.record(patcher)
        distributed.apply(patcher)
        _forget_detected_devices()
        run.cleanup.callback(_forget_detected_devices)
        if run.profile.device_type == "cuda":
            cuda.stand_in(patcher)
        else:
            _follow_torch_npu(patcher)
    if transfer.is_wanted(run):
        transfer.apply(run)


def _truncated_normal(
    original: _Function,
    tensor: torch.Tensor,
    mean: float,
    std: float,
    a: float,
    b: float,
    generator: Any = None,
) -> Any:
    """Rejection sampling would touch every page of a weight that is initialised by a pattern."""
    if not native.module.initialises_lazily(tensor):
        return original(tensor, mean, std, a, b, generator=generator)
    with torch.no_grad():
        return tensor.normal_(mean, std, generator=generator).clamp_(a, b)


def _storage_to_host(original: _Function, storage: Any) -> Any:
    """A bare storage skips the host allocator that keeps large copies from taking memory."""
    if storage.device.type != native.device_type:
        return original(storage)
    return (
        torch.empty(storage.nbytes(), dtype=torch.uint8, device="cpu")
        .untyped_storage()
        .copy_(storage)
    )


# Pickling reaches a storage through its bare address, which on a virtual card leads nowhere.
def _write_storage(original: _Function, storage: Any, /, *args: Any) -> Any:
    return original(storage.cpu(), *args)


def _read_storage(original: _Function, storage: Any, /, *args: Any) -> Any:
    if storage.device.type != native.device_type:
        return original(storage, *args)
    return storage.copy_(original(torch.UntypedStorage(storage.nbytes()), *args))


def _adopt_described_operators(patcher: Patcher) -> None:
    """A user's kernel may call a real card's libraries, so the fake kernel must come first."""

    registry = torch._library.simple_registry.singleton
    definitions = torch._library.custom_ops.OPDEFS

    def adopt(name: str) -> None:
        kernel = registry.find(name).fake_impl.kernel
        # custom_op registers a placeholder until the user gives a fake kernel.
        is_placeholder = name in definitions and definitions[name]._abstract_fn is None
        if kernel is not None and not is_placeholder and not kernel.source.startswith(_TORCH):
            native.module.adopt_operator(name)

    def register(original: _Function, holder: Any, /, *args: Any, **kwargs: Any) -> Any:
        handle = original(holder, *args, **kwargs)
        if not sys._getframe(3).f_code.co_filename.endswith("custom_ops.py"):
            adopt(holder.qualname)
        return handle

    def describe(original: _Function, definition: Any, function: _Function) -> Any:
        result = original(definition, function)
        adopt(definition._qualname)
        return result

    patcher.wrap(torch._library.fake_impl.FakeImplHolder, "register", register)
    patcher.wrap(torch._library.custom_ops.CustomOpDef, "register_fake", describe)
    for name in list(registry._data):
        adopt(name)


def _forget_detected_devices() -> None:
    """Libraries remember whether they found a card."""
    for name in ("transformers.utils.import_utils", "accelerate.utils.imports"):
        for attribute, probe in vars(sys.modules.get(name, sys)).items():
            if attribute.startswith("is_") and hasattr(probe, "cache_clear"):
                probe.cache_clear()


def _follow_torch_npu(patcher: Patcher) -> None:
    def move(original: _Function, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        device = torch._C._nn._parse_to(*args, **kwargs)[0]
        if device is not None and device.type == "npu":
            formats.convert_weights(module, device)
        return original(module, *args, **kwargs)

    def move_to_npu(module: torch.nn.Module, device: Any = None) -> Any:
        return module.to(torch.device("npu", torch.npu._get_device_index(device)))

    def foreach_devices(original: _Function) -> list[str]:
        # The first generation, which also lacks fused attention, has no foreach kernels.
        has_kernels = session.current().profile.fused_attention
        return [name for name in original() if has_kernels or name != "npu"]

    patcher.wrap(torch.nn.Module, "to", move)
    patcher.set(torch.nn.Module, "npu", move_to_npu)
    optimizers = sys.modules["torch.optim.optimizer"]
    patcher.wrap(optimizers, "_get_foreach_kernels_supported_devices", foreach_devices)
