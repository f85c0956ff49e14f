"""The life of one Python process of a job: on the card from its start, and reporting at its end."""

import atexit
import contextlib
import dataclasses
import json
import os
import runpy
import signal
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from dryrun import _core, patching, session
from dryrun.cluster.peers import SupervisedPeers
from dryrun.errors import SetupError, StepLimitReached
from dryrun.job import activity, launchers, roll_call
from dryrun.job.environment import RANK_VARIABLE, Settings
from dryrun.job.records import Place, Record
from dryrun.patching import ACCURACY, Hook, Wrap, Wrapper
from dryrun.runs import VISIBLE_CARDS, Run

_FRAMEWORKS = ("torch", "mindspore")


def attach() -> None:
    """Called before the program's first line."""
    if not sys.argv[0].startswith(("/", "-")):
        _core.name_script(f"{Path.cwd()}/{sys.argv[0]}", sys.argv[0])
    _Process(Settings.inherited(), sys.orig_argv[1:]).start()


def run_in_this_process(arguments: Sequence[str]) -> NoReturn:
    """What `python ARGUMENTS` would do in a job, but with the modules that are already loaded."""
    process = _Process(Settings.inherited(), arguments)
    process.start()
    if torch := sys.modules.get("torch"):
        # OpenMP's threads do not survive a fork, and it would wait for them for ever.
        torch.set_num_threads(1)
    status: object = 0
    try:
        _launch(arguments)
    except SystemExit as error:
        status = error.code
    except BaseException as error:
        status, sys.last_value = 1, error
        sys.excepthook(type(error), error, error.__traceback__)
    if not isinstance(status, int | None):
        print(status, file=sys.stderr)
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    os._exit(status or 0 if isinstance(status, int | None) else 1)


def _launch(arguments: Sequence[str]) -> None:
    if arguments[0] == "-m":
        sys.argv, sys.path[0] = list(arguments[1:]), str(Path.cwd())
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = list(arguments), str(Path(arguments[0]).resolve().parent)
        runpy.run_path(arguments[0], run_name="__main__")


_core.set_launcher(_launch.__code__)


class _Process:
    def __init__(self, settings: Settings, arguments: Sequence[str]) -> None:
        self._settings = settings
        given = os.environ.get(RANK_VARIABLE)
        place = Place(**json.loads(given)) if given else None
        cards, ranks = (place.cards, str(place.rank)) if place else (None, None)
        options = dataclasses.replace(settings.options, cards=cards, ranks=ranks)
        self._run = run = Run(options, job_folder=settings.folder)
        run.abort, run.on_step_limit = self._settings.refuse, self._reach_step_limit
        run.on_serving, run.on_load_served = self._begin_serving, self._end_job
        run.cluster.roll_call = self._find_other_ranks
        if place:
            # Whole lines keep the ranks' output apart.
            if hasattr(sys.stdout, "reconfigure"):
                sys.stdout.reconfigure(line_buffering=True, write_through=False)
            run.cluster.name = place.cluster
            run.cluster.peers = SupervisedPeers(
                place.rank, place.simulated, settings.folder / place.cluster
            )
        self._record = Record.new(settings.folder, _name_of(arguments))
        self._record.place = place
        is_worker = "--multiprocessing-fork" in arguments
        self._record.is_one_liner = self._record.name == "python -c" and not is_worker

    def start(self) -> None:
        # The first to be registered runs last.
        atexit.register(self._end_interpreter)
        os.register_at_fork(after_in_child=self._start_fork)
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, self._interrupt)
        self._begin_record()
        try:
            session.start(self._run)
        except SetupError as error:
            self._settings.refuse(str(error))
        patching.apply(
            self._run,
            [
                *(Hook(ACCURACY, name, self._note_framework) for name in _FRAMEWORKS),
                Wrap(ACCURACY, "sys:excepthook", self._print_ending, copies=False),
                Wrap(ACCURACY, "os:_exit", self._exit, copies=False),
                Wrap(ACCURACY, "os:execv", self._exec, copies=False),
                Wrap(ACCURACY, "os:execve", self._exec, copies=False),
                Wrap(ACCURACY, "multiprocessing.process:BaseProcess._bootstrap", self._work),
                *launchers.PATCHES,
            ],
        )

    def _begin_record(self) -> None:
        record, simulator, outputs = self._record, self._run.simulator, self._settings.outputs
        record.save()
        _core.keep_last_words(simulator, os.fsencode(record.stem), "snapshot" in outputs)
        if "html" in outputs:
            simulator.keep_history()
        if "trace" in outputs:
            simulator.start_kernel_trace(str(record.file("trace")))
        if "events" in outputs or "snapshot" in outputs:
            simulator.start_trace(str(record.file("events")))
            self._run.traced = True

    def _start_fork(self) -> None:
        parent = self._record
        for descriptor in Path("/proc/self/fd").iterdir() if self._settings.outputs else ():
            # What the parent has buffered for its traces is its own to write.
            if str(descriptor.resolve()).startswith(parent.stem):
                os.dup2(null := os.open(os.devnull, os.O_WRONLY), int(descriptor.name))
                os.close(null)
        self._record = Record.new(self._settings.folder, f"a fork of {parent.name}")
        self._record.place, self._record.is_forked = parent.place, True
        self._record.is_one_liner = parent.is_one_liner
        self._run.failure = None
        self._begin_record()

    def _note_framework(self, _run: Run, _framework: Any) -> None:
        if not self._record.has_framework:
            # Announce the dry run only when a framework loads, so that helper scripts stay quiet.
            self._run.announce()
            self._record.has_framework = True
            self._save()

    def _save(self) -> None:
        variable = VISIBLE_CARDS[self._run.profile.device_type]
        self._record.visible_cards = os.environ.get(variable, "")
        cluster = self._run.cluster
        if cluster.cards > 1 and not cluster.is_supervised:
            self._record.place = Place(cluster.name, cluster.cards, cluster.peers.rank)
        self._record.save()

    def _find_other_ranks(self, address: str, rank: int, cards: int) -> tuple[str, list[int]]:
        cluster, present = roll_call.answer(self._settings, address, rank, cards)
        self._record.place = Place(cluster, cards, rank)
        self._record.save()
        return cluster, present

    def _interrupt(self, number: int, frame: Any) -> None:
        """The program may catch KeyboardInterrupt, and end as if it had done its work."""
        self._run.fail(KeyboardInterrupt())
        signal.default_int_handler(number, frame)

    def _reach_step_limit(self) -> None:
        """Records the outcome now, because any later error is caused by our stopping early."""
        if not self._record.at_step_limit:
            self._record.outcome, self._record.error = self._run.ending(StepLimitReached())
            self._record.at_step_limit = True
        self._save()
        self._settings.step_limit_mark.touch()

    def _begin_serving(self, awaits_stop: bool) -> None:
        """It may be killed, as an engine that is slow to stop is. So it reports now and then."""
        record, run = self._record, self._run
        record.serves = True
        record.awaits_stop |= awaits_stop
        with contextlib.suppress(OSError):
            record.file("draft").write_bytes(run.own_report(*run.ending(KeyboardInterrupt())))
            record.file("draft").replace(record.file("last"))
        self._save()

    def _end_job(self) -> None:
        self._conclude(None)
        parents = activity.ancestors(os.getpid())
        self._settings.load_served_mark.write_text(json.dumps(sorted(parents)))
        os.kill(self._settings.keeper, signal.SIGTERM)
        threading.Event().wait()

    def _print_ending(self, original: Wrapper, kind: type, error: Any, frames: Any) -> None:
        if isinstance(error, SetupError):
            self._settings.refuse(str(error))
        original(kind, error, frames)

    def _work(self, original: Wrapper, worker: Any, /, *args: Any, **kwargs: Any) -> Any:
        """multiprocessing prints a worker's error, and keeps it from everyone."""
        run_target = worker.run

        def run() -> None:
            try:
                run_target()
            except SetupError as error:
                self._settings.refuse(str(error))
            except BaseException as error:
                self._run.fail(error)
                raise

        self._record.name, self._record.is_one_liner = worker.name, False
        self._record.is_daemon = worker.daemon
        self._save()
        worker.run = run
        return original(worker, *args, **kwargs)

    def _exec(self, original: Wrapper, /, *args: Any) -> None:
        before = dataclasses.replace(self._record)
        if self._record.matters:
            self._conclude(None)
        try:
            original(*args)
        finally:
            # It failed, as it does for each folder on PATH that lacks the program.
            self._record = before
            before.save()

    def _exit(self, original: Wrapper, status: int) -> None:
        with contextlib.suppress(OSError):
            self._record.file("status").write_text(str(status))
        self._end(None)
        original(status)

    def _end_interpreter(self) -> None:
        # An interactive session keeps the last error that it survived.
        self._end(None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))

    def _end(self, error: BaseException | None) -> None:
        if isinstance(error, SetupError):
            self._settings.refuse(str(error))
        if self._record.concluded or self._record.pid != os.getpid():
            return
        self._conclude(error)
        for stream in (sys.stdout, sys.stderr) if not self._record.is_forked else ():
            with contextlib.suppress(Exception):
                stream.flush()
        # Its parent would go on to work that needs the steps which were not taken.
        while self._record.at_step_limit and os.getppid() != self._settings.keeper:
            threading.Event().wait(1)

    def _conclude(self, error: BaseException | None) -> None:
        """The run stays attached, because destructors and late threads still use it."""
        run, record = self._run, self._record
        if not record.at_step_limit:
            record.outcome, record.error = run.ending(error)
            record.ending_without_error = run.ending(None)
        if record.used_card or not record.is_forked:
            self._close_traces()
            with contextlib.suppress(OSError):
                record.file("report").write_bytes(run.own_report(record.outcome, record.error))
        record.concluded = True
        self._save()

    def _close_traces(self) -> None:
        simulator = self._run.simulator
        try:
            if "snapshot" in self._settings.outputs:
                self._record.file("snapshot").write_bytes(simulator.snapshot(True))
            simulator.stop_trace()
            simulator.stop_kernel_trace()
        except (RuntimeError, OSError) as error:
            self._run.warn("incomplete_trace", f"a trace is incomplete: {error}.")


def _name_of(arguments: Sequence[str]) -> str:
    """The script or module among an interpreter's arguments."""
    words = iter(arguments)
    for word in words:
        if word in ("-W", "-X"):
            next(words, "")
        elif not word.startswith("-"):
            return Path(word).name
        elif word.endswith("c") and not word.startswith("--"):
            return "python -c"
    return "python"
