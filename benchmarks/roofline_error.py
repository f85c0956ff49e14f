"""The roofline model's error against kernel durations that Ascend's profiler recorded.

Usage: python benchmarks/roofline_error.py [FOLDER]
"""

import collections
import csv
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from dryrun import session

PROFILES = Path(__file__).resolve().parents[2] / "shared/ground-truth/ascend-profiles"
# The recordings do not name their cards. These have the recorded core counts and memory speeds.
CARDS = {"llm-rank0": "910b4", "cnn-ddp-rank0": "910b2"}

ELEMENT_BYTES = {"DT_BF16": 2, "FLOAT16": 2, "UINT16": 2, "FLOAT": 4, "INT32": 4, "INT64": 8}
# Kernels that the model treats specially, by PyTorch's names. The rest read their inputs and write
# their outputs.
OPERATORS = {
    "MatMulV2": "mm",
    "MatMulV3": "mm",
    "FlashAttentionScore": "npu_fusion_attention",
    "FlashAttentionScoreGrad": "npu_fusion_attention_grad",
    "Conv2D": "convolution",
    "Conv2DBackpropFilter": "convolution_backward",
    "Conv2DBackpropInput": "convolution_backward",
    "GatherV2": "embedding",
    "ApplyAdamWV2": "_fused_adamw_",
    "ZerosLike": "zero_",
}
FAMILIES = {"mm": "matrix products", "npu": "attention", "convolution": "convolutions"}
# CANN runs these inside other operators. The simulator never sees them, so they count as missed.
HIDDEN = ("TransData", "MemSet")

Tensor = tuple[list[int], int]


class Timing(NamedTuple):
    family: str
    estimated: float
    measured: float


def tensors(row: dict[str, str], side: str) -> list[Tensor]:
    if row[f"{side} Shapes"] == "N/A":
        return []
    pairs = zip(
        row[f"{side} Shapes"].strip('"').split(";"),
        row[f"{side} Data Types"].split(";"),
        strict=False,
    )
    return [
        ([int(size) for size in shape.split(",")], ELEMENT_BYTES.get(dtype, 1))
        for shape, dtype in pairs
        if shape
    ]


def plain_weight(fractal: Tensor) -> Tensor:
    """A FRACTAL_Z weight with its output channels first."""
    (rows, groups, channels, columns), size = fractal
    return [groups * channels, rows * columns], size


def operands(row: dict[str, str]) -> tuple[list[Tensor], list[Tensor]]:
    """A kernel's tensors as PyTorch's operator would have them."""
    inputs, outputs = tensors(row, "Input"), tensors(row, "Output")
    kind = row["Type"]
    if kind.startswith("MatMul"):
        # The recording has a transposed matrix as it is stored.
        (shape, size), rows = inputs[0], outputs[0][0][0]
        inputs = [([rows, shape[0] * shape[1] // rows], size), *inputs[1:]]
    elif kind == "Conv2D":
        inputs[1] = plain_weight(inputs[1])
    elif kind == "Conv2DBackpropFilter":
        inputs = [inputs[2], inputs[0], plain_weight(outputs[0])]
    elif kind == "Conv2DBackpropInput":
        inputs = [inputs[2], outputs[0], plain_weight(inputs[1])]
    elif kind == "ZerosLike":
        outputs = []
    elif kind == "Slice":
        # PyTorch's copy is given the view.
        inputs = outputs
    return inputs, outputs


def timings(folder: Path) -> Iterator[Timing]:
    """Without collectives: their sizes were not recorded, and their durations include waiting."""
    simulator = session.Run(session.Options(device=CARDS[folder.name])).simulator
    with (folder / "kernel_details.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            if row["Type"].startswith("hcom"):
                continue
            measured = float(row["Duration(us)"]) / 1e6
            if row["Type"] in HIDDEN:
                yield Timing("kernels inside CANN", 0, measured)
                continue
            name = OPERATORS.get(row["Type"], row["Type"])
            # The language model's attention is causal, and laid out as sequence, batch, heads.
            estimated = simulator.kernel_seconds(name, *operands(row), "SBH", True)
            yield Timing(FAMILIES.get(name.partition("_")[0], "the rest"), estimated, measured)


def table(profiles: Path) -> str:
    lines = [
        "| Recording | Kernels | Count | Measured, ms | Estimated, ms | Error of the sum "
        "| Median error of one |",
        "|---|---|--:|--:|--:|--:|--:|",
    ]
    for name in CARDS:
        groups = collections.defaultdict(list)
        for timing in timings(profiles / name):
            groups["**all**"].append(timing)
            groups[timing.family].append(timing)
        for family, group in sorted(groups.items()):
            measured = sum(timing.measured for timing in group)
            estimated = sum(timing.estimated for timing in group)
            median = statistics.median(abs(each.estimated / each.measured - 1) for each in group)
            lines.append(
                f"| {name} | {family} | {len(group)} | {1e3 * measured:.1f} "
                f"| {1e3 * estimated:.1f} | {estimated / measured - 1:+.0%} | {median:.0%} |"
            )
    return "\n".join(lines)


if __name__ == "__main__":
    profiles = Path(sys.argv[1]) if sys.argv[1:] else PROFILES
    print(table(profiles) if profiles.is_dir() else f"skipped: {profiles} is missing")
