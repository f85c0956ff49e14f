"""A tensor that goes out through DLPack and comes back shares its storage, values included."""

import weakref
from typing import Any

import torch

from dryrun.patching import ACCURACY, Wrap, Wrapper
from dryrun.pytorch import native

# DLPack carries only an address. These are the storages that were exported, by theirs.
_exported: "weakref.WeakValueDictionary[int, torch.UntypedStorage]" = weakref.WeakValueDictionary()


def _export(original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    capsule = original(*args, **kwargs)
    if args and args[0].device.type == native.device_type:
        storage = args[0].untyped_storage()
        _exported[storage.data_ptr()] = _exported[args[0].data_ptr()] = storage
    return capsule


def _import(original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    tensor = original(*args, **kwargs)
    storage = _exported.get(tensor.untyped_storage().data_ptr())
    if storage is None or storage.device != tensor.device:
        return tensor
    offset = tensor.data_ptr() - storage.data_ptr()
    if not 0 <= offset < storage.nbytes():  # It has been resized since.
        return tensor
    return tensor.set_(storage, offset // tensor.element_size(), tensor.shape, tensor.stride())


PATCHES = [
    Wrap(ACCURACY, "torch._C:_to_dlpack", _export),
    Wrap(ACCURACY, "torch._C:_to_dlpack_versioned", _export, releases=">=2.9", copies=False),
    Wrap(ACCURACY, "torch._C:_from_dlpack", _import, copies=False),
]
