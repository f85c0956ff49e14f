"""Compares dry runs with the peaks of plain PyTorch that Liger Kernel published from real cards.

The rows are a check: no rule may be fitted to them.
"""

import argparse
import csv
import json
import os
from pathlib import Path
from types import SimpleNamespace

import pages
import torch
from programs.liger import PROGRAMS, Program, leaf

import dryrun
from dryrun import _core, messages

TABLE = Path(__file__).parents[2] / "shared/ground-truth/times/liger.csv"
MIB = 2**20
TOLERANCE = 0.001
# The first that has a profile. The second has the same cuBLAS workspace.
CARDS = {
    "NVIDIA A100-SXM4-80GB": ["a100-80gb"],
    "NVIDIA B200": ["b200", "h100"],
    "NVIDIA GeForce RTX 3090": ["rtx-3090", "rtx-3060"],
    "NVIDIA GeForce RTX 4090": ["rtx-4090"],
    "NVIDIA H100 80GB HBM3": ["h100"],
    "NVIDIA H100 PCIe": ["h100-pcie", "h100"],
}
NOT_REBUILT = {
    "embedding": "the peaks include 12 GB or more that earlier cases left alive in the process",
}
# Its script measures both passes, whatever the row's mode says.
ALWAYS_FULL = ("group_norm",)
Row = dict[str, str]


def card_of(row: Row) -> str:
    known = {messages.Profile.FromString(one).name for one in _core.built_in_profiles()}
    return next(name for name in CARDS[row["gpu_name"]] if name in known)


def program_of(row: Row) -> Program:
    sizes = json.loads(row["extra_benchmark_config_str"]) | {row["x_name"]: int(row["x_value"])}
    sizes["dtype"] = getattr(torch, sizes.get("dtype", "float32").removeprefix("torch."))
    return PROGRAMS[row["kernel_name"]](SimpleNamespace(**sizes))


def peak_of(row: Row, card: str) -> float:
    """In MiB. A row is the median of ten steps, in which all but the first find gradients."""
    mode = "full" if row["kernel_name"] in ALWAYS_FULL else row["kernel_operation_mode"]
    with dryrun.simulate(card):
        if mode == "forward":
            # The backward passes that were timed earlier left their own cuBLAS workspace.
            (leaf(2, 2) @ leaf(2, 2)).sum().backward()
        program = program_of(row)
        step = program.step(mode)
        step()
        torch.cuda.reset_peak_memory_stats()
        step()
        return torch.cuda.max_memory_allocated() / MIB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="*", help="only the rows of these kernels")
    parser.add_argument("--table", type=Path, default=TABLE, help="all_benchmark_data.csv")
    options = parser.parse_args()
    if not options.table.is_file():
        parser.error(f"{options.table} is missing; give Liger Kernel's table with --table")
    # The releases that were measured keep cuBLAS's workspace.
    os.environ["TORCH_CUBLAS_WORKSPACE_CACHE"] = "1"
    with options.table.open() as file:
        rows = [
            row
            for row in csv.DictReader(file)
            if row["metric_name"] == "memory"
            and row["kernel_provider"] in ("torch", "huggingface")
            and row["kernel_name"] in (options.kernels or [row["kernel_name"]])
        ]
    errors = []
    # The patches are made once, by the outer run.
    with dryrun.simulate("h100"):
        for row in rows:
            kernel, real = row["kernel_name"], float(row["y_value_50"])
            label = f"{kernel} {row['kernel_operation_mode']} {row['x_name']}={row['x_value']}"
            if kernel not in PROGRAMS or row["gpu_name"] not in CARDS:
                print(f"{label:56} not rebuilt: {NOT_REBUILT.get(kernel, 'no program or card')}")
                continue
            card = card_of(row)
            ours = peak_of(row, card)
            errors.append(ours / real - 1)
            verdict = "" if abs(errors[-1]) <= TOLERANCE else "  MISS"
            print(f"{label:56} {card:10} {real:11.3f} {ours:11.3f} MiB {errors[-1]:+8.3%}{verdict}")
    close = sum(abs(error) <= TOLERANCE for error in errors)
    left_out = f"{len(rows) - len(errors)} that were not rebuilt"
    print(f"{close} of {len(errors)} rows are within {TOLERANCE:.1%}; left out: {left_out}")
    if not options.kernels:
        pages.write_rate("liger", f"Within {TOLERANCE:.1%}", close, len(errors), left_out)


if __name__ == "__main__":
    main()
