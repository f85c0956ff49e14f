"""Assembles torch.npu, and registers what else only an Ascend card has."""

import importlib.machinery
import sys
from types import ModuleType
from typing import Any

import torch

from dryrun.pytorch import amp, api, compat, fused, legacy_types, native, options, unsimulated
from dryrun.pytorch.api.ascend import chip, hccl, markers, runtime, services, tasks


def install() -> None:
    # torch_npu spreads these over its submodules, and each of ours has them all.
    own = dict(services.FUNCTIONS)
    for part in (options, chip, runtime, tasks):
        own.update(api.exports(part))
    submodules = {name: {**own, **api.exports(part)} for name, part in api.PARTS.items()}
    submodules["utils"].update(api.exports(api.streams))
    names = {name: value for exports in submodules.values() for name, value in exports.items()}
    npu = _module("torch.npu", {**legacy_types.TYPES, **names})
    submodules.update(
        _recovery=services.RECOVERY,
        amp=api.exports(amp),
        backends=api.exports(options),
        mstx={"annotate": markers.annotate, "mstx": markers.mstx},
        npu_config=own,
    )
    for name, exports in submodules.items():
        sys.modules[f"torch.npu.{name}"] = vars(npu)[name] = _module(f"torch.npu.{name}", exports)
    # As in torch_npu, the class hides its module.
    vars(npu).update(mstx=markers.mstx, __path__=[])
    # Checkpointing restores the generators only of a device that says this.
    vars(npu)["_initialized"] = True
    torch._register_device_module("npu", npu)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    native.module.ProcessGroup.Options = hccl.Options
    native.module.ProcessGroup.get_hccl_comm_name = hccl.get_hccl_comm_name
    native.module.install_autocast(amp.OPERATORS_BY_POLICY)
    compat.add_autograd_fallback()
    fused.install()


def _module(name: str, exports: dict[str, Any]) -> ModuleType:
    module = ModuleType(name, "The virtual NPU of npu-dryrun.")
    module.__spec__ = importlib.machinery.ModuleSpec(name, None)
    vars(module).update(exports, __getattr__=unsimulated.other_names(name))
    return module
