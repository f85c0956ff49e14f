"""The report as one HTML file that needs no network."""

import json
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from dryrun import _core, messages
from dryrun.reports import layouts

# With Plotly's 5 MB, these keep the page under 10 MB whatever the job.
_MOST_BLOCKS = 30_000
_MOST_BYTES_OF_NAMES = 1_000_000
_MOST_ROWS = 200
_LONGEST_TEXT = 300
# The parts of the text that the page shows under its verdict.
_TIMED_SECTIONS = ("Step time:", "Serving with", "Load:")


def render(serialized: bytes) -> str:
    report = messages.Report.FromString(serialized)
    # The charts show the rank that decides the verdict.
    rank = messages.RankReport.FromString(_core.worst_rank(serialized)) if report.ranks else None
    parts = _core.peak_parts(rank.peak.SerializeToString()) if rank else []
    text = _core.render_text(serialized)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["size"] = _core.format_bytes
    environment.filters["seconds"] = _core.format_seconds
    environment.filters["holder"] = lambda holder: (holder.name, holder.bytes)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template("report.html").render(
        report=report,
        rank=rank,
        parts=parts,
        verdict=text.partition("\n")[0].removeprefix("dryrun: "),
        text=text,
        timed_sections=[each for each in text.split("\n\n") if each.startswith(_TIMED_SECTIONS)],
        passed=_core.exit_status(serialized) == 0,
        charts=_chart_data(report, rank, parts) if rank and rank.history.samples else None,
        layouts=layouts.rows(report) if report.layouts else None,
        legend=layouts.LEGEND,
        plotly=get_plotlyjs,
        most_rows=_MOST_ROWS,
        longest_text=_LONGEST_TEXT,
    )


def _chart_data(report: Any, rank: Any, parts: list[tuple[str, int]]) -> dict[str, Any]:
    names = {"": 0}
    room = _MOST_BYTES_OF_NAMES

    def number(name: str) -> int:
        nonlocal room
        if name not in names and room > 0:
            room -= len(json.dumps(name))
            names[name] = len(names)
        return names.get(name, 0)

    def label(block: Any) -> list[int]:
        return [number(name[-_LONGEST_TEXT:]) for name in (block.location, block.module)]

    segments = []
    blocks = 0
    for segment in sorted(rank.history.segments, key=lambda segment: -segment.size):
        kept = sorted(segment.blocks, key=lambda block: -block.size)[: _MOST_BLOCKS - blocks]
        blocks += len(kept)
        rows = [[block.offset, block.size, block.category, *label(block)] for block in kept]
        segments.append({"size": segment.size, "blocks": rows})
        if blocks == _MOST_BLOCKS:
            break
    return {
        "categories": [name for name, _ in parts],
        "capacity": rank.capacity_bytes,
        "budget": report.budget_bytes,
        "samples": [
            {
                "allocation": sample.allocation,
                "step": sample.step,
                "bytes": [
                    *sample.bytes,
                    sample.reserved_bytes - sum(sample.bytes),
                    sample.outside_allocator_bytes,
                ],
            }
            for sample in rank.history.samples
        ],
        "segments": segments,
        "omitted_blocks": sum(len(segment.blocks) for segment in rank.history.segments) - blocks,
        "names": list(names),
    }
