"""One pipeline stage's training step, with only as many micro-batches as its peak needs."""

import collections
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dryrun.planning.layers import Builder, Unit
from dryrun.planning.layouts import Layout

# For each unit, its input, and its output unless it will be recomputed.
_Pass = list[tuple[Tensor, Tensor | None]]


class Stage:
    """Runs inside a dry run, as the stage's first rank."""

    def __init__(self, layout: Layout, number: int) -> None:
        self._layout, self._number = layout, number
        self._is_first, self._is_last = number == 0, number == layout.pipeline - 1
        self._device: Any = torch.accelerator.current_accelerator()
        dist.init_process_group("hccl" if self._device.type == "npu" else "nccl")
        self._groups = {
            name: dist.new_group(list(ranks)) for name, ranks in layout.groups(number).items()
        }
        build = Builder(layout, self._groups)
        self._units = [build.embedding()] if self._is_first else []
        self._units += [build.layer() for _ in range(layout.stage_layers)]
        self._units += [build.head()] if self._is_last else []

    def step(self) -> tuple[float, float]:
        """The seconds of one micro-batch's forward and backward passes, and of the update."""
        ahead = min(self._layout.pipeline - self._number, self._layout.micro_batches) - 1
        waiting = collections.deque(self._forward() for _ in range(ahead))
        # The second round finds the allocator as all later ones do.
        for _ in range(min(self._layout.micro_batches - ahead, 2)):
            began = self._now()
            waiting.append(self._forward())
            self._backward(waiting.popleft())
        passed = self._now()
        # The remaining backward passes only free memory.
        waiting.clear()
        self._update()
        return began.elapsed_time(passed) / 1e3, passed.elapsed_time(self._now()) / 1e3

    def _now(self) -> Any:
        event = torch.get_device_module(self._device).Event(enable_timing=True)
        event.record()
        return event

    def _transfer(self, direction: int, sent: Tensor | None = None) -> Tensor:
        layout = self._layout
        shape = (layout.tokens // layout.tensor, layout.job.model.hidden)
        call = dist.irecv if sent is None else dist.isend
        if sent is None:
            sent = torch.empty(shape, dtype=torch.bfloat16, device=self._device)
        peer = (self._number + direction) * layout.stage_cards
        for work in dist.batch_isend_irecv(
            [dist.P2POp(call, sent, peer, self._groups["pipeline"])]
        ):
            work.wait()
        return sent

    def _in_turn(self, for_backward: bool) -> Iterator[Unit]:
        """Each unit with its weights at hand, while the next one's are fetched."""
        units = self._units[::-1] if for_backward else self._units
        for index, unit in enumerate(units):
            for bucket in unit.buckets:
                bucket.open(for_backward)
            for bucket in (
                each for later in units[index + 1 : index + 2] for each in later.buckets
            ):
                bucket.prefetch()
            yield unit
            for bucket in units[index - 1].buckets:
                bucket.settle()
            for bucket in unit.buckets:
                bucket.close(for_backward)
        for bucket in units[-1].buckets:
            bucket.settle()

    def _forward(self) -> _Pass:
        if self._is_first:
            x = torch.zeros(self._layout.tokens, dtype=torch.int64, device=self._device)
        else:
            x = self._transfer(-1)
        kept: _Pass = []
        for unit in self._in_turn(for_backward=False):
            given = x.detach().requires_grad_(x.is_floating_point())
            with torch.set_grad_enabled(not unit.recomputes):
                x = unit.forward(given)
            kept.append((given, None if unit.recomputes else x))
        if not self._is_last:
            self._transfer(1, x.detach())
        return kept

    def _backward(self, kept: _Pass) -> None:
        gradient = None if self._is_last else self._transfer(1)
        for unit in self._in_turn(for_backward=True):
            given, output = kept.pop()
            (unit.forward(given) if output is None else output).backward(gradient)
            gradient = given.grad
        if not self._is_first:
            self._transfer(-1, gradient)

    def _update(self) -> None:
        buckets = list(dict.fromkeys(bucket for unit in self._units for bucket in unit.buckets))
        norm = torch.stack([bucket.reduce() for bucket in buckets]).sum()
        # Megatron adds the norms up in a group of its own, and has used the whole world's before.
        for group in (dist.new_group(), dist.group.WORLD):
            dist.all_reduce(norm, group=group)
        for bucket in buckets:
            bucket.update(norm)
