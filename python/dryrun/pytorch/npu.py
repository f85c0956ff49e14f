"""Assembles torch.npu, and registers what else only an Ascend card has."""

import importlib.machinery
import sys
from types import ModuleType
from typing import Any, NoReturn

import torch

from dryrun.pytorch import amp, api, compat, fused, legacy_types, native, options


def install() -> None:
    npu = _module("torch.npu", {**legacy_types.TYPES, **api.exports(options)})
    submodules = {name: api.exports(part) for name, part in api.PARTS.items()}
    submodules["graphs"]["NPUGraph"] = api.graphs.Graph
    submodules["streams"]["ExternalEvent"] = api.streams.Event
    for exports in submodules.values():
        vars(npu).update(exports)
    for name, exports in {**submodules, "amp": api.exports(amp)}.items():
        sys.modules[f"torch.npu.{name}"] = vars(npu)[name] = _module(f"torch.npu.{name}", exports)
    npu.__path__ = []
    torch._register_device_module("npu", npu)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    native.module.install_autocast(amp.OPERATORS_BY_POLICY)
    compat.add_autograd_fallback()
    fused.install()


def _module(name: str, exports: dict[str, Any]) -> ModuleType:
    def missing(attribute: str) -> NoReturn:
        raise AttributeError(f"dryrun does not simulate {name}.{attribute}")

    module = ModuleType(name, "The virtual NPU of npu-dryrun.")
    module.__spec__ = importlib.machinery.ModuleSpec(name, None)
    vars(module).update(exports, __getattr__=missing)
    return module
