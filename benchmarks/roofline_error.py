"""The roofline model's error against kernel durations that Ascend's profiler recorded.

Usage: python benchmarks/roofline_error.py [FOLDER]
"""

import collections
import math
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from dryrun import session
from dryrun.recordings import folder
from dryrun.recordings.folder import Kernel, Tensor

PROFILES = Path(__file__).resolve().parents[2] / "shared/ground-truth/ascend-profiles"
# The recordings do not name their cards. These have the recorded core counts and memory speeds.
CARDS = {"llm-rank0": "910b4", "cnn-ddp-rank0": "910b2", "llm-rank2": "910b4"}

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
    "RmsNorm": "npu_rms_norm",
    "RmsNormGrad": "npu_rms_norm_backward",
    "RotaryPositionEmbedding": "npu_rotary_mul",
    "RotaryPositionEmbeddingGrad": "npu_rotary_mul_backward",
    "SwiGlu": "npu_swiglu",
    "SwiGluGrad": "npu_swiglu_backward",
}
FAMILIES = {"MatMul": "matrix products", "FlashAttention": "attention", "Conv2D": "convolutions"}
# CANN runs these inside other operators. The simulator never sees them, so they count as missed.
HIDDEN = ("TransData", "MemSet")


class Timing(NamedTuple):
    family: str
    estimated: float
    measured: float


def plain_weight(fractal: Tensor) -> Tensor:
    """A FRACTAL_Z weight with its output channels first."""
    rows, groups, channels, columns = fractal.shape
    return Tensor((groups * channels, rows * columns), fractal.dtype)


def operands(kernel: Kernel) -> tuple[dict[str, Any], list[Tensor]]:
    """A kernel's arguments and results as PyTorch's operator would have them."""
    inputs, outputs = ([x for x in side if x.shape] for side in (kernel.inputs, kernel.outputs))
    names = [f"input{i}" for i in range(len(inputs))]
    others: dict[str, Any] = {"overload": ""}
    if kernel.type.startswith("MatMul"):
        # The recording has a transposed matrix as it is stored.
        (*batch, columns), dtype = outputs[0]
        rows = math.prod(batch)
        depth = math.prod(inputs[0].shape) // rows
        inputs = [*inputs[2:], Tensor((rows, depth), dtype), Tensor((depth, columns), dtype)]
    elif kernel.type.startswith("FlashAttention"):
        names[:3] = "query", "key", "value"
        # The language model's attention is causal, and laid out as sequence, batch, heads.
        others = {"input_layout": "SBH", "head_num": inputs[0].shape[-1] // 128, "sparse_mode": 2}
    elif kernel.type == "Conv2D":
        names, inputs[1] = ["input", "weight", "bias"], plain_weight(inputs[1])
    elif kernel.type.startswith("Conv2DBackprop"):
        names = ["grad_output", "input", "weight"]
        if kernel.type.endswith("Filter"):
            inputs = [inputs[2], inputs[0], plain_weight(outputs[0])]
        else:
            inputs = [inputs[2], outputs[0], plain_weight(inputs[1])]
    elif kernel.type == "ZerosLike":
        outputs = []
    elif kernel.type == "Slice":
        # PyTorch's copy is given the view.
        inputs = outputs
    return {name: x._asdict() for name, x in zip(names, inputs, strict=False)} | others, outputs


def prepared(path: Path) -> Iterator[tuple[Kernel, str, dict[str, Any], list[Tensor]]]:
    """Each kernel with its family, what the simulator makes of it, and its results."""
    simulator = session.Run(session.Options(device=CARDS[path.name])).simulator
    for kernel in folder.read(path).kernels:
        if kernel.type in HIDDEN:
            yield kernel, "kernels inside CANN", {"seconds": 0}, []
            continue
        arguments, outputs = operands(kernel)
        name = OPERATORS.get(kernel.type, kernel.type)
        family = next((FAMILIES[each] for each in FAMILIES if each in kernel.type), "the rest")
        found = simulator.prepare(name, arguments, [x._asdict() for x in outputs])
        yield kernel, family, found, outputs


def timings(path: Path) -> Iterator[Timing]:
    """Without collectives, whose durations include waiting."""
    for kernel, family, found, _ in prepared(path):
        yield Timing(family, found["seconds"], kernel.seconds)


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
    import pages

    profiles = Path(sys.argv[1]) if sys.argv[1:] else PROFILES
    if profiles.is_dir():
        pages.write_table("accuracy", "kernels", table(profiles))
    else:
        print(f"skipped: {profiles} is missing")
