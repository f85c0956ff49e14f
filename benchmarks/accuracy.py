"""Compares dry runs with real cards, and writes the tables of docs/accuracy.md."""

import argparse
import csv
import functools
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
GROUND_TRUTH = ROOT.parent / "shared/ground-truth"
MIB = 2**20


@functools.cache
def first_rank(*arguments: str) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        command = [sys.executable, "-m", "dryrun", arguments[0], "--json", report, *arguments[1:]]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode not in (0, 3):
            sys.exit(done.stderr)
        return json.loads(report.read_text())["ranks"][0]


def table(header: str, rows: Iterable[Iterable[object]]) -> str:
    lines = [header.split(","), ["---"] * len(header.split(",")), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def compared(real: int, ours: int) -> list[str]:
    error = f"{ours / real - 1:+.2%}" if abs(ours - real) > MIB else f"{ours - real:+,} B"
    return [f"{real:,}", f"{ours:,}", "none" if ours == real else error]


def programs(figures: Path, folder: Path) -> str:
    rows = []
    with figures.open(newline="", encoding="utf-8-sig") as file:
        for row in csv.DictReader(file):
            program = str(folder / row["program"])
            rank = first_rank(
                "run", "--device", row["device"], program, *shlex.split(row["arguments"])
            )
            name = f"{row['program']} {row['arguments']}".strip()
            facts = [
                f"`{name}`",
                row["device"],
                row["counter"].split("_")[1],
                row["grade"],
                row["source"],
            ]
            rows.append(facts + compared(int(row["bytes"]), int(rank[row["counter"]])))
    return table("Program,Card,Peak,Grade,Source,Real bytes,Dry run,Error", rows)


def traces() -> str:
    rows = []
    for snapshot in sorted(GROUND_TRUTH.glob("snapshots/*.pickle")):
        replay = first_rank("replay", str(snapshot))["replay"]
        if replay["requests"] != "0":
            rows.append(
                [
                    snapshot.stem,
                    "mid-run" if replay["starts_mid_run"] else "empty",
                    f"{int(replay['matching_addresses']):,} of {int(replay['requests']):,}",
                    f"{replay['matching_segment_events']} of {replay['segment_events']}",
                    replay["first_divergence"] or "none",
                ]
            )
    return table("Trace,Starts,Addresses,Segment events,First divergence", rows)


def held_out() -> str:
    with (GROUND_TRUTH / "ascend-profiles/cnn-ddp-rank0/operator_memory.csv").open() as file:
        recorded = [row for row in csv.DictReader(file) if row["Allocation Time(us)"].strip()]
    rank = first_rank("run", "--cards", "2", str(ROOT / "benchmarks/programs/alexnet_ddp.py"))
    rows = []
    for counter in ("allocated", "reserved"):
        real = max(float(row[f"Allocation Total {counter.title()}(MB)"]) for row in recorded)
        rows.append([counter, *compared(round(real * MIB), int(rank[f"peak_{counter}_bytes"]))])
    return table("Peak,Real bytes,Dry run,Error", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--figures", type=Path, help="print the table for a file from capture.py")
    figures = parser.parse_args().figures
    if figures is not None:
        print(programs(figures, figures.parent), end="")
        return
    if not GROUND_TRUTH.is_dir():
        sys.exit(f"the measurements are missing: {GROUND_TRUTH}")
    # The NVIDIA recordings are from releases that keep cuBLAS's workspace.
    os.environ["TORCH_CUBLAS_WORKSPACE_CACHE"] = "1"
    page = ROOT / "docs/accuracy.md"
    text = page.read_text()
    for name, content in {
        "programs": programs(GROUND_TRUTH / "figures.csv", GROUND_TRUTH / "programs"),
        "traces": traces(),
        "held-out": held_out(),
    }.items():
        print(content)
        before, marker, after = text.partition(f"<!-- {name} -->\n")
        text = before + marker + content + re.sub(r"\A(\|.*\n)*", "", after)
    page.write_text(text)


if __name__ == "__main__":
    main()
