"""Gives torch.distributed virtual backends, and a rendezvous that waits for no absent rank."""

import datetime
import os
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from dryrun import _core, session
from dryrun.cluster.channel import Channel, Group
from dryrun.cluster.peers import Peers, StorePeers
from dryrun.errors import SetupError
from dryrun.patches import deepspeed, sharding, sharding_speed, transfer
from dryrun.patches.patcher import Patcher
from dryrun.pytorch import native

_Function = Callable[..., Any]

_OBJECT_COLLECTIVES = """all_gather_object broadcast_object_list gather_object recv_object_list
    scatter_object_list send_object_list"""
# A program that uses the store itself may wait there for a rank that is not simulated.
_STORE_TIMEOUT = datetime.timedelta(seconds=60)
# These only check that all ranks run the same model, which ranks that are stood for do.
_AGREEMENT_CHECKS = (
    "torch.distributed.fsdp._exec_order_utils:_ExecOrderData._check_order",
    "torch.distributed.utils:_verify_param_shape_across_processes",
)

# Object collectives and DDP read sizes and pickles that the program cannot choose.
_core.add_quiet_frame("/torch/distributed/distributed_c10d.py", "")
_core.add_quiet_frame("/torch/distributed/utils.py", "_verify_param_shape_across_processes")
_core.add_quiet_frame("/torch/nn/parallel/distributed.py", "_pre_forward")


def apply(patcher: Patcher) -> None:
    if not dist.is_available():
        return
    on_npu = patcher.run.profile.device_type == "npu"
    _keep_registry(patcher)
    native.module.install_reducer_timer()
    sharding.apply(patcher)
    sharding_speed.apply(patcher)
    deepspeed.apply(patcher)
    if on_npu:
        dist.Backend.register_backend("hccl", _creator("hccl"), extended_api=True, devices=["npu"])
        patcher.set(dist, "is_hccl_available", lambda: True)
        patcher.wrap_on_import("torch.distributed.device_mesh:DeviceMesh.__init__", _make_npu_mesh)
        for owner in (dist, c10d):
            patcher.wrap(
                owner, "is_nccl_available", lambda _: transfer.is_applied(session.current())
            )
    else:
        patcher.set(c10d, "_NCCL_AVAILABLE", True)
    for name in ("gloo",) if on_npu else ("gloo", "nccl"):
        _replace_backend(name)
    patcher.wrap(c10d, "_new_process_group_helper", _make_group)
    patcher.wrap(c10d, "_store_based_barrier", _wait_in_store)
    # TORCH_DISTRIBUTED_DEBUG=DETAIL would check collectives over a real gloo group.
    patcher.set(c10d, "_create_process_group_wrapper", lambda wrapped_pg, **_: wrapped_pg)
    patcher.wrap(c10d, "rendezvous", _rendezvous)
    for path in _AGREEMENT_CHECKS:
        patcher.wrap_on_import(path, _while_on(native.module.set_ranks_agree))
    for name in _OBJECT_COLLECTIVES.split():
        patcher.set(
            dist, name, patcher.wrap(c10d, name, _while_on(native.module.set_moving_objects))
        )
    patcher.wrap_on_import("torch.distributed.pipelining.stage:_PipelineStageBase.__init__", _stage)
    patcher.run.cleanup.callback(_destroy_groups)


def _keep_registry(patcher: Patcher) -> None:
    """Backends cannot be unregistered."""
    for table in ("_plugins", "backend_list", "backend_capability", "default_device_backend_map"):
        patcher.set(dist.Backend, table, getattr(dist.Backend, table).copy())


def _replace_backend(name: str) -> None:
    plugins = dist.Backend._plugins
    plugins[name.upper()] = dist.Backend._BackendPlugin(_creator(name), True)


def _creator(backend: str) -> _Function:
    def create(given: Any, options: Any) -> Any:
        run = session.current()
        ranks = list(given.global_ranks_in_group)
        is_world = not ranks
        if is_world:
            ranks = list(range(given.group_size))
            _join(run, given.group_rank, given.group_size, given.store)
        buffer = getattr(options, "hccl_config", {}).get("hccl_buffer_size")

        def make(group: Group) -> Any:
            return native.module.ProcessGroup(
                group.name,
                backend,
                group.ranks,
                group.ranks.index(run.cluster.peers.rank),
                run.cluster.cards,
                backend == "gloo",
                buffer,
                Channel(run.cluster.peers, group, make),
            )

        key = f"{backend}/world" if is_world else f"{backend}/{given.group_id}/{ranks[0]}"
        run.cluster.groups_made[key] += 1
        described = getattr(given, "group_desc", "undefined")
        name = "world" if is_world else given.group_id if described == "undefined" else described
        return make(Group(f"{key}/{run.cluster.groups_made[key]}", name, backend, ranks))

    return create


def _join(run: session.Run, rank: int, cards: int, store: Any) -> None:
    if run.options.cards is None:
        run.cluster.cards = cards
        run.cluster.peers = StorePeers(rank, cards, store) if cards > 1 else Peers(0)
    elif (rank, cards) != (run.cluster.peers.rank, run.cluster.cards):
        raise SetupError(
            f"the program asks to be rank {rank} of {cards}, and --cards makes it rank "
            f"{run.cluster.peers.rank} of {run.cluster.cards}; it must read RANK and WORLD_SIZE"
        )
    else:
        store.set_timeout(_STORE_TIMEOUT)


def _make_group(
    original: _Function,
    size: int,
    rank: int,
    ranks: Any,
    backend: str,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    run = session.current()
    if run.profile.device_type == "npu" and "nccl" in backend:
        if not transfer.is_applied(run):
            raise RuntimeError(
                "Distributed package doesn't have NCCL built in: use hccl, or --transfer"
            )
        backend = backend.replace("nccl", "hccl").replace("cuda:", "npu:")
    if not hasattr(dist.Backend, "_ensure_backend_registered") and (
        "gloo" in backend or run.profile.device_type == "cuda"
    ):
        raise SetupError(f"PyTorch {torch.__version__} does not let gloo or nccl be simulated")
    return original(size, rank, ranks, backend, *args, **kwargs)


def _rendezvous(
    original: _Function, url: str, rank: int = -1, world_size: int = -1, **kwargs: Any
) -> Any:
    run = session.current()
    asked = {"rank": os.environ.get("RANK", 0), "world_size": os.environ.get("WORLD_SIZE", 1)}
    asked |= dict(parse_qsl(urlparse(url).query))
    cards = int(asked["world_size"]) if world_size == -1 else world_size
    if run.options.cards is None and cards > 1:
        # Someone else has started the other ranks.
        return original(url, rank, world_size, **kwargs)
    path = run.scratch / f"store-{run.cluster.worlds_made()}"
    store = dist.FileStore(str(path)) if run.cluster.is_supervised else dist.HashStore()
    return iter([(store, int(asked["rank"]) if rank == -1 else rank, cards)])


def _make_npu_mesh(original: _Function, /, *args: Any, **kwargs: Any) -> None:
    """DTensor is slow to import, and none exists before a mesh does."""
    from dryrun.pytorch import dtensor_rules

    dtensor_rules.register()
    original(*args, **kwargs)


def _wait_in_store(original: _Function, /, *args: Any, **kwargs: Any) -> None:
    if session.current().options.cards is None:
        original(*args, **kwargs)


def _while_on(switch: Callable[[bool], None]) -> _Function:
    def call(original: _Function, /, *args: Any, **kwargs: Any) -> Any:
        switch(True)
        try:
            return original(*args, **kwargs)
        finally:
            switch(False)

    return call


def _stage(original: _Function, stage: Any, /, *args: Any, **kwargs: Any) -> None:
    """All stages start at once, rather than each when its neighbour first sends to it."""
    original(stage, *args, **kwargs)
    ranks = dist.get_process_group_ranks(stage.group or dist.group.WORLD)
    session.current().cluster.peers.invite(ranks, for_values=False, is_pipeline=True)


def _destroy_groups() -> None:
    if dist.is_initialized() and session.current().cluster.groups_made:
        dist.destroy_process_group()
