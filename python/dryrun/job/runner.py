"""Runs the user's program in this process, as `python` would, and reports however it ends."""

import dataclasses
import importlib.machinery
import importlib.util
import os
import runpy
import signal
import sys
import threading
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from dryrun import _core, session
from dryrun.errors import RunAborted, SetupError, StepLimitReached
from dryrun.job import progress, supervisor
from dryrun.reports import snapshots
from dryrun.reports.outputs import Outputs


@dataclasses.dataclass(frozen=True)
class Program:
    target: str
    is_module: bool
    arguments: Sequence[str]

    @classmethod
    def find(cls, module: str | None, arguments: Sequence[str]) -> "Program":
        if module is not None:
            sys.path[0] = str(Path.cwd())
            if not _module_exists(module):
                raise SetupError(f"no module named {module}")
            return cls(module, True, arguments)
        if not arguments:
            raise SetupError("give a script to run, or -m MODULE")
        script = Path(arguments[0])
        if script.is_dir() and not (script / "__main__.py").exists():
            raise SetupError(f"cannot run {script}: it is a folder with no __main__.py")
        if not os.access(script, os.R_OK):
            reason = "it cannot be read" if script.exists() else "no such file"
            raise SetupError(f"cannot run {script}: {reason}")
        sys.path[0] = str(script.resolve().parent)
        return cls(arguments[0], False, arguments[1:])

    def launch(self) -> None:
        sys.argv = [self.target, *self.arguments]
        if self.is_module:
            runpy.run_module(self.target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(self.target, run_name="__main__")


_core.set_launcher(Program.launch.__code__)


def _module_exists(name: str) -> bool:
    """Looks without importing: a package's __init__ must not run before the card is attached."""
    spec = importlib.util.find_spec(name.partition(".")[0]) if name[:1] not in ("", ".") else None
    for part in name.split(".")[1:]:
        folders = spec and spec.submodule_search_locations
        spec = importlib.machinery.PathFinder.find_spec(part, list(folders)) if folders else None
    return spec is not None


def execute(program: Program, run: session.Run, outputs: Outputs) -> int:
    """Returns the exit status."""
    if run.cluster.cards > 1 and not run.cluster.is_supervised:
        return supervisor.supervise(program, run, outputs)
    session.start(run)
    outputs.begin(run.simulator)
    if outputs.events or outputs.snapshot:
        run.simulator.start_trace(str(outputs.events or run.scratch / f"events-{os.getpid()}"))
        run.traced = True

    def conclude(error: BaseException | None) -> int:
        snapshot = run.simulator.snapshot(True) if outputs.snapshot else b""
        run.simulator.stop_trace()
        outputs.end(run.simulator)
        report = run.finish(error)
        if outputs.snapshot:
            snapshots.write(snapshots.to_pytorch(snapshot), outputs.snapshot)
        return outputs.deliver(report)

    exit_now = os._exit

    def report_and_exit(status: int) -> NoReturn:
        exit_now(conclude(SystemExit(status)) if run.in_own_process else status)

    def interrupt(number: int, _frame: object) -> None:
        if run.in_own_process:
            raise KeyboardInterrupt
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    os._exit = report_and_exit
    run.cleanup.callback(setattr, os, "_exit", exit_now)
    signal.signal(signal.SIGTERM, interrupt)
    _core.report_on_crash(str(outputs.json or ""))
    try:
        with progress.shown(run.simulator):
            program.launch()
            _join_threads()
    except (SetupError, RunAborted) as error:
        run.finish()
        raise SetupError(str(error)) from error
    except BaseException as error:
        if not run.in_own_process:
            raise
        _print_ending(error)
        return conclude(error)
    return conclude(None) if run.in_own_process else 0


def _join_threads() -> None:
    """Python would wait for these. Idle pool workers end only with the interpreter."""
    for thread in threading.enumerate():
        work = getattr(thread, "_target", None) or thread.run
        is_pool = getattr(work, "__module__", "").startswith("concurrent.")
        if not (thread.daemon or is_pool or thread is threading.current_thread()):
            thread.join()


def _print_ending(error: BaseException) -> None:
    if isinstance(error, SystemExit):
        if not isinstance(error.code, int | None):
            print(error.code, file=sys.stderr)
    elif not isinstance(error, StepLimitReached):
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_globals.get("__name__") in (
            __name__,
            "runpy",
        ):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
