"""What ProcessGroupHCCL has beyond PyTorch's Backend."""

import datetime
from typing import Any

import torch

from dryrun import runs


class Options(torch._C._distributed_c10d.Backend.Options):
    """Frameworks look for the fields on the class. Only hccl_buffer_size changes a dry run."""

    backend = "hccl"
    global_ranks_in_group: Any = ()
    group_id = ""
    hccl_config: Any = None
    is_high_priority_stream = False
    op_timeout = _timeout = datetime.timedelta(minutes=30)

    def __init__(self, is_high_priority_stream: bool = False) -> None:
        super().__init__(self.backend)
        self.global_ranks_in_group, self.hccl_config = [], {}
        self.is_high_priority_stream = is_high_priority_stream


def get_hccl_comm_name(backend: Any, rankid: int, init_comm: bool = True) -> str:
    """The name that fused operators take a group by: "group_name_" and PyTorch's name for it."""
    if rankid < 0:
        raise RuntimeError(f"Invalid rank {rankid}")
    card = torch.device("npu")
    for group, name in torch.distributed.distributed_c10d._world.pg_names.items():
        if card in group._device_types and group._get_backend(card) is backend:
            if init_comm:
                runs.current().note(
                    "named_communicator",
                    "get_hccl_comm_name makes a group's buffers on a card. Here they count from "
                    "the group's first collective.",
                )
            return f"group_name_{name}"
    raise RuntimeError("get_hccl_comm_name needs an HCCL group that has not been destroyed")


def group_called(communicator: str) -> Any:
    """The group that get_hccl_comm_name gives this name to."""
    for group, name in torch.distributed.distributed_c10d._world.pg_names.items():
        if communicator == f"group_name_{name}":
            return group
    raise RuntimeError(
        f"no HCCL communicator is called {communicator!r}; get_hccl_comm_name gives a group's name"
    )
