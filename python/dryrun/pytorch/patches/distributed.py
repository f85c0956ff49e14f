"""Gives torch.distributed virtual backends, and a rendezvous that waits for no absent rank."""

import contextvars
import copy
import datetime
import inspect
import os
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist

from dryrun import _core, runs
from dryrun.cluster.channel import Channel, Group
from dryrun.cluster.peers import Peers, StorePeers
from dryrun.errors import SetupError
from dryrun.patching import (
    ACCURACY,
    SAFETY,
    Add,
    Hook,
    Rebuild,
    Replace,
    Wrap,
    Wrapper,
)
from dryrun.pytorch import compat, native
from dryrun.pytorch.patches import transfer

_OBJECT_COLLECTIVES = """all_gather_object broadcast_object_list gather_object recv_object_list
    scatter_object_list send_object_list"""
# A program that uses the store itself may wait there for a rank that is not simulated.
_STORE_TIMEOUT = datetime.timedelta(seconds=60)
# These only check that all ranks run the same model, which ranks that are stood for do.
_AGREEMENT_CHECKS = (
    "torch.distributed.fsdp._exec_order_utils:_ExecOrderData._check_order",
    "torch.distributed.utils:_verify_param_shape_across_processes",
)
# The program's description of the group that is being made.
_description: contextvars.ContextVar[str | None] = contextvars.ContextVar(
    "description", default=None
)

# Object collectives and DDP read sizes and pickles that the program cannot choose.
_core.add_quiet_frame("/torch/distributed/distributed_c10d.py", "")
_core.add_quiet_frame("/torch/distributed/utils.py", "_verify_param_shape_across_processes")
_core.add_quiet_frame("/torch/nn/parallel/distributed.py", "_pre_forward")


def _register_backends(run: runs.Run, backend: Any) -> None:
    native.module.install_reducer_timer()
    if runs.on_npu(run):
        backend.register_backend("hccl", _creator("hccl"), extended_api=True, devices=["npu"])
    if compat.BUILTIN_BACKENDS_ARE_PLUGINS:
        for name in ("gloo",) if runs.on_npu(run) else ("gloo", "nccl"):
            _replace_backend(name)
    else:
        # split_group reads a parent's options, and with none it asks the backend itself.
        native.module.ProcessGroup.options = None


def _replace_backend(name: str) -> None:
    plugins = dist.Backend._plugins
    plugins[name.upper()] = dist.Backend._BackendPlugin(_creator(name), True)


def _creator(backend: str) -> Wrapper:
    def create(given: Any, options: Any) -> Any:
        run = runs.current()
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
        described = _description.get() or "undefined"
        name = "world" if is_world else given.group_id if described == "undefined" else described
        return make(Group(f"{key}/{run.cluster.groups_made[key]}", name, backend, ranks))

    return create


def _join(run: runs.Run, rank: int, cards: int, store: Any) -> None:
    run.cleanup.callback(_destroy_groups)
    if run.options.cards is None:
        has_peers = cards > 1 and not run.cluster.stands_for_all
        if has_peers and run.cluster.present is None:
            _call_roll(run, "a store of the program's", rank, cards)
        run.cluster.cards = cards
        run.cluster.peers = (
            StorePeers(rank, run.cluster.present or range(cards), store) if has_peers else Peers(0)
        )
    elif (rank, cards) != (run.cluster.peers.rank, run.cluster.cards):
        raise SetupError(
            f"the program asks to be rank {rank} of {cards}, and --cards makes it rank "
            f"{run.cluster.peers.rank} of {run.cluster.cards}; it must read RANK and WORLD_SIZE"
        )
    else:
        store.set_timeout(_STORE_TIMEOUT)


def _make_group(
    original: Wrapper,
    size: int,
    rank: int,
    ranks: Any,
    backend: str,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    run = runs.current()
    if run.profile.device_type == "npu" and "nccl" in backend:
        if not transfer.is_applied(run):
            raise RuntimeError(
                "Distributed package doesn't have NCCL built in: use hccl, or --transfer"
            )
        backend = backend.replace("nccl", "hccl").replace("cuda:", "npu:")
    group, store = _with_virtual_backends(original, size, rank, ranks, backend, *args, **kwargs)
    # With no backend named, old releases take gloo for the default even where the group has none.
    if backend == "undefined" and [each.type for each in getattr(group, "_device_types", ())] == [
        "npu"
    ]:
        group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
    return group, store


def _with_virtual_backends(original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    _description.set(call.arguments.get("group_desc"))
    if runs.on_cuda(runs.current()):
        # NCCL's own options change nothing here, and would refuse a virtual group as a parent.
        for name in call.arguments.keys() & {"backend_options", "pg_options"}:
            call.arguments[name] = None
    with compat.builtin_backends(native.module.ProcessGroup, _creator, call.arguments):
        return original(*call.args, **call.kwargs)


def _name_missing_nccl(run: runs.Run, c10d: Any) -> None:
    """Once NCCL is said to be available, c10d tests for its class, which a CPU build lacks."""
    if not hasattr(c10d, "ProcessGroupNCCL"):
        c10d.ProcessGroupNCCL = type("ProcessGroupNCCL", (), {})
        run.cleanup.callback(delattr, c10d, "ProcessGroupNCCL")


def _rendezvous(
    original: Wrapper, url: str, rank: int = -1, world_size: int = -1, **kwargs: Any
) -> Any:
    run = runs.current()
    asked = {"rank": os.environ.get("RANK", 0), "world_size": os.environ.get("WORLD_SIZE", 1)}
    asked |= dict(parse_qsl(urlparse(url).query))
    cards = int(asked["world_size"]) if world_size == -1 else world_size
    rank = int(asked["rank"]) if rank == -1 else rank
    cluster = run.cluster
    if run.options.cards is None and cards > 1 and not cluster.stands_for_all:
        # Someone else has started the other ranks.
        if cluster.roll_call is None:
            return original(url, rank, world_size, **kwargs)
        address = f"{url.partition('?')[0]} {os.environ.get('MASTER_PORT')}"
        _call_roll(run, address, rank, cards)
        return iter([(dist.FileStore(str(run.scratch / f"store-{cluster.name}")), rank, cards)])
    path = run.scratch / f"store-{cluster.name}-{cluster.worlds_made()}"
    store = dist.FileStore(str(path)) if cluster.is_supervised else dist.HashStore()
    return iter([(store, rank, cards)])


def _call_roll(run: runs.Run, address: str, rank: int, cards: int) -> None:
    cluster = run.cluster
    if cluster.roll_call is None:
        return
    cluster.name, cluster.present = cluster.roll_call(address, rank, cards)
    if len(cluster.present) < cards:
        run.warn(
            "ranks_not_started",
            f"the job started only ranks {_core.format_ranks(cluster.present)} of {cards} "
            "here, and the others are taken to need the same. With --cards or a launcher, "
            "ranks that differ are found and run.",
        )


def _store_on_this_host(original: Wrapper, store: Any, /, *args: Any, **kwargs: Any) -> None:
    """A store that the program makes itself must not reach a real master, or wait for all ranks."""
    names = ("host_name", "port", "world_size", "is_master", "timeout", "wait_for_workers")
    kwargs |= dict(zip(names, args, strict=False), host_name="127.0.0.1", wait_for_workers=False)
    original(store, **kwargs)


def _make_npu_mesh(original: Wrapper, /, *args: Any, **kwargs: Any) -> None:
    """DTensor is slow to import, and none exists before a mesh does."""
    from dryrun.pytorch import dtensor_rules

    dtensor_rules.register()
    original(*args, **kwargs)


def _wait_in_store(original: Wrapper, /, *args: Any, **kwargs: Any) -> None:
    run = runs.current()
    if run.options.cards is None and len(run.cluster.peers.simulated) == run.cluster.cards:
        original(*args, **kwargs)


def _while_on(switch: Callable[[bool], None]) -> Wrapper:
    def call(original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
        switch(True)
        try:
            return original(*args, **kwargs)
        finally:
            switch(False)

    return call


def _greet_in_one_dtype(original: Wrapper, stage: Any) -> Any:
    """Stages open their links by sending int64 to a float32 that nobody reads. It is no fault."""
    transfers = original(stage)
    for each in transfers:
        each.tensor = each.tensor.float()
    return transfers


def _stage(original: Wrapper, stage: Any, /, *args: Any, **kwargs: Any) -> None:
    """All stages start at once, rather than each when its neighbour first sends to it."""
    original(stage, *args, **kwargs)
    ranks = dist.get_process_group_ranks(stage.group or dist.group.WORLD)
    runs.current().cluster.peers.invite(ranks, for_values=False, is_pipeline=True)


def _fork_on_npu(original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    devices = kwargs.get("devices")
    kinds = {getattr(each, "type", None) for each in devices} if isinstance(devices, list) else ()
    if kinds == {"npu"} and "device_type" not in kwargs:
        kwargs["device_type"] = "npu"
        runs.current().warn(
            "fork_rng",
            "PyTorch 2.12's fork_rng, which its pipelines call, asks CUDA about an NPU. A real "
            "job fails there unless its torch_npu or framework mends that.",
        )
    return original(*args, **kwargs)


def _destroy_groups() -> None:
    if dist.is_initialized() and runs.current().cluster.groups_made:
        dist.destroy_process_group()


_C10D = "torch.distributed.distributed_c10d"
_REGISTRY = ("_plugins", "backend_list", "backend_capability", "default_device_backend_map")

PATCHES = [
    # Backends cannot be unregistered, so the run gets tables of its own.
    *(Rebuild(ACCURACY, f"{_C10D}:Backend.{table}", copy.copy) for table in _REGISTRY),
    Hook(ACCURACY, f"{_C10D}:Backend", _register_backends),
    Add(ACCURACY, "torch.distributed:is_hccl_available", lambda: True, when=runs.on_npu),
    Wrap(
        ACCURACY,
        "torch.distributed.device_mesh:DeviceMesh.__init__",
        _make_npu_mesh,
        when=runs.on_npu,
    ),
    *(
        Wrap(
            ACCURACY,
            f"{owner}:is_nccl_available",
            lambda _: transfer.is_applied(runs.current()),
            copies=False,
            when=runs.on_npu,
        )
        for owner in ("torch.distributed", _C10D)
    ),
    Replace(ACCURACY, f"{_C10D}:_NCCL_AVAILABLE", True, when=runs.on_cuda),
    Wrap(ACCURACY, f"{_C10D}:_new_process_group_helper", _make_group, copies=False),
    Wrap(ACCURACY, f"{_C10D}:split_group", _with_virtual_backends, releases="<2.9"),
    Hook(ACCURACY, _C10D, _name_missing_nccl),
    Wrap(ACCURACY, f"{_C10D}:_store_based_barrier", _wait_in_store, copies=False),
    # TORCH_DISTRIBUTED_DEBUG=DETAIL would check collectives over a real gloo group.
    Replace(ACCURACY, f"{_C10D}:_create_process_group_wrapper", lambda wrapped_pg, **_: wrapped_pg),
    Wrap(
        SAFETY,
        "torch.distributed:TCPStore.__init__",
        _store_on_this_host,
        when=lambda run: run.cluster.roll_call is not None,
    ),
    Wrap(SAFETY, f"{_C10D}:rendezvous", _rendezvous, copies=False),
    *(
        Wrap(ACCURACY, check, _while_on(native.module.set_ranks_agree))
        for check in _AGREEMENT_CHECKS
    ),
    *(
        Wrap(ACCURACY, f"{_C10D}:{name}", _while_on(native.module.set_moving_objects))
        for name in _OBJECT_COLLECTIVES.split()
    ),
    Wrap(ACCURACY, "torch.distributed.pipelining.stage:_PipelineStageBase.__init__", _stage),
    Wrap(
        ACCURACY,
        "torch.distributed.pipelining.stage:_PipelineStageBase._get_init_p2p_neighbors_ops",
        _greet_in_one_dtype,
        releases="==2.9.*",
    ),
    Wrap(ACCURACY, "torch.random:fork_rng", _fork_on_npu, releases="==2.12.*", when=runs.on_npu),
]
