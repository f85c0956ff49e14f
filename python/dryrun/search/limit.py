"""Searches for one value's limit on each kind of card, showing the probes as they end."""

import contextlib
import dataclasses
import os
import pickle
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dryrun import _core, messages, runs, session
from dryrun.errors import SetupError
from dryrun.job import forks
from dryrun.job.program import Program
from dryrun.reports.outputs import Outputs
from dryrun.search.probe import Result, import_ahead, probe
from dryrun.search.strategy import Measurement, Strategy

CARDS = "cards"
# No other value would cure these.
_BROKEN = ("SyntaxError", "IndentationError", "ModuleNotFoundError", "ImportError")


@dataclasses.dataclass(frozen=True)
class Question:
    # Its arguments or variables have {name} where the value goes.
    program: Program
    options: session.Options
    name: str
    values: Sequence[int]
    share_imports: bool = True
    # Two runs of a user's program might want the same port or file.
    may_overlap: bool = False
    # Modules that the program is known to need. They load once, before its first run.
    imports: Sequence[str] = ()

    def at(self, device: str, value: int) -> tuple[Program, session.Options]:
        cards = value if self.name == CARDS else self.options.cards
        return (
            self.program.with_value(f"{{{self.name}}}", str(value)),
            dataclasses.replace(self.options, device=device, cards=cards),
        )


@dataclasses.dataclass(frozen=True)
class Answer:
    """Serialised messages, because it crosses from one process to another."""

    search: bytes
    # Of the best value, or else of the nearest miss, or else of the first rejection.
    report: bytes
    output: str


def search(question: Question, devices: Sequence[str], outputs: Outputs) -> list[Answer]:
    """`outputs` gets the first card's report, with every card's search."""
    kinds = {device: _check(question, device) for device in devices}
    _stop_by_interrupt()
    answers: dict[str, Answer] = {}
    with contextlib.ExitStack() as stack:
        waiting: list[Callable[[], dict[str, Answer]]] = []
        # PyTorch can simulate only one kind of card in a process.
        for kind in dict.fromkeys(kinds.values()):
            files = {device: Outputs() for device in devices if kinds[device] == kind}
            if devices[0] in files:
                files[devices[0]] = dataclasses.replace(outputs, json=None)
            waiting.append(stack.enter_context(_in_own_process(question, files, bool(waiting))))
            if not question.may_overlap:
                answers |= waiting.pop()()
        for wait in waiting:
            answers |= wait()
    report = messages.Report.FromString(answers[devices[0]].report)
    for device in kinds:
        report.searches.add().MergeFromString(answers[device].search)
    if report.searches[0].HasField("best_value"):
        report.best_value = report.searches[0].best_value
    Outputs(json=outputs.json).write_files(report.SerializeToString())
    return [answers[device] for device in kinds]


def exit_status(answers: Sequence[Answer]) -> int:
    searches = [messages.Search.FromString(answer.search) for answer in answers]
    if any(each.HasField("best_value") for each in searches):
        return 0
    results = {probe.result for each in searches for probe in each.probes}
    return 3 if messages.Probe.DOES_NOT_FIT in results else 1


def _stop_by_interrupt() -> None:
    """The exception leaves the blocks that end this process's children."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)


def _check(question: Question, device: str) -> str:
    """Returns the kind of card."""
    try:
        for value in (question.values[0], question.values[-1]):
            run = session.Run(question.at(device, value)[1])
        run.simulator.check_allocator_settings()
    except ValueError as error:
        raise SetupError(str(error)) from error
    return str(run.profile.device_type)


@contextlib.contextmanager
def _in_own_process(
    question: Question, files: dict[str, Outputs], holds_progress: bool
) -> Iterator[Callable[[], dict[str, Answer]]]:
    """Gives a function that waits for the answers, and meanwhile shows progress that was held."""

    def work() -> None:
        _stop_by_interrupt()
        if holds_progress:
            os.dup2(os.open(progress.name, os.O_WRONLY | os.O_APPEND), 2)
        # As torchrun does. OpenMP's threads do not survive a fork, and small values need none.
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        result: object
        try:
            if question.imports:
                import_ahead(question.imports, next(iter(files)))
            earlier: list[Any] = []
            result = {device: _search(question, device, files[device], earlier) for device in files}
        except SetupError as error:
            result = error
        pickle.dump(result, mailbox)
        mailbox.flush()

    def wait() -> dict[str, Answer]:
        has_exited = False
        while not has_exited:
            has_exited = forks.has_exited(child)
            sys.stderr.write(progress.read())
        mailbox.seek(0)
        if not mailbox.peek():
            raise SetupError("the search's own process died; --fresh keeps libraries out of it")
        result: dict[str, Answer] | SetupError = pickle.load(mailbox)
        if isinstance(result, SetupError):
            raise result
        return result

    with (
        tempfile.TemporaryFile() as mailbox,
        tempfile.NamedTemporaryFile("r", errors="replace") as progress,
        forks.forked(work) as child,
    ):
        yield wait


def _search(question: Question, device: str, outputs: Outputs, earlier: list[Any]) -> Answer:
    """`earlier` has other cards' probes, which predict this one's, and gains them."""
    profile = session.Run(session.Options(device=device)).profile
    card, capacity = profile.name, _core.parse_bytes(profile.memory)
    print(f"dryrun: probing {question.name} on a virtual {card}", file=sys.stderr)
    record = messages.Search(device=card, name=question.name)
    hints = {each.value: _load(each, capacity, question.options) for each in earlier}
    strategy = Strategy(question.values, question.name == CARDS, hints)
    results: dict[int, Result] = {}
    for value in strategy:
        started = time.monotonic()
        results[value] = probe(*question.at(device, value), Outputs(), question.share_imports)
        report = results[value].report
        described = record.probes.add(value=value)
        _judge(report, described)
        measurement = None
        if described.result != described.REJECTED:
            earlier.append(described)
            load = _load(described, capacity, question.options)
            measurement = Measurement(described.result == described.FITS, load)
        strategy.record(value, measurement)
        seconds = time.monotonic() - started
        label = f"{question.name}={value}"
        print(f"  {label:<14}{seconds:5.1f} s  {_describe(described)}", file=sys.stderr)
        idle = report.nothing_ran and not report.error
        if len(results) == 1 and (idle or any(f"{name}:" in report.error for name in _BROKEN)):
            break
    if strategy.best is not None:
        record.best_value = strategy.best
    record.notes.extend(_notes(question, strategy, record))
    if strategy.best is not None:
        record.notes.extend(_doubts(record, results[strategy.best].report))
    if strategy.first_failure is not None:
        record.notes.extend(
            _advice(record, strategy.first_failure, results[strategy.first_failure])
        )
    shown = strategy.best or strategy.first_failure or next(iter(results))
    if outputs != Outputs():
        probe(*question.at(device, shown), outputs, question.share_imports)
    result = results[shown]
    return Answer(record.SerializeToString(), result.report.SerializeToString(), result.output)


def _judge(report: Any, described: Any) -> None:
    """A run that fails after the card would have run out of memory counts as not fitting."""
    ran_out = report.outcome == report.DIED_OF_OUT_OF_MEMORY or any(
        not rank.fits for rank in report.ranks
    )
    ended_early = report.outcome in (report.FAILED, report.INTERRUPTED)
    refusal = next((finding.message for finding in report.findings if finding.refused), "")
    if report.nothing_ran or ((ended_early or refusal) and not ran_out):
        described.result = described.REJECTED
        described.error = report.error or refusal or "it put nothing on a card"
        return
    fits = not (ran_out or report.violations)
    described.result = described.FITS if fits else described.DOES_NOT_FIT
    described.error = "; ".join(report.violations)
    rank = messages.RankReport.FromString(_core.worst_rank(report.SerializeToString()))
    for figure in ("peak_allocated", "peak_reserved", "outside_allocator", "capacity"):
        setattr(described, f"{figure}_bytes", getattr(rank, f"{figure}_bytes"))


def _load(described: Any, capacity: int, options: session.Options) -> float:
    # Reserved memory says little near the limit, where the allocator gives its cache back.
    load: float = (described.peak_allocated_bytes + described.outside_allocator_bytes) / capacity
    if (budget := runs.size_of(options.budget)) is not None:
        load = max(load, described.peak_reserved_bytes / max(budget, 1))
    if margin := runs.size_of(options.margin):
        total = described.peak_reserved_bytes + described.outside_allocator_bytes
        load = max(load, total / max(capacity - margin, 1))
    return load


def need(described: Any) -> str:
    return _core.format_bytes(described.peak_reserved_bytes + described.outside_allocator_bytes)


def _describe(described: Any) -> str:
    if described.result == described.REJECTED:
        return f"skipped: {described.error[:200]}"
    verdict = "fits" if described.result == described.FITS else "does not fit"
    text = f"{verdict}: needs {need(described)} of {_core.format_bytes(described.capacity_bytes)}"
    return f"{text}; {described.error}" if described.error else text


def _doubts(record: Any, report: Any) -> list[str]:
    """What a row of the table would hide about the answer's run."""
    notes = []
    if cut_short := _core.step_limit_text(report.SerializeToString()):
        has_settled = any(note.code == "settled" for note in report.typed_notes)
        why = ", by when its memory had settled" if has_settled else ""
        notes.append(f"The answer holds {cut_short}{why}. Use --steps to run more.")
    notes += [
        f"Warning: on {record.device} with {record.name}={record.best_value}, {note.text}"
        for note in report.typed_notes
        if note.severity == note.WARNING
    ]
    return notes


def _advice(record: Any, value: int, miss: Result) -> list[str]:
    """A setting under which the nearest miss would fit."""
    failed = [rank.advice for rank in miss.report.ranks if not rank.fits]
    cures = [[other.alloc_conf for other in each.alternatives if other.fits] for each in failed]
    return [
        f"On {record.device}, a replay of {record.name}={value} fits with "
        f"{failed[0].variable}={settings}."
        for settings in (cures[0] if cures and not any(each.partial for each in failed) else ())
        if all(settings in cure for cure in cures)
    ][:1]


def _notes(question: Question, strategy: Strategy, record: Any) -> list[str]:
    peaks = [p.peak_allocated_bytes for p in record.probes if p.result != p.REJECTED]
    notes = []
    if peaks and strategy.gave_up:
        notes.append(
            f"The program rejected so many values of {question.name} that the search gave up on "
            "those near the answer."
        )
    if len(peaks) > 1 and len(set(peaks)) == 1:
        notes.append(f"Warning: peak memory did not depend on {question.name}.")
    return notes
