"""A repeated host read from a known stack of 30 frames, beside a CPU tensor's .item()."""

import timeit

import torch

import dryrun

READS = 100_000


def nanoseconds(tensor: torch.Tensor, depth: int = 26) -> float:
    """With timeit's frames and the callers', the read has 30."""
    if depth > 0:
        return nanoseconds(tensor, depth - 1)
    return min(timeit.repeat(tensor.item, number=READS, repeat=5)) / READS * 1e9


with dryrun.simulate():
    host = nanoseconds(torch.ones(()))
    print(f"CPU tensor {host:6.0f} ns")
    exact = torch.arange(4, device="npu").sum()
    guessed = torch.randn(4096, 4096, device="npu").sum()
    for name, tensor in (("exact", exact), ("guessed", guessed)):
        time = nanoseconds(tensor)
        print(f"{name:<10} {time:6.0f} ns {time / host:5.1f}x (target: under 10x)")
