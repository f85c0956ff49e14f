"""Compares dry runs with real cards, and writes the tables of docs/accuracy.md.

The whole programs run in any clone. The traces and profiles are skipped where they are missing.
"""

import argparse
import csv
import functools
import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pages
import profile_requests

ROOT = Path(__file__).parent.parent
GROUND_TRUTH = ROOT.parent / "shared/ground-truth"
FIGURES = ROOT / "benchmarks/programs/figures.csv"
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


def programs(figures: Path) -> str:
    rows = []
    with figures.open(newline="", encoding="utf-8-sig") as file:
        for row in csv.DictReader(file):
            options = [
                f"--{key}={row[key]}" for key in ("device", "stack", "cards") if row.get(key)
            ]
            program = str(figures.parent / row["program"])
            rank = first_rank("run", *options, program, *shlex.split(row["arguments"]))
            name = f"{row['program']} {row['arguments']}".strip()
            card = ", ".join(filter(None, (row["device"], row.get("stack"))))
            facts = [f"`{name}`", card, row["counter"].split("_")[1], row["grade"]]
            rows.append(facts + compared(int(row["bytes"]), int(rank[row["counter"]])))
    return table("Program,Card,Peak,Grade,Real bytes,Dry run,Error", rows)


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--figures", type=Path, help="print the table for a file from capture.py")
    figures = parser.parse_args().figures
    if figures is not None:
        print(programs(figures), end="")
        return
    # The NVIDIA recordings are from releases that keep cuBLAS's workspace.
    os.environ["TORCH_CUBLAS_WORKSPACE_CACHE"] = "1"
    tables = {"programs": programs(FIGURES)}
    if GROUND_TRUTH.is_dir():
        tables["traces"] = traces()
        tables["requests"] = profile_requests.table(profile_requests.compare_all())
    else:
        print(f"skipped the traces and profiles: {GROUND_TRUTH} is missing", file=sys.stderr)
    for name, content in tables.items():
        pages.write_table("accuracy", name, content)


if __name__ == "__main__":
    main()
