"""Compares estimated times with those of plain PyTorch that Liger Kernel published from real cards.

The rows are a check: nothing may be fitted to them. Only those above a millisecond count, because
the host decides the others.
"""

import collections
import csv
import statistics
import sys

import pages
import torch
from liger_peaks import CARDS, TABLE, Row, card_of, program_of
from programs.liger import PROGRAMS

import dryrun

# Cards that have no profile of their own. Another's times would say nothing.
UNKNOWN_CARDS = ("NVIDIA B200", "NVIDIA GeForce RTX 3090")


def milliseconds(row: Row) -> float:
    with dryrun.simulate(card_of(row)):
        step = program_of(row).step(row["kernel_operation_mode"])
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        step()
        end.record()
        end.synchronize()
        return start.elapsed_time(end)


def main() -> None:
    if not TABLE.is_file():
        sys.exit(f"{TABLE} is missing")
    with TABLE.open() as file:
        rows = [
            row
            for row in csv.DictReader(file)
            if row["metric_name"] == "speed" and float(row["y_value_50"]) > 1
        ]
    errors = collections.defaultdict(list)
    left_out: collections.Counter[str] = collections.Counter()
    with dryrun.simulate("h100"):
        for row in rows:
            kernel, name = row["kernel_name"], row["gpu_name"]
            if name in UNKNOWN_CARDS or name not in CARDS or kernel not in PROGRAMS:
                left_out[name if kernel in PROGRAMS else f"no program for {kernel}"] += 1
                continue
            errors[kernel, card_of(row)].append(milliseconds(row) / float(row["y_value_50"]) - 1)
    for (kernel, card), found in errors.items():
        print(f"{kernel:34} {card:10} {len(found):3} rows, median {statistics.median(found):+.0%}")
    every = [abs(error) for found in errors.values() for error in found]
    cells = f"{len(every)} of {len(rows)}", f"{statistics.median(every):.1%}"
    pages.write_row("accuracy", "times", "Liger Kernel's programs on NVIDIA cards", *cells)
    print("Left out:", dict(left_out))


if __name__ == "__main__":
    main()
