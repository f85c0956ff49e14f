"""A layout's memory and step time by formula: quick, rough, and only to choose what to run."""

from dryrun import runs
from dryrun.planning.layouts import Layout


def _parameters(layout: Layout) -> tuple[int, int]:
    """Those that one card of the first stage works with: dense ones, and experts'."""
    model = layout.job.model
    tables = 2 if layout.pipeline == 1 and not model.is_tied else 1
    dense = layout.stage_layers * model.dense_per_layer // layout.tensor
    experts = layout.stage_layers * model.experts // layout.expert * model.per_expert
    return dense + tables * layout.vocabulary * model.hidden, experts


def _saved_bytes(layout: Layout) -> int:
    """What one layer must keep of one micro-batch."""
    model = layout.job.model
    attention = 2 * model.query_width + 2 * model.key_width
    attention += (model.query_width + model.key_width) * model.norms_heads
    routed = model.chosen_experts * (2 * model.hidden + 3 * model.expert_width)
    per_token = 4 * model.hidden + attention + 3 * model.width + routed
    return 2 * per_token * layout.tokens // layout.tensor


def least_bytes(layout: Layout) -> int:
    """Never more than a run needs."""
    # For each parameter: 2 bytes of weight, 4 of gradient, and 12 of master weight and moments.
    whole = (18, 6, 2, 0)[layout.zero_stage]
    copies = (layout.data, layout.stage_cards // layout.expert)
    state = sum(
        count * whole + count * (18 - whole) // ranks
        for count, ranks in zip(_parameters(layout), copies, strict=True)
    )
    layer = _saved_bytes(layout)
    kept = 2 * layout.job.model.hidden * layout.tokens // layout.tensor
    passes = layout.stage_layers * (kept if layout.recomputes else layer)
    first = min(layout.pipeline, layout.micro_batches) * passes + (layer - kept) * layout.recomputes
    return state + max(first, passes + 6 * layout.tokens * layout.vocabulary)


def step_seconds(layout: Layout, run: runs.Run) -> float:
    model, peaks, groups = layout.job.model, run.profile.performance, layout.groups(0)

    def transfer(kind: str, group: str, size: int) -> float:
        return run.simulator.collective_seconds(kind, size, list(groups[group]))

    def multiply(count: float, share: float = peaks.speeds.product.compute_share) -> float:
        return float(2 * count * layout.tokens / (share * peaks.half_tflops * 1e12))

    def exchange(bytes_each: int) -> float:
        pairs = zip(("data", "expert_data"), _parameters(layout), strict=True)
        return sum(transfer("all_gather", group, bytes_each * n) for group, n in pairs if n)

    bandwidth = peaks.speeds.vector.memory_share * peaks.memory_terabytes_per_second * 1e12
    activations = 2 * layout.tokens * model.hidden
    attention = model.query_width * layout.job.length / layout.tensor
    used = model.dense_per_layer + model.chosen_experts * model.per_expert
    computing = multiply(used / layout.tensor) + 1.5 * _saved_bytes(layout) / bandwidth
    computing += multiply(attention, peaks.speeds.attention.compute_share)
    routed = activations * model.chosen_experts // layout.tensor
    waiting = (4 if model.width else 2) * transfer("all_gather", "tensor", activations)
    waiting += 2 * transfer("all_to_all", "expert", routed)
    layer = (3 + layout.recomputes) * computing + (1.5 + layout.recomputes) * waiting
    # Experts' gradients are added up in a pass of their own.
    first = layout.stage_layers * layer + 12 * _parameters(layout)[1] / bandwidth
    last = first + 3 * multiply(model.hidden * layout.vocabulary)
    last += 40 * layout.tokens * layout.vocabulary / bandwidth
    # These go on beside the passes.
    every_time = exchange((0, 0, 4, 8)[layout.zero_stage])
    update = exchange((0, 6, 2, 0)[layout.zero_stage])
    return layout.step_seconds(max(first, every_time), max(last, every_time), update)
