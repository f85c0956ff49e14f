"""Records a program's peaks on a real Ascend or NVIDIA card. It needs only PyTorch.

    python capture.py mine.csv PROGRAM [ARGS...]            on the card, once for each program
    python benchmarks/accuracy.py --figures mine.csv        anywhere, to compare

It adds two rows to the CSV file, and writes a snapshot beside it for `dryrun replay`.
"""

import argparse
import csv
import os
import runpy
import shlex
import sys
from pathlib import Path

import torch

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("figures", type=Path)
parser.add_argument("program", type=Path)
parser.add_argument("arguments", nargs=argparse.REMAINDER)
args = parser.parse_args()
figures, program = args.figures.resolve(), args.program.resolve()

card = torch.get_device_module()
if card is torch.cpu or not card.is_available():
    sys.exit("capture.py needs an Ascend or NVIDIA card")
card.memory._record_memory_history()
sys.argv, sys.path[0] = [str(program), *args.arguments], str(program.parent)
runpy.run_path(str(program), run_name="__main__")

peaks = {
    "peak_allocated_bytes": card.max_memory_allocated(),
    "peak_reserved_bytes": card.max_memory_reserved(),
}
with figures.open("a", newline="", encoding="utf-8") as file:
    rows = csv.writer(file)
    if file.tell() == 0:
        rows.writerow(["program", "arguments", "device", "counter", "bytes", "grade", "source"])
    run = (
        os.path.relpath(program, figures.parent),
        shlex.join(args.arguments),
        card.get_device_name(),
    )
    for counter, size in peaks.items():
        rows.writerow([*run, counter, size, "captured", f"torch {torch.__version__}"])
    snapshot = figures.with_name(f"{figures.stem}-{program.stem}-{file.tell()}.pickle")
card.memory._dump_snapshot(str(snapshot))
print(f"added {peaks} to {figures}, and wrote {snapshot}", file=sys.stderr)
