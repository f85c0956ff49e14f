"""FSDP's shards, gathered copies and offloaded state, and checkpoints with ranks absent."""

import dataclasses
from typing import Any

from dryrun import runs
from dryrun.patching import (
    ACCURACY,
    Hook,
    Wrap,
    Wrapper,
)
from dryrun.pytorch import native

_FSDP1 = "torch.distributed.fsdp._flat_param"
_FSDP2 = "torch.distributed.fsdp._fully_shard._fsdp_param"
_PLANNER = "torch.distributed.checkpoint.default_planner"


def _has_absent_ranks() -> bool:
    cluster = runs.current().cluster
    return len(cluster.peers.simulated) < cluster.cards


def _share_out_writes(original: Wrapper, planner: Any, plans: list[Any]) -> Any:
    """An absent rank seems to hold its stand-in's shards, and would never write them."""
    cluster = runs.current().cluster
    if len(plans) == cluster.cards:
        plans = [
            plan if rank in cluster.peers.simulated else dataclasses.replace(plan, items=[])
            for rank, plan in enumerate(plans)
        ]
    return original(planner, plans)


def _check_coverage(original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    """A checkpoint's shards cannot cover its tensors when only some ranks write theirs."""
    from torch.distributed.checkpoint import Metadata

    return original([], Metadata({})) if _has_absent_ranks() else original(*args, **kwargs)


def _list_optimizer_keys(original: Wrapper, saved: Any, /, *args: Any, **kwargs: Any) -> Any:
    """FSDP1 learns of state outside this rank's shard from the others, so it gets empty entries."""
    state = saved["state"]
    if state and _has_absent_ranks():
        sample = next(iter(state.values()))
        empty = {
            name: value.new_empty(0) if getattr(value, "ndim", 0) else value
            for name, value in sample.items()
        }
        for group in saved["param_groups"]:
            for key in group["params"]:
                state.setdefault(key, dict(empty))
    return original(saved, *args, **kwargs)


def _allocate_copy(original: Wrapper, tensor: Any, /, *args: Any, **kwargs: Any) -> None:
    original(tensor, *args, **kwargs)
    native.module.tag(tensor, native.module.Category.TEMPORARY)


def _shard_flat_parameter(original: Wrapper, handle: Any) -> None:
    original(handle)
    _note_shard(handle.flat_param, handle._offload_params)


def _make_shard(original: Wrapper, parameter: Any, /, *args: Any, **kwargs: Any) -> None:
    if parameter.offload_to_cpu and not runs.is_computing():
        native.module.start_offloading()
    original(parameter, *args, **kwargs)
    _note_shard(parameter._sharded_param_data, parameter.offload_to_cpu)


def _replace_shard(original: Wrapper, parameter: Any) -> None:
    # Before it is pinned, which copies it.
    owner = parameter._module_info
    replacement = getattr(owner.module, owner.param_name)
    _note_shard(getattr(replacement, "_local_tensor", replacement), parameter.offload_to_cpu)
    original(parameter)
    _note_shard(parameter._sharded_param_data, parameter.offload_to_cpu)


def _note_shard(shard: Any, offloaded: bool) -> None:
    native.module.tag(shard, native.module.Category.PARAMETER)
    if offloaded and not runs.is_computing():
        native.module.start_offloading()
        native.module.offload(shard)


PATCHES = [
    Hook(ACCURACY, "torch", lambda run, _: run.cleanup.callback(native.module.stop_offloading)),
    Wrap(ACCURACY, f"{_FSDP1}:FlatParamHandle.shard", _shard_flat_parameter),
    Wrap(ACCURACY, f"{_FSDP1}:_alloc_storage", _allocate_copy),
    Wrap(ACCURACY, f"{_FSDP2}:FSDPParam._init_sharded_param", _make_shard),
    Wrap(ACCURACY, f"{_FSDP2}:FSDPParam.reset_sharded_param", _replace_shard),
    Wrap(ACCURACY, f"{_FSDP2}:alloc_storage", _allocate_copy),
    Wrap(ACCURACY, f"{_PLANNER}:DefaultSavePlanner._create_global_plan", _share_out_writes),
    Wrap(ACCURACY, f"{_PLANNER}:_validate_global_plan", _check_coverage),
    Wrap(
        ACCURACY,
        "torch.distributed.fsdp._optim_utils:_map_param_key_to_optim_keys",
        _list_optimizer_keys,
    ),
]
