"""The answers of a search, side by side."""

from collections.abc import Sequence
from typing import Any

from dryrun import _core, messages
from dryrun.reports import columns
from dryrun.search import limit


def render(answers: Sequence[limit.Answer]) -> str:
    searches = [messages.Search.FromString(answer.search) for answer in answers]
    name = searches[0].name
    title = "FEWEST CARDS" if name == limit.CARDS else f"LARGEST {name.upper()}"
    rows = [["CARD", title, "NEEDS", "CAPACITY", "STEP (ESTIMATE)", "LIMIT"]]
    rows += [_row(search, answer.report) for search, answer in zip(searches, answers, strict=True)]
    lines = columns.align(rows, str.ljust)
    lines += dict.fromkeys(note for search in searches for note in search.notes)
    return "\n".join(lines)


def _row(search: Any, report: bytes) -> list[str]:
    failures = [probe for probe in search.probes if probe.result == probe.DOES_NOT_FIT]
    sign = -1 if search.name == limit.CARDS else 1
    miss = min(failures, key=lambda probe: sign * probe.value, default=None)
    if miss is not None:
        bound = f"{search.name}={miss.value} does not fit: it needs {limit.need(miss)}"
        bound += f"; {miss.error}" if miss.error else ""
    elif any(sign * probe.value > sign * search.best_value for probe in search.probes):
        bound = "the program rejects the rest"
    elif search.name == limit.CARDS and search.best_value == 1:
        bound = "-"
    else:
        bound = "the end of the range"
    if not search.HasField("best_value"):
        capacity = "-" if miss is None else _core.format_bytes(miss.capacity_bytes)
        idle = messages.Report.FromString(report)
        cause = "nothing ran" if idle.nothing_ran and not idle.error else "the program failed"
        if any(finding.refused for finding in idle.findings):
            cause = "the card refuses a call"
        return [search.device, "none", "-", capacity, "-", bound if miss else cause]
    rank = messages.RankReport.FromString(_core.worst_rank(report))
    seconds = rank.estimated_step_seconds
    return [
        search.device,
        str(search.best_value),
        limit.need(rank),
        _core.format_bytes(rank.capacity_bytes),
        _core.format_seconds(seconds) if seconds else "-",
        bound,
    ]
