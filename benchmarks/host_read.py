"""A repeated host read from a known stack of 30 frames, beside a CPU tensor's .item()."""

import timeit

import pages
import torch

import dryrun

READS = 100_000


def nanoseconds(tensor: torch.Tensor, depth: int = 26) -> float:
    """With timeit's frames and the callers', the read has 30."""
    if depth > 0:
        return nanoseconds(tensor, depth - 1)
    return min(timeit.repeat(tensor.item, number=READS, repeat=5)) / READS * 1e9


with dryrun.simulate():
    tensors = {
        "On the CPU": torch.ones(()),
        "On the card, with a known value": torch.arange(4, device="npu").sum(),
        "On the card, with a guess": torch.randn(4096, 4096, device="npu").sum(),
    }
    times = {label: nanoseconds(tensor) for label, tensor in tensors.items()}
for label, time in times.items():
    ratio = time / times["On the CPU"]
    pages.write_row("performance", "reads", label, f"{time:.0f}", f"{ratio:.1f}")
