"""One report from the records of all a job's processes."""

import collections
import dataclasses
import json
import re
import signal
from typing import Any

from google.protobuf.message import DecodeError

from dryrun import _core, messages
from dryrun.job import forks
from dryrun.job.environment import Settings
from dryrun.job.keeper import Ending
from dryrun.job.records import Record
from dryrun.runs import Run, printable
from dryrun.serving import figures

_Report = messages.Report


@dataclasses.dataclass(frozen=True)
class _Part:
    """A process, a rank or a cluster, as `_core.merge_processes` takes it."""

    report: bytes
    name: str
    # From its first use of a card.
    started: float
    ended: float


def merge(settings: Settings, records: list[Record], ending: Ending) -> bytes:
    run = Run(dataclasses.replace(settings.options, cards=None, ranks=None))
    at_step_limit = settings.step_limit_mark.exists()
    parts = []
    clusters: dict[tuple[str, int], dict[tuple[int, bool], list[_Part]]]
    clusters = collections.defaultdict(lambda: collections.defaultdict(list))
    renumbers = len({each.visible_cards for each in records if each.used_card}) > 1
    dismissed = {process for record in records for process in record.stopped}
    for record in records:
        stopping = _stopping(record, ending, at_step_limit)
        if record.pid in dismissed and not record.concluded:
            stopping = _Report.INTERRUPTED, "another rank failed"
        part = _part_of(record, run, stopping, renumbers)
        if (place := record.place) and place.cards > 1:
            clusters[place.cluster, place.cards][place.rank, place.reported].append(part)
        elif record.matters or record.file("report").exists() or _has_failed(part):
            parts.append(part)
    parts += [_merge_ranks(ranks, cards) for (_, cards), ranks in clusters.items()]
    was_stopped = _was_ended_by_load(settings, records) or _was_stopped_while_serving(
        records, ending
    )
    if reason := _why_unfinished(settings, ending, was_stopped):
        parts.insert(0, _Part(run.own_report(_Report.INTERRUPTED, reason), "the job", 0, 0))
    parts = parts or [_Part(run.own_report(_Report.FINISHED, ""), "the command", 0, 0)]
    failure = (
        _describe(ending.status) if ending.status and not (at_step_limit or was_stopped) else ""
    )
    report = _merge(parts, failure and f"the command {failure}").report
    for code, (text, is_warning) in _notes(settings, records, ending).items():
        report = _core.with_note(report, code, text, warning=is_warning)
    whole = _Report.FromString(report)
    figures.add_to(whole, settings.folder)
    return bytes(whole.SerializeToString())


def _was_ended_by_load(settings: Settings, records: list[Record]) -> bool:
    """False if that cut off other work, such as a second engine."""
    if not settings.load_served_mark.exists():
        return False
    parents = json.loads(settings.load_served_mark.read_text() or "[]")
    unfinished = (each for each in records if each.matters and not each.concluded)
    return all(each.serves or each.pid in parents for each in unfinished)


def _was_stopped_while_serving(records: list[Record], ending: Ending) -> bool:
    """That is how a server ends."""
    by_signal = {status for each in forks.STOP_SIGNALS for status in (-each, 128 + each)}
    return (
        (ending.was_only_serving if ending.interrupt else ending.status in by_signal)
        and any(each.awaits_stop for each in records)
        and all(each.serves for each in records if each.used_card)
    )


def _why_unfinished(settings: Settings, ending: Ending, was_stopped: bool) -> str:
    if ending.interrupt and not was_stopped:
        return f"it was interrupted by {ending.interrupt.name}"
    if ending.gave_up:
        return "work in the background had not reached a card after a minute; make the command wait"
    remote = set(_skipped(settings)) - {"scp", "sftp"}
    if any(settings.folder.glob("first-node-of-*")):
        # They would have started the other nodes, for which this one's launcher stands.
        remote -= {"ssh", "rsh", "pdsh"}
    return f"what it gave to {min(remote)} did not run" if remote else ""


def _skipped(settings: Settings) -> list[str]:
    return sorted(path.name.partition("-")[2] for path in settings.folder.glob("skipped-*"))


def _stopping(record: Record, ending: Ending, at_step_limit: bool) -> tuple[int, str] | None:
    """The outcome and error of a process that dryrun stopped, or None if it ended otherwise."""
    if record.at_step_limit:
        return record.outcome, record.error
    if record.concluded or record.pid not in ending.stopped:
        return None
    is_left = not record.matters or record.is_daemon or record.serves
    if is_left or ending.interrupt or ending.status:
        return _Report.FINISHED, ""
    if at_step_limit:
        return _Report.STOPPED_AT_STEP_LIMIT, ""
    return _Report.INTERRUPTED, "it was still running, and idle, when the command had ended"


def _part_of(record: Record, run: Run, stopping: tuple[int, str] | None, renumbers: bool) -> _Part:
    """With `renumbers`, cards get the host's numbers, because processes see different ones."""
    file = record.file("report" if record.concluded else "last")
    try:
        report = _Report.FromString(file.read_bytes())
    except (OSError, DecodeError):
        report = None
    if report is not None and not report.format_version:
        report = None
    outcome, error = stopping or _own_ending(record, report)
    if report is None and record.used_card and outcome < _Report.INTERRUPTED:
        outcome, error = _Report.FAILED, "its report was lost; is the temporary folder full?"
    ended = (file if report is not None else record.file("json")).stat().st_mtime
    if report is None or (record.is_forked and not record.used_card):
        report = _Report.FromString(run.own_report(outcome, error))
    report.outcome, report.error = outcome, error
    visible = [int(number) for number in re.findall(r"\b\d{1,4}\b", record.visible_cards)]
    for card in report.ranks:
        if renumbers and card.device_index < len(visible):
            card.device_index = visible[card.device_index]
    started = record.file("used").stat().st_mtime if record.used_card else ended
    return _Part(report.SerializeToString(), printable(record.name), started, ended)


def _own_ending(record: Record, last_words: Any) -> tuple[int, str]:
    outcome, error = record.outcome, record.error
    status = record.file("status").read_text() if record.file("status").exists() else ""
    if record.concluded and status == "0":
        outcome, error = record.ending_without_error
    elif not record.concluded and last_words is not None:
        outcome, error = last_words.outcome, last_words.error
    elif outcome == _Report.FINISHED and record.matters:
        if status not in ("", "0"):
            outcome, error = _Report.FAILED, f"it {_describe(int(status))}"
        elif not record.concluded:
            outcome, error = _Report.FAILED, "its process was killed, and left no report"
    is_helper = record.is_one_liner and not record.used_card
    # A pool ends its workers by a signal.
    is_dismissed = outcome == _Report.INTERRUPTED and (
        record.is_daemon or record.serves or not record.matters
    )
    return (_Report.FINISHED, "") if is_helper or is_dismissed else (outcome, error)


def _has_failed(part: _Part) -> bool:
    return bool(_Report.FromString(part.report).outcome >= _Report.INTERRUPTED)


def _describe(status: int) -> str:
    if status < 0:
        return f"was ended by a signal ({signal.strsignal(-status)})"
    return f"exited with status {status}"


def _merge(parts: list[_Part], error: str = "") -> _Part:
    report = _core.merge_processes([dataclasses.astuple(part) for part in parts], error)
    return _spanning(report, parts[0].name, parts)


def _merge_ranks(ranks: dict[tuple[int, bool], list[_Part]], cards: int) -> _Part:
    merged = {place: _merge(parts) for place, parts in ranks.items()}
    # The first rank to fail is the likeliest cause of the others' failures.
    order = sorted(merged, key=lambda place: merged[place].ended)
    report = _core.merge_reports([(*place, merged[place].report) for place in order], cards)
    return _spanning(report, merged[order[0]].name, list(merged.values()))


def _spanning(report: bytes, name: str, parts: list[_Part]) -> _Part:
    users = [part for part in parts if part.started < part.ended] or parts
    failures = [part.ended for part in parts if _has_failed(part)]
    ended = min(failures) if failures else max(part.ended for part in users)
    return _Part(report, name, min(part.started for part in users), ended)


def _notes(
    settings: Settings, records: list[Record], ending: Ending
) -> dict[str, tuple[str, bool]]:
    notes = {code: note for record in records for code, note in record.notes.items()}
    if skipped := _skipped(settings):
        notes["remote_command"] = (
            f"the job's calls of {', '.join(skipped)} were skipped, because a dry run contacts no "
            "other host. Give it one node's command, whose launcher stands for all nodes.",
            True,
        )
    if settings.options.load is not None and not any(settings.folder.glob("serving-*")):
        notes["unused_load"] = ("--load had no effect, because no engine of vLLM's started.", True)
    if settings.load_served_mark.exists():
        notes["ended_by_load"] = (
            "--load ended the job once it was served, so nothing after the engine's start ran.",
            # A server has nothing after it.
            records[0].name.partition(".")[0] != "vllm",
        )
    users = [each for each in records if each.used_card and each.file("report").exists()]
    ranks = [each for each in users if each.place and each.place.cards > 1]
    if any(_overlap(rank, other) for rank in ranks for other in users if other not in ranks):
        notes["beside_a_cluster"] = (
            "a process used a card while a cluster's ranks ran. It is added only to rank 0, and "
            "only on the same card; if it shares another rank's card, that card needs more.",
            True,
        )
    names = ending.stopped | {each.pid: each.name for each in records}
    left = {names[process] for process in ending.stopped}
    if left and ending.status == 0 and not settings.step_limit_mark.exists():
        notes["left_running"] = (
            "these were still running when the command had ended, and were stopped: "
            f"{printable(', '.join(sorted(left)))}.",
            True,
        )
    return notes


def _overlap(*records: Record) -> bool:
    starts, ends = (
        [each.file(end).stat().st_mtime for each in records] for end in ("used", "report")
    )
    return max(starts) < min(ends)
