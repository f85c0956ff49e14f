"""Turns recordings into a profile whose rules repeat what the card did.

A kernel's tensors are not quite its operator's: they may be flattened, and axes and scalars are
tensors too. So a rule knows a tensor by its count of elements, its last size and its dtype.
"""

import collections
import dataclasses
import statistics
from collections.abc import Sequence
from typing import Any

from dryrun import messages
from dryrun.recordings import calls, workspaces
from dryrun.recordings.calls import Call
from dryrun.recordings.folder import BLOCKS, MIB, MODULES, TOTALS, Recording, Tensor

# A dry run tries an operator's rules once for each new shape, so their count is bounded.
MOST_SHAPES = 256
# Tensors up to this size may be arguments that only the kernel has.
_SMALL = 8

_DEFINITIONS = (
    f"large_inputs = [x for x in inputs if x.elements > {_SMALL}]",
    "large_views = len([x for x in large_inputs if not (x.contiguous or is_read_swapped(x))])",
    "is_read_swapped(x) = False",
    "last_size(x) = x.shape[-2] if is_read_swapped(x) else [n for n in x.shape if n != 1][-1]",
    "large_kinds = [[x.elements, last_size(x), x.dtype] for x in large_inputs]",
    "result_kinds = [[x.elements, x.dtype] for x in outputs + [y for y in inputs if y.written]]",
    "is_given(kinds) = len(kinds) == len(large_kinds) and all([x in large_kinds for x in kinds])"
    " and all([x in kinds for x in large_kinds])",
)
# These read a transposed operand as it is stored, with no copy. Their records define `swapped`.
_PRODUCTS = {"addmm", "baddbmm", "bmm", "matmul", "mm"}
# A dry run's launch of these is not one call of the card's.
_OTHERWISE_DIVIDED = {"_fused_adamw_", "native_dropout", "nll_loss_backward", "nll_loss_forward"}


@dataclasses.dataclass
class _Shape:
    """The calls of one operator that a rule cannot tell apart."""

    seconds: list[float] = dataclasses.field(default_factory=list)
    blocks: list[int] = dataclasses.field(default_factory=list)
    has_slack: bool = False

    @property
    def block(self) -> int | None:
        """None if it is unknown, or differs by more than the allocator's slack explains."""
        least = min(self.blocks, default=None)
        slack = MIB if self.has_slack and least and least > MIB else 0
        return least if least is not None and max(self.blocks) <= least + slack else None


def _last_size(tensor: Tensor) -> int:
    return [1, *(size for size in tensor.shape if size != 1)][-1]


def _condition(call: Call) -> str | None:
    """Holds only numbers and PyTorch's names for dtypes, whatever the recording holds."""
    operands = [(each, is_view) for each, is_view in call.operands if each.elements > _SMALL]
    results = call.kernels[-1].outputs
    tensors = [*(each for each, _ in operands), *results[:1]]
    if not results or not all(each.dtype and min(each.shape, default=0) >= 0 for each in tensors):
        return None
    result = max((each for each in results if each.dtype), key=lambda each: each.elements)
    wanted = sorted([each.elements, _last_size(each), each.dtype] for each, _ in operands)
    views = sum(is_view for _, is_view in operands)
    made = [result.elements, result.dtype]
    condition = f"{made} in result_kinds and large_views == {views} and is_given({wanted})"
    # The same tokens cost attention more in few sequences than in many.
    if operands and "attention" in call.operators[0]:
        condition += f" and inputs[0].shape == {list(operands[0][0].shape)}"
    return condition


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _listed(amounts: dict[str, Any]) -> str:
    largest = sorted(amounts, key=lambda name: -amounts[name])
    names = [name if name.isprintable() else ascii(name) for name in largest[:6]]
    return ", ".join(names) + (f" and {len(largest) - 6} more" if len(largest) > 6 else "")


class Calibration:
    """`profile` is the overlay, and `summary` says what it covers and what it does not."""

    def __init__(self, recordings: Sequence[Recording], cann: float | None, cores: int) -> None:
        self.profile = messages.Profile()
        self.summary: list[str] = []
        self._as_recorded = f"cores == {cores}" + (f" and cann == {cann}" if cann else "")
        self._shapes: dict[tuple[str, ...], dict[str, _Shape]] = collections.defaultdict(
            lambda: collections.defaultdict(_Shape)
        )
        self._seconds_left_out: dict[str, float] = collections.defaultdict(float)
        self._known = calls.known_operators()
        for recording in recordings:
            self._add(recording)
        self._write_rules(sum(kernel.seconds for each in recordings for kernel in each.kernels))
        self._write_overhead(recordings)

    def _add(self, recording: Recording) -> None:
        recorded = calls.group(recording.kernels)
        self.summary.append(f"{recording.folder}: {_count(len(recorded), 'call')}.")
        joined = self._join(recording, recorded)
        for call in recorded:
            name = call.operators[0]
            has_record = name in self._known or name.removesuffix("_") in self._known
            condition = _condition(call) if has_record and name not in _OTHERWISE_DIVIDED else None
            if condition is None:
                self._seconds_left_out[(call.main or call.kernels)[-1].type] += call.seconds
                continue
            shape = self._shapes[call.operators][condition]
            shape.seconds.append(call.seconds)
            if call in joined.sizes:
                shape.blocks.append(joined.sizes[call])
                shape.has_slack |= joined.has_slack

    def _join(self, recording: Recording, recorded: list[Call]) -> workspaces.Attribution:
        blocks = [block for block in recording.blocks if not block.is_canns]
        joined = workspaces.attribute(blocks, recorded)
        found = [*joined.found, *joined.unattributed]
        # The workspace allocator reports its one block, and its own total, for every request.
        if "WORKSPACE" in recording.totals or any(
            block.total_bytes is not None and block.total_bytes <= block.bytes for block in found
        ):
            problem = "TASK_QUEUE_ENABLE=2 hid their sizes; record with TASK_QUEUE_ENABLE=1"
        elif not blocks:
            problem = f"it has no blocks in {BLOCKS}; record with profile_memory=True"
        elif not joined.found:
            problem = f"no block in {BLOCKS} could be joined to a call as one"
        else:
            problem = ""
        if problem:
            self.summary.append(f"  No workspaces: {problem}.")
            return workspaces.Attribution({})
        line = f"  Found the call of {len(joined.found):,} of {_count(len(found), 'workspace')}"
        missed = collections.Counter(block.operator for block in joined.unattributed)
        self.summary.append(line + (f", but not of those of {_listed(missed)}." if missed else "."))
        if joined.has_slack:
            self.summary.append(
                "  Its workspaces above 1 MiB may be up to 1 MiB too large; "
                "record with expandable_segments:True for exact ones."
            )
        return joined

    def _write_rules(self, all_seconds: float) -> None:
        timed = sized = 0
        unsized: dict[str, int] = collections.Counter()
        for operators, shapes in sorted(self._shapes.items()):
            record = self.profile.record.add(name=" ".join(operators), let=_DEFINITIONS)
            if operators[0] in _PRODUCTS:
                record.let.append("is_read_swapped(x) = swapped(x)")
            by_time = sorted(shapes, key=lambda condition: -sum(shapes[condition].seconds))
            for condition in by_time[MOST_SHAPES:]:
                rare = f"the rarer shapes of {operators[0]}"
                self._seconds_left_out[rare] += sum(shapes[condition].seconds)
            for condition in sorted(by_time[:MOST_SHAPES]):
                shape = shapes[condition]
                timed += 1
                seconds = f"{statistics.median(shape.seconds):.9f}"
                record.ascend.time.add(when=condition, seconds=seconds)
                if shape.block is None:
                    unsized[operators[0]] += 1
                else:
                    sized += 1
                    self._add_workspace(record, condition, shape.block, shape.has_slack)
        left_out = self._seconds_left_out
        share = 1 - sum(left_out.values()) / all_seconds if all_seconds else 0
        self.summary.append(
            f"Times: {_count(timed, 'rule')}, for {share:.1%} of the kernels' time."
        )
        if left_out:
            self.summary.append(f"  Still estimated: {_listed(left_out)}.")
        self.summary.append(f"Workspaces: {_count(sized, 'rule')}.")
        if sized and unsized:
            self.summary.append(f"  Unknown or varying for some shapes of {_listed(unsized)}.")

    def _add_workspace(self, record: Any, condition: str, block: int, has_slack: bool) -> None:
        rule = record.ascend.workspace.add(when=condition, complete=True, source="dryrun calibrate")
        rule.basis = rule.RECORDING
        if block:
            rule.unpadded = str(block - workspaces.PAD)
        if not (has_slack and block > MIB):
            rule.recorded = self._as_recorded

    def _write_overhead(self, recordings: Sequence[Recording]) -> None:
        """HCCL's buffers are left out, because a dry run adds them for each process group."""
        modules = [each.modules for each in recordings if each.modules]
        if not modules:
            self.summary.append(f"Overhead: unchanged, because there is no {MODULES}.")
            return
        listed = max(
            sum(size for name, size in each.items() if name not in ("APP", "HCCL"))
            for each in modules
        )
        whole = [
            each.totals["APP"] - each.modules.get("APP", 0) - each.modules.get("HCCL", 0)
            for each in recordings
            if each.modules and "APP" in each.totals
        ]
        overhead = -(-max(listed, *whole, 0) // MIB)
        self.profile.runtime_overhead = f"{overhead}MiB"
        self.summary.append(f"Overhead: {overhead:,} MiB outside the allocator, without HCCL.")
        if not whole:
            caveat = (
                f"The overhead was calibrated without {TOTALS}, so it counts only CANN's modules. "
                "Recorded processes held about 100 MiB more."
            )
            self.profile.caveat.append(caveat)
            self.summary.append(f"  {caveat}")
