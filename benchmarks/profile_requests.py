"""How many of the blocks that three Ascend profiles record a dry run predicts to the byte.

Each program is rebuilt from its profile, so the operators, their order and their inputs' shapes
are taken from the recording. The size of every result and workspace is predicted, with no overlay.
The dry run's last step and the recorded step are aligned in order, and every recorded block counts.

Usage: python benchmarks/profile_requests.py [--misses]
"""

import argparse
import bisect
import collections
import json
import re
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import dryrun
from dryrun import _core, messages
from dryrun.recordings import calls, folder, workspaces

PROGRAMS = Path(__file__).parent / "programs"
PROFILES = Path(__file__).resolve().parents[2] / "shared/ground-truth/ascend-profiles"
MIB = 2**20
COLLECTIVE = re.compile("all_?reduce|broadcast")

TENSORS = "tensors"
READ = "workspaces, by rules read from source"
FITTED = "workspaces, by fitted rules"
CANNS = "CANN's own memory, which is not simulated"
KINDS = (TENSORS, READ, FITTED, CANNS)


class Rebuilt(NamedTuple):
    command: list[str]
    device: str
    stack: str
    alloc_conf: str = ""
    cards: int | None = None


# The recordings do not name their cards. These have the recorded core counts and memory speeds.
REBUILT = {
    "llm-rank0": Rebuilt(
        ["qwen3_stage.py", "first"], "910b4", "cann-8.3", "expandable_segments:True"
    ),
    "llm-rank2": Rebuilt(
        ["qwen3_stage.py", "last"], "910b4", "cann-8.3", "expandable_segments:True"
    ),
    "cnn-ddp-rank0": Rebuilt(["alexnet_ddp.py"], "910b2", "cann-8.0", cards=2),
}


class Step(NamedTuple):
    # For each request, its size as the allocator rounds it, and that of the block that it got.
    requests: list[tuple[int, int]]
    # The sum of its kernels' times, without collectives.
    seconds: float


class Comparison(NamedTuple):
    # Each recorded block, with its kind and whether it was predicted.
    blocks: list[tuple[folder.Block, str, bool]]
    # Requests of the dry run that the card did not make.
    extra: list[int]


def granted(events: Sequence[Any]) -> list[tuple[int, int]]:
    """A block keeps what is left of a free range if that is at most 1 MiB, unless it can expand."""
    action = messages.TraceEvent
    starts: list[int] = []
    ends: list[int] = []
    sizes = []
    for event in events:
        if event.action == action.SEGMENT_ALLOC:
            bisect.insort(ends, event.address + event.size)
        elif event.action == action.FREE_COMPLETED:
            del starts[bisect.bisect_left(starts, event.address)]
        elif event.action == action.ALLOC:
            size = workspaces.rounded(event.size)
            limits = [each[bisect.bisect(each, event.address) :][:1] for each in (starts, ends)]
            room = min(limits[0] + limits[1]) - event.address if limits[1] else size
            sizes.append((size, room if size > MIB and room - size <= MIB else size))
            bisect.insort(starts, event.address)
    return sizes


def last_step(rebuilt: Rebuilt, overlays: Sequence[Path] = ()) -> Step:
    options = {"stack": rebuilt.stack, "cards": rebuilt.cards, "overlays": overlays}
    arguments, sys.argv = sys.argv, rebuilt.command
    try:
        with dryrun.simulate(rebuilt.device, **options) as run:
            import torch

            if rebuilt.alloc_conf:
                torch.npu.memory._set_allocator_settings(rebuilt.alloc_conf)
            torch.npu.memory._record_memory_history()
            program = runpy.run_path(str(PROGRAMS / rebuilt.command[0]))
            earlier = torch.npu.memory_stats()["allocation.all.allocated"]
            trace = run.scratch / "trace.json"
            run.simulator.start_kernel_trace(str(trace))
            program["step"]()
            run.simulator.stop_kernel_trace()
            spans = json.loads(trace.read_text())["traceEvents"]
            events = messages.Snapshot.FromString(run.simulator.snapshot(True)).events
            if torch.distributed.is_initialized():
                torch.distributed.destroy_process_group()
    finally:
        sys.argv = arguments
    kernels = [span for span in spans if "inputs" in span["args"]]
    seconds = sum(span["dur"] for span in kernels if not COLLECTIVE.match(span["name"])) / 1e6
    return Step(granted(events)[earlier:], seconds)


def align(recorded: list[int], predicted: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """A longest common subsequence. Each row of the usual table is the bits of one number."""
    matches: dict[int, int] = collections.defaultdict(int)
    for place, sizes in enumerate(predicted):
        for size in sizes:
            matches[size] |= 1 << place
    ones = (1 << len(predicted)) - 1
    rows = [ones]
    for size in recorded:
        common = rows[-1] & matches[size]
        rows.append(((rows[-1] + common) | (rows[-1] - common)) & ones)
    pairs = []
    i, j = len(recorded), len(predicted)
    while i and j:
        if recorded[i - 1] in predicted[j - 1]:
            i, j = i - 1, j - 1
            pairs.append((i, j))
        elif rows[i] >> (j - 1) & 1:
            j -= 1
        else:
            i -= 1
    return pairs


def fitted_operators() -> set[str]:
    """Those with any workspace rule that was fitted to a recording, whichever rule a call takes."""
    records = messages.Catalogue.FromString(_core.built_in_records()).record
    by_name = {name: record for record in records for name in record.name.split()}

    def is_fitted(record: Any) -> bool:
        own = any(rule.basis == rule.RECORDING for rule in record.ascend.workspace)
        return own or bool(record.base and is_fitted(by_name[record.base]))

    # The profiler names these workspaces after another operator than the one that they serve.
    return {"index", "format_contiguousV2"} | {n for n, each in by_name.items() if is_fitted(each)}


def compare(recording: folder.Recording, step: Step) -> Comparison:
    own = [block for block in recording.blocks if not block.is_canns]
    pairs = dict(align([block.bytes for block in own], step.requests))
    joined = workspaces.attribute(own, calls.group(recording.kernels))
    scratch, fitted = {*joined.found, *joined.unattributed}, fitted_operators()
    blocks = [(block, CANNS, False) for block in recording.blocks if block.is_canns]
    for place, block in enumerate(own):
        rule = FITTED if block.operator.rpartition(":")[2] in fitted else READ
        blocks.append((block, rule if block in scratch else TENSORS, place in pairs))
    used = set(pairs.values())
    return Comparison(blocks, [size for j, (size, _) in enumerate(step.requests) if j not in used])


def table(comparisons: dict[str, Comparison]) -> str:
    def line(title: str, kinds: Sequence[str]) -> list[str]:
        hits = [[hit for _, kind, hit in c.blocks if kind in kinds] for c in comparisons.values()]
        every = [hit for each in hits for hit in each]
        counts = [f"{sum(each):,} of {len(each):,}" for each in (*hits, every)]
        return [title, *counts, f"{sum(every) / len(every):.2%}"]

    extra = [len(each.extra) for each in comparisons.values()]
    lines = [
        ["Recorded blocks", *comparisons, "Together", "Rate"],
        ["---", *["--:"] * (len(comparisons) + 2)],
        *(line(kind, [kind]) for kind in KINDS[:-1]),
        line("**all of PyTorch's allocator**", KINDS[:-1]),
        line(CANNS, [CANNS]),
        line("**all**", KINDS),
        ["requests of the dry run that match none", *map(str, extra), str(sum(extra)), ""],
    ]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def compare_all() -> dict[str, Comparison]:
    return {
        name: compare(folder.read(PROFILES / name), last_step(rebuilt))
        for name, rebuilt in REBUILT.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--misses", action="store_true", help="list what was not predicted")
    args = parser.parse_args()
    if not PROFILES.is_dir():
        sys.exit(f"the profiles are missing: {PROFILES}")
    comparisons = compare_all()
    print(table(comparisons), end="")
    for name, comparison in comparisons.items() if args.misses else ():
        missed = [
            (b.operator, b.bytes) for b, k, hit in comparison.blocks if not hit and k != CANNS
        ]
        print(f"\n{name} missed {dict(collections.Counter(missed))}")
        print(f"{name} added {dict(collections.Counter(comparison.extra))}")


if __name__ == "__main__":
    main()
