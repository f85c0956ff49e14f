"""Changes to PyTorch that every virtual card needs, and those that torch_npu itself makes."""

import sys
from pathlib import Path
from typing import Any

import torch

from dryrun import runs
from dryrun.patching import (
    ACCURACY,
    SPEED,
    Add,
    Hook,
    Wrap,
    Wrapper,
)
from dryrun.pytorch import compat, formats, native

_TORCH = f"{Path(torch.__file__).parent}/"


def _truncated_normal(
    original: Wrapper,
    tensor: torch.Tensor,
    mean: float,
    std: float,
    a: float,
    b: float,
    generator: Any = None,
) -> Any:
    """Rejection sampling would never end on a card, where any of a large mask is guessed true.

    On the host it would touch every page of a weight that is initialised by a pattern.
    """
    if tensor.device.type != native.device_type and not native.module.initialises_lazily(tensor):
        return original(tensor, mean, std, a, b, generator=generator)
    with torch.no_grad():
        return tensor.normal_(mean, std, generator=generator).clamp_(a, b)


def _storage_to_host(original: Wrapper, storage: Any) -> Any:
    """A bare storage skips the host allocator that keeps large copies from taking memory."""
    if storage.device.type != native.device_type:
        return original(storage)
    return (
        torch.empty(storage.nbytes(), dtype=torch.uint8, device="cpu")
        .untyped_storage()
        .copy_(storage)
    )


# Pickling reaches a storage through its bare address, which on a virtual card leads nowhere.
def _write_storage(original: Wrapper, storage: Any, /, *args: Any) -> Any:
    return original(storage.cpu(), *args)


def _read_storage(original: Wrapper, storage: Any, /, *args: Any) -> Any:
    if storage.device.type != native.device_type:
        return original(storage, *args)
    return storage.copy_(original(torch.UntypedStorage(storage.nbytes()), *args))


def _adopt(name: str) -> None:
    """A user's kernel may call a real card's libraries, so its fake kernel must come first."""
    kernel = torch._library.simple_registry.singleton.find(name).fake_impl.kernel
    definitions = torch._library.custom_ops.OPDEFS
    # custom_op registers a placeholder until the user gives a fake kernel.
    is_placeholder = name in definitions and definitions[name]._abstract_fn is None
    if kernel is not None and not is_placeholder and not kernel.source.startswith(_TORCH):
        native.module.adopt_operator(name)


def _register_fake(original: Wrapper, holder: Any, /, *args: Any, **kwargs: Any) -> Any:
    handle = original(holder, *args, **kwargs)
    if not sys._getframe(3).f_code.co_filename.endswith("custom_ops.py"):
        _adopt(holder.qualname)
    return handle


def _describe(original: Wrapper, definition: Any, function: Wrapper) -> Any:
    result = original(definition, function)
    _adopt(definition._qualname)
    return result


def _adopt_earlier_operators(_run: runs.Run, registry: Any) -> None:
    for name in list(registry):
        _adopt(name)


def _let_libraries_look_again(run: runs.Run, _torch: Any) -> None:
    _forget_detected_devices()
    run.cleanup.callback(_forget_detected_devices)


def _forget_detected_devices() -> None:
    """Libraries remember whether they found a card."""
    for name in ("transformers.utils.import_utils", "accelerate.utils.imports"):
        for attribute, probe in vars(sys.modules.get(name, sys)).items():
            if attribute.startswith("is_") and hasattr(probe, "cache_clear"):
                probe.cache_clear()


def _move(original: Wrapper, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    device = torch._C._nn._parse_to(*args, **kwargs)[0]
    if device is not None and device.type == "npu":
        formats.convert_weights(module, device)
    return original(module, *args, **kwargs)


def _move_to_npu(module: torch.nn.Module, device: Any = None) -> Any:
    return module.to(torch.device("npu", torch.npu._get_device_index(device)))


def _copy_tensor(original: Wrapper, tensor: torch.Tensor, memo: dict[Any, Any]) -> Any:
    """A format belongs to a storage, so PyTorch is given the storage's copy ready made."""
    if formats.has_own_format(tensor) and id(tensor) not in memo:
        whole = tensor if tensor._base is None else tensor._base
        storage, copies = tensor.untyped_storage(), memo.setdefault("torch", {})
        if storage._cdata not in copies and whole.is_contiguous() and not whole.storage_offset():
            copied = formats.copy_with_format(whole).untyped_storage()
            if copied.nbytes() == storage.nbytes():
                copies[storage._cdata] = copied
    return original(tensor, memo)


def _copy_parameter(original: Wrapper, parameter: Any, memo: dict[Any, Any]) -> Any:
    if formats.has_own_format(parameter) and id(parameter) not in memo:
        copied = formats.copy_with_format(parameter)
        memo[id(parameter)] = type(parameter)(copied, parameter.requires_grad)
    return original(parameter, memo)


def _foreach_devices(original: Wrapper) -> list[str]:
    has_kernels = runs.current().profile.chip not in ("910", "310p")
    return [name for name in original() if has_kernels or name != "npu"]


def _ask_to_fill(original: Wrapper, asked: bool) -> None:
    original(asked)
    native.module.ask_to_fill_new_memory(asked)


def _with_long_targets(original: Wrapper, /, *args: Any) -> Any:
    """These Meta kernels refuse narrow targets. Whether a card does is for its record to say."""

    def is_narrow(value: Any) -> bool:
        is_meta = isinstance(value, torch.Tensor) and value.is_meta
        return is_meta and value.dtype in (torch.int32, torch.uint8)

    return original(*(each.long() if is_narrow(each) else each for each in args))


def _scatter_by_int32(
    original: Wrapper, name: str, tensor: Any, index: Any, /, *args: Any, **kwargs: Any
) -> None:
    original(name, tensor, compat.widen_index(index), *args, **kwargs)


PATCHES = [
    Wrap(
        ACCURACY,
        "torch._meta_registrations:scatter_gather_dtype_check",
        _scatter_by_int32,
        releases="<2.8",
        when=runs.on_npu,
    ),
    *(
        Wrap(ACCURACY, target, _with_long_targets, copies=False)
        for target in (
            "torch._decomp.decompositions:_nll_loss_forward",
            "torch._decomp.decompositions:_nll_loss_backward",
        )
    ),
    Wrap(
        ACCURACY,
        "torch._C:_set_deterministic_fill_uninitialized_memory",
        _ask_to_fill,
        copies=False,
    ),
    Wrap(ACCURACY, "torch.nn.init:_no_grad_trunc_normal_", _truncated_normal, copies=False),
    Wrap(SPEED, "torch:UntypedStorage.cpu", _storage_to_host),
    Wrap(ACCURACY, "torch:UntypedStorage._write_file", _write_storage),
    Wrap(ACCURACY, "torch:UntypedStorage._set_from_file", _read_storage),
    Wrap(ACCURACY, "torch._library.fake_impl:FakeImplHolder.register", _register_fake),
    Wrap(ACCURACY, "torch._library.custom_ops:CustomOpDef.register_fake", _describe),
    Hook(ACCURACY, "torch._library.simple_registry:singleton._data", _adopt_earlier_operators),
    Hook(ACCURACY, "torch", _let_libraries_look_again),
    Wrap(ACCURACY, "torch.nn:Module.to", _move, when=runs.on_npu),
    Wrap(ACCURACY, "torch:Tensor.__deepcopy__", _copy_tensor, copies=False, when=runs.on_npu),
    Wrap(
        ACCURACY, "torch.nn:Parameter.__deepcopy__", _copy_parameter, copies=False, when=runs.on_npu
    ),
    Add(ACCURACY, "torch.nn:Module.npu", _move_to_npu, when=runs.on_npu),
    Wrap(
        ACCURACY,
        "torch.optim.optimizer:_get_foreach_kernels_supported_devices",
        _foreach_devices,
        copies=False,
        when=runs.on_npu,
    ),
]
