"""Fits the time model to real kernels and collectives, and writes simulator/cards/speeds.textproto.

Usage: python benchmarks/fit_speeds.py. It needs SciPy and pandas, and prints median errors. The
formulas are those of simulator/roofline.cc and links.cc, over arrays. Liger's programs and the
llm-rank2 profile are left out, as the checks.
"""

import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import roofline_error
from scipy.optimize import least_squares

from dryrun import session

TRUTH = Path(__file__).parents[2] / "shared/ground-truth"
TARGET = Path(__file__).parents[1] / "simulator/cards/speeds.textproto"
HEADER = """# proto-file: simulator/profile.proto
# proto-message: Catalogue
#
# benchmarks/fit_speeds.py writes this file. NVIDIA's speeds are fitted to the tables of
# ai-dynamo/aiconfigurator 095f58a51c4c, and Ascend's to the profiles of Ascend/msinsight
# 4e16fca1f118 and to the published rates that the script lists.
"""
NVIDIA = {"a100": "a100_sxm", "h100": "h100_sxm", "h200": "h200_sxm", "l40s": "l40s"}
# Name: first guess and upper bound.
MATRIX = {
    "microseconds": (5, 100),
    "compute_share": (0.7, 1),
    "memory_share": (0.7, 1),
    "spare_depth": (100, 1e5),
    # A core is never idle for longer than its largest tile takes.
    "spare_elements": (1000, 128 * 256),
}
VECTOR = {
    "microseconds": (3, 100),
    "memory_share": (0.7, 1),
    "cached_megabytes": (30, 200),
    "core_gigabytes_per_second": (60, 1000),
}
LINKS = {
    "microseconds": (5, 100),
    "hop_microseconds": (1, 100),
    "share": (0.7, 1),
    "spare_ranks": (0.1, 10),
    "ramp_microseconds": (5, 1000),
}
# A kernel that is this much slower than the rest gets a rate of its own.
SLOWER = 1.2
# MindSpeed launches the same kernels under other names.
ALIASES = {
    "npu_rotary_mul": "_rotary_position_embedding",
    "npu_rotary_mul_backward": "_rotary_position_embedding_backward",
}
Fields = dict[str, Any]
Model = Callable[[pd.DataFrame, Fields], Any]


def card(name: str) -> Fields:
    profile = session.Run(session.Options(device=name)).profile
    return {
        "peak": profile.performance.half_tflops * 1e12,
        "bandwidth": profile.performance.memory_terabytes_per_second * 1e12,
        "cores": profile.cores,
        "link": profile.interconnect.node_gigabytes_per_second * 1e9,
    }


def matrix_seconds(rows: pd.DataFrame, speeds: Fields) -> Any:
    tile = speeds.get("tile", 1)
    padded = np.ceil(rows.rows / tile) * np.ceil(rows.width / tile) * tile**2
    width = padded + speeds.get("spare_elements", 0) * rows.cores
    depth = rows.multiply_adds / (rows.rows * rows.width) + speeds.get("spare_depth", 0)
    computing = 2 * width * depth / (speeds["compute_share"] * rows.peak)
    moving = rows.moved / (speeds["memory_share"] * rows.bandwidth)
    return 1e-6 * speeds["microseconds"] + np.cbrt(computing**3 + moving**3)


def vector_seconds(rows: pd.DataFrame, speeds: Fields) -> Any:
    missed = 1 / (1 + (1e6 * speeds["cached_megabytes"] / (rows.moved + 1)) ** 2)
    from_memory = missed / (speeds["memory_share"] * rows.bandwidth)
    from_cache = (1 - missed) / (rows.cores * speeds["core_gigabytes_per_second"] * 1e9)
    return 1e-6 * speeds["microseconds"] + rows.moved * (from_memory + from_cache)


def link_seconds(rows: pd.DataFrame, speeds: Fields) -> Any:
    latency = speeds["microseconds"] + rows.passes * (rows.ranks - 1) * speeds["hop_microseconds"]
    latency += speeds["ramp_microseconds"] * np.sqrt(rows.passes * rows.moved / 1e6)
    share = speeds["share"] * rows.ranks / (rows.ranks + speeds["spare_ranks"])
    return 1e-6 * latency + rows.passes * (1 - 1 / rows.ranks) * rows.moved / (share * rows.link)


def fit(label: str, model: Model, rows: pd.DataFrame, free: Fields, **fixed: float) -> Fields:
    """Long kernels count for more, because they are what a step's time is made of."""
    rows = rows.reset_index(drop=True)
    free = {name: limits for name, limits in free.items() if name not in fixed}
    weights = np.sqrt(np.minimum(rows.seconds / 1e-3, 1))

    def misses(values: Any) -> Any:
        return np.log(model(rows, dict(zip(free, values, strict=True)) | fixed) / rows.seconds)

    first, highest = np.array(list(free.values())).T
    best = least_squares(
        lambda values: weights * misses(values),
        first,
        bounds=(0, highest),
        x_scale=first,
        loss="soft_l1",
        f_scale=0.1,
    )
    errors = np.abs(np.expm1(misses(best.x)))
    long = errors[rows.seconds > 1e-4].median()
    print(f"{label:20} {len(rows):6} rows, error {errors.median():.0%}, above 0.1 ms {long:.0%}")
    return dict(zip(free, best.x, strict=True)) | fixed


def products(rows: Any, width: Any, depth: Any) -> Fields:
    moved = 2 * (rows * width + depth * (rows + width))
    return {"rows": rows, "width": width, "multiply_adds": rows * width * depth, "moved": moved}


def attention(batch: Any, queries: Any, keys: Any, heads: Any, shared: Any, size: Any) -> Fields:
    """Causal, so several queries see half of the keys."""
    rows = batch * queries * heads
    return {
        "rows": rows,
        "width": size,
        "multiply_adds": rows * size * keys * np.where(queries > 1, 1, 2),
        "moved": 4 * size * (rows + batch * keys * shared),
    }


def fit_nvidia(name: str) -> Fields:
    own = card("a100-80gb" if name == "a100" else name)

    def table(kind: str, describe: Callable[[Any], Fields]) -> pd.DataFrame:
        rows = pd.read_csv(TRUTH / f"times/{NVIDIA[name]}-{kind}.csv.gz")
        rows = rows[rows.window_size == 0] if "window_size" in rows else rows
        rows = rows[rows.head_dim <= 256] if "head_dim" in rows else rows
        return pd.DataFrame(describe(rows) | own | {"seconds": rows.latency_ms / 1e3})

    def attended(t: Any) -> Fields:
        heads = t.num_heads, t.num_key_value_heads, t.head_dim
        return attention(t.batch_size, t.isl, t.isl + t.step, *heads)

    def exchanged(t: Any) -> Fields:
        return {
            "ranks": t.num_gpus,
            "passes": np.where(t.op_name == "all_reduce", 2, 1),
            "moved": t.message_size * np.where(t.nccl_dtype == "half", 2, 1),
        }

    gemm = table("gemm", lambda t: products(t.m, t.n, t.k))
    product = fit(f"{name} products", matrix_seconds, gemm, MATRIX, tile=64)
    rows = pd.concat(table(f"attention-{kind}", attended) for kind in ("prefill", "decode"))
    attends = fit(f"{name} attention", matrix_seconds, rows, MATRIX)
    # No table has plain kernels. Decoding at its best comes closest: it only streams its cache.
    streaming = rows[(rows.multiply_adds < 2 * rows.moved) & (rows.moved > 2**30)]
    share = (streaming.moved / streaming.seconds / streaming.bandwidth).quantile(0.95)
    return {
        "product": product,
        "attention": attends,
        "inference_attention": attends,
        "convolution": product | {"tile": 1},
        "vector": {"microseconds": product["microseconds"], "memory_share": share},
        "links": fit(f"{name} collectives", link_seconds, table("nccl", exchanged), LINKS),
    }


def ascend_kernels() -> pd.DataFrame:
    rows = []
    for name in ("llm-rank0", "cnn-ddp-rank0"):
        own = card(roofline_error.CARDS[name])
        path = TRUTH / "ascend-profiles" / name
        for kernel, family, found, results in roofline_error.prepared(path):
            if "bytes_moved" not in found:
                continue
            result = max(results[:1] or kernel.inputs, key=lambda each: each.elements)
            width = (result.shape or [1])[-1]
            # Convolutions in float32 run as HF32, and products do not.
            rate = {"convolutions": 0.5, "matrix products": 0.28}.get(family, 1)
            rows.append(
                own
                | {
                    "family": family,
                    "operator": roofline_error.OPERATORS.get(kernel.type, ""),
                    "rows": result.elements / width,
                    "width": width,
                    "multiply_adds": found["multiply_adds"],
                    "moved": found["bytes_moved"],
                    "peak": own["peak"] * (rate if result.dtype == "float32" else 1),
                    "seconds": kernel.seconds,
                }
            )
    return pd.DataFrame(rows)


def at_rate(device: str, work: Fields, flops: float = 0, speed: float = 0) -> pd.DataFrame:
    """A published rate, with the weight of one of the profile's repeated kernels."""
    seconds = 2 * work["multiply_adds"] / flops if flops else work["moved"] / speed
    return pd.DataFrame([card(device) | work | {"seconds": seconds}] * 28)


def fit_vector(rest: pd.DataFrame) -> Fields:
    fused = rest.operator.str.startswith("npu_")
    speeds = fit("a2 plain kernels", vector_seconds, rest[~fused], VECTOR)
    slower = {}
    for operator, rows in rest[fused].groupby("operator"):
        if rows.seconds.sum() > SLOWER * vector_seconds(rows, speeds).sum():
            working = (rows.seconds - 1e-6 * speeds["microseconds"]).sum()
            rate = (rows.moved / rows.cores).sum() / working / 1e9
            slower |= dict.fromkeys((operator, ALIASES.get(operator, operator)), rate)
    return speeds | {"slower": slower}


def fit_hccl() -> Fields:
    """The recording has groups of two, which have one of a card's seven links."""
    rows = pd.read_csv(TRUTH / "ascend-profiles/llm-collectives.csv")
    large = rows[rows.hccs_mb > 100]
    small = rows[(rows.hccs_mb < 0.001) & (rows.wait_ms < 0.01) & (rows.hccs_mb > 0)]
    share = statistics.median(large.hccs_gb_per_s) * 1e9 / (card("910b4")["link"] / 7)
    # An all-reduce of two ranks has two hops. How its latency splits is not recorded.
    part = 1e3 * statistics.median(small.elapsed_ms) / 3
    return {"microseconds": part, "hop_microseconds": part, "share": share}


def fit_ascend() -> Fields:
    kernels = dict(list(ascend_kernels().groupby("family")))
    # From hicann/cann-bench, hudingyi688/aiconfigurator-npu and hicann/cann-learning-hub.
    large = at_rate("910b2", products(4096, 4096, 4096), flops=310e12)
    thin = at_rate("910b2", products(4, 16384, 8192), speed=1.25e12)
    causal = attention(1, 4096, 4096, 32, 8, 128)
    training, prefill = (at_rate("910c", causal, flops=rate) for rate in (100e12, 134e12))
    rows = pd.concat([kernels["matrix products"], large, thin])
    # No recorded product is short enough to show its fixed cost, which is Ascend/msmodeling's.
    product = fit("a2 products", matrix_seconds, rows, MATRIX, tile=16, microseconds=5)
    # There are too few shapes of these to fit more than a share.
    usual = {name: product[name] for name in ("microseconds", "memory_share", "spare_depth")}
    share = {"compute_share": MATRIX["compute_share"]}
    rows = pd.concat([kernels["attention"], training])
    return {
        "product": product,
        "attention": fit("a2 attention", matrix_seconds, rows, share, **usual),
        "inference_attention": fit("a2 prefill", matrix_seconds, prefill, share, **usual),
        "convolution": fit(
            "a2 convolutions", matrix_seconds, kernels["convolutions"], share, **usual
        ),
        "vector": fit_vector(kernels["the rest"]),
        "links": fit_hccl(),
    }


def spell(name: str, kinds: Fields) -> str:
    lines = ["", "speeds {", f'  name: "{name}"']
    for kind, fields in kinds.items():
        lines.append(f"  {kind} {{")
        for field, value in fields.items():
            if isinstance(value, dict):
                lines += [f'    {field} {{ key: "{k}" value: {v:.3g} }}' for k, v in value.items()]
            else:
                lines.append(f"    {field}: {round(float(f'{value:.3g}'), 3):g}")
        lines.append("  }")
    return "\n".join([*lines, "}\n"])


if __name__ == "__main__":
    fits = {"a2": fit_ascend()} | {name: fit_nvidia(name) for name in NVIDIA}
    TARGET.write_text(HEADER + "".join(spell(name, kinds) for name, kinds in fits.items()))
