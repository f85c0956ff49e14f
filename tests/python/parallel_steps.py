"""Prints the collectives of two training steps, for each kind of parallelism, on any backend."""

import json
import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def ddp(model, _mesh):
    return torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.05)


def fsdp1(model, _mesh):
    policy = ModuleWrapPolicy([torch.nn.Linear])
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=model[0].bias.device)


def fsdp2(model, mesh):
    for part in [*model, model]:
        fully_shard(part, mesh=mesh)
    return model


def tensor_parallel(model, mesh):
    return parallelize_module(model, mesh, {"1": ColwiseParallel(), "2": RowwiseParallel()})


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if (
            "c10d" in operator.namespace
            and "wait" not in operator.name()
            and "wrap" not in operator.name()
        ):
            tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
            # On the host, FSDP1 gathers into a list of views, and not into their base.
            name = operator.name().replace("_allgather_base_", "allgather_")
            self.calls.append([name, str(tensors[0].dtype), sum(map(torch.numel, tensors))])
        return operator(*args, **kwargs or {})


def collectives(parallelise, device):
    model = torch.nn.Sequential(*(torch.nn.Linear(64 * n, 64 * (n + 1)) for n in (1, 2, 3)))
    with Recorder() as recorder:
        model = parallelise(model.to(device), init_device_mesh(device, (2,)))
        optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
        for _ in range(2):
            model(torch.randn(8, 64, device=device)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    return recorder.calls


def all_collectives(device):
    return {
        kind.__name__: collectives(kind, device) for kind in (ddp, fsdp1, fsdp2, tensor_parallel)
    }


if __name__ == "__main__":
    import torch._dynamo  # once, for both ranks

    rank = int(os.fork() == 0)
    dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
    found = all_collectives("cpu")
    dist.barrier()
    if rank == 0:
        print(json.dumps(found))
        os.wait()
