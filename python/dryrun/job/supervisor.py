"""Runs a job from outside it, so that there is a report and nothing is left, however it ends.

The command's process forks a keeper, which forks the job's first process. The keeper outlives the
job, and clears up even if the command's process is killed.
"""

import contextlib
import dataclasses
import os
import pickle
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NoReturn

from dryrun import files, messages
from dryrun.errors import SetupError
from dryrun.job import forks, keeper, ranks, records, verdict
from dryrun.job.environment import Settings
from dryrun.job.program import Program
from dryrun.reports import snapshots, traces
from dryrun.reports.outputs import Outputs
from dryrun.runs import Options

_PROCESS_FILES = ("snapshot", "events", "trace")


@dataclasses.dataclass(frozen=True)
class Job:
    program: Program
    options: Options
    outputs: Outputs = dataclasses.field(default_factory=Outputs)
    # Whether a plain Python program runs in a fork, with this process's modules already loaded.
    shares_imports: bool = False
    keeps_new_files: bool = True
    # Called in the keeper, before the job starts.
    prepare: Callable[[], None] = lambda: None


@dataclasses.dataclass(frozen=True)
class Result:
    report: bytes
    # Of outputs that could not be written.
    errors: list[str]


def run(job: Job) -> Result:
    """Passes on the signals that ask this process to stop."""
    with started(job) as (process, result), contextlib.ExitStack() as handlers:
        for number in keeper.signals() - {signal.SIGCHLD}:
            before = signal.signal(number, lambda received, _: os.kill(process, received))
            handlers.callback(signal.signal, number, before)
        return result()


@contextlib.contextmanager
def started(job: Job) -> Iterator[tuple[int, Callable[[], Result]]]:
    """Gives the keeper's id, and a function that waits for the result."""
    with tempfile.TemporaryFile() as mailbox:

        def result() -> Result:
            os.waitid(os.P_PID, process, os.WEXITED | os.WNOWAIT)
            mailbox.seek(0)
            if not (content := mailbox.read()):
                raise SetupError("the process that kept the job was killed")
            answer: Result | SetupError = pickle.loads(content)
            if isinstance(answer, SetupError):
                raise answer
            return answer

        with forks.forked(lambda: _keep(job, mailbox)) as process:
            yield process, result


def _keep(job: Job, mailbox: IO[bytes]) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, keeper.signals())
    forks.adopt_orphans()
    # The job stays in the terminal's group, and the keeper survives that group being killed.
    group = os.getpgrp()
    os.setpgid(0, 0)
    job.prepare()
    answer: Result | SetupError
    try:
        with _scratch_folder() as folder:
            answer = _run_in(folder, job, group)
    except SetupError as error:
        answer = error
    except OSError as error:
        answer = SetupError(f"cannot keep the job's records in {tempfile.gettempdir()}: {error}")
    pickle.dump(answer, mailbox)
    mailbox.flush()


@contextlib.contextmanager
def _scratch_folder() -> Iterator[Path]:
    # LD_PRELOAD has no way to quote a path.
    usable = not set(tempfile.gettempdir()) & set(" :") and tempfile.gettempdir().isascii()
    folder = Path(tempfile.mkdtemp(prefix="dryrun-", dir=None if usable else "/tmp")).resolve()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _run_in(folder: Path, job: Job, group: int) -> Result:
    options = job.options.with_whole_paths()
    wanted = [name for name in ("html", *_PROCESS_FILES) if getattr(job.outputs, name)]
    settings = Settings(folder, options, os.getpid(), wanted)
    settings.publish()
    view = files.View(folder, options.allow_writes)

    def become_root() -> NoReturn:
        with contextlib.suppress(PermissionError):
            os.setpgid(0, group)
        try:
            os.environ.update(job.program.variables)
            view.enter()
            settings.enter()
            ranks.start_job(settings, Program(job.program.command), job.shares_imports)
        except SetupError as error:
            settings.refuse(str(error))

    report = messages.Report()
    try:
        ending = keeper.watch(settings, forks.fork(become_root))
        if settings.refusal.exists():
            raise SetupError(settings.refusal.read_text(encoding="utf-8"))
        everyone = records.read_all(folder)
        report.ParseFromString(verdict.merge(settings, everyone, ending))
    finally:
        view.close(report, keep=job.keeps_new_files)
    errors = [
        error
        for name in _PROCESS_FILES
        if name in wanted
        for error in _hand_over(everyone, name, getattr(job.outputs, name))
    ]
    return Result(report.SerializeToString(), errors)


def _hand_over(everyone: list[records.Record], name: str, path: Path) -> Iterator[str]:
    """The first rank's file goes to `path`, and the others' beside it. Yields the errors.

    The trace at `path` has all ranks.
    """
    writers = [each for each in everyone if not each.place or each.place.reported]
    writers = [each for each in writers if each.used_card] or writers[:1]
    writers.sort(key=lambda each: each.place.rank if each.place else 0)
    written: dict[str, Path] = {}
    taken = set()
    merges = name == "trace" and len(writers) > 1
    for index, writer in enumerate(writers):
        label = f"rank{writer.place.rank if writer.place else 0}"
        label = f"process{index}" if label in taken else label
        taken.add(label)
        target = path.with_stem(f"{path.stem}.{label}") if index or merges else path
        if not (writer.file(name).exists() and (writer.concluded or writer.file("last").exists())):
            print(f"dryrun: {target} was not written: its process was killed", file=sys.stderr)
            continue
        try:
            if name == "snapshot":
                snapshots.write(snapshots.to_pytorch(writer.file(name).read_bytes()), target)
                continue
            with writer.file(name).open("rb") as source, target.open("wb") as copy:
                shutil.copyfileobj(source, copy)
            written[label] = writer.file(name)
        except OSError as error:
            yield f"cannot write {target}: {error.strerror}"
    if merges:
        try:
            if not traces.merge(written, path):
                print(f"dryrun: {path} is cut short; each rank's file is whole", file=sys.stderr)
        except OSError as error:
            yield f"cannot write {path}: {error.strerror}"
