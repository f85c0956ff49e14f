"""The layouts of a plan, as the rows of a table."""

from typing import Any

from dryrun import _core

LEGEND = (
    "DP, TP, PP and EP are the degrees of data, tensor, pipeline and expert parallelism. "
    "ZeRO stage 3 is FSDP."
)


def rows(report: Any) -> list[list[str]]:
    """The first has the headings."""
    headings = "# DP TP PP EP ZERO MICRO-BATCH RECOMPUTE NEEDS STEP TOKENS/S MFU DAYS"
    table = [headings.split()]
    for place, row in enumerate(report.layouts, 1):
        degrees = row.data_parallel, row.tensor_parallel, row.pipeline_parallel, row.expert_parallel
        table.append(
            [
                str(place) if row.fits else "too big",
                *map(str, (*degrees, row.zero_stage, row.micro_batch)),
                "yes" if row.recomputes else "no",
                _core.format_bytes(row.need_bytes),
                _core.format_seconds(row.throughput.step_seconds),
                f"{row.throughput.tokens_per_second:,.0f}",
                f"{row.throughput.mfu:.1%}",
                f"{row.days:,.1f}" if row.days >= 1 else f"{row.days:.2g}",
            ]
        )
    return table if report.layouts[0].days else [row[:-1] for row in table]
