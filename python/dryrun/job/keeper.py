"""Waits for a job's processes, decides when the job is over, and ends all that remain."""

import contextlib
import dataclasses
import os
import signal
import time

import psutil

from dryrun import _core
from dryrun.job import activity, forks, records
from dryrun.job.environment import Settings

_POLL_SECONDS = 0.05
# For Python to print where Ctrl-C found it.
_TRACEBACK_SECONDS = 0.5
# For processes to leave their reports.
_COLLECT_SECONDS = 10.0
# How long every process must be idle before the job counts as over. The shorter time applies once
# every process that affects the verdict has reached the step limit.
_QUIET_SECONDS, _BRIEF_QUIET_SECONDS = 3.0, 0.25
# For a process at the step limit to run its handlers.
_UNWIND_SECONDS = 10.0
# For a process in the background to get to the card, once the command has ended.
_BACKGROUND_SECONDS = 60.0


@dataclasses.dataclass
class Ending:
    # The command's, or None if it was stopped. Minus a signal's number if that ended it.
    status: int | None = None
    # The signal that the user sent.
    interrupt: signal.Signals | None = None
    # Whether by then the job was nothing but servers, which have no end of their own.
    was_only_serving: bool = False
    # The names of the processes that were still running, by id.
    stopped: dict[int, str] = dataclasses.field(default_factory=dict)
    # Whether some of them were still working in the background, and had not reached a card.
    gave_up: bool = False


def watch(settings: Settings, root: int) -> Ending:
    """Requires that this process adopts orphans, and has blocked the signals below."""
    keeper = _Keeper(settings, root)
    try:
        keeper.wait()
    finally:
        keeper.stop_all()
    return keeper.ending


def signals() -> set[signal.Signals]:
    """Under nohup, SIGHUP stays ignored."""
    is_ignored = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return {signal.SIGCHLD, *forks.STOP_SIGNALS} - ({signal.SIGHUP} if is_ignored else set())


class _Keeper:
    def __init__(self, settings: Settings, root: int) -> None:
        self._settings, self._root = settings, root
        self._activity = activity.Activity(os.getpid())
        self._ending_since: float | None = None
        self.ending = Ending()

    def wait(self) -> None:
        while self._reap() and not self._is_over():
            received = signal.sigtimedwait(signals(), _POLL_SECONDS)
            if not received or received.si_signo == signal.SIGCHLD:
                continue
            if not self.ending.interrupt:
                self.ending.was_only_serving = self._is_only_serving()
            is_first_ctrl_c = received.si_signo == signal.SIGINT and not self.ending.interrupt
            self.ending.interrupt = signal.Signals(received.si_signo)
            if not (is_first_ctrl_c and os.isatty(0)):
                time.sleep(_TRACEBACK_SECONDS if is_first_ctrl_c else 0)
                return
            # The terminal has sent it to the job too, where a debugger or a handler may want it.
            with contextlib.suppress(OSError):
                os.write(2, b"\ndryrun: press Ctrl-C again to end the job at once\n")

    def _is_only_serving(self) -> bool:
        """Beside servers and their children, there are only the shells that wait for them."""
        python = {each.pid: each for each in records.read_all(self._settings.folder)}
        running = activity.descendants(os.getpid())
        servers = {each.pid for each in running if each.pid in python}
        servers = {process for process in servers if python[process].awaits_stop}
        shells = {parent for each in servers for parent in activity.ancestors(each)} - set(python)
        return bool(servers) and all(
            each.pid in shells
            or servers & {each.pid, *activity.ancestors(each.pid)}
            or _name_while_running(each) in ("", "tee")
            for each in running
        )

    def _reap(self) -> bool:
        """Returns whether any process is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._root:
                    self.ending.status = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:
            return False
        return True

    def _is_over(self) -> bool:
        if self.ending.status or self._settings.refusal.exists():
            return True
        at_step_limit = self._settings.step_limit_mark.exists()
        if self.ending.status is None and not at_step_limit:
            return False
        self._ending_since = self._ending_since or time.monotonic()
        waited = time.monotonic() - self._ending_since
        running = {process.pid for process in activity.descendants(os.getpid())}
        live = [each for each in records.read_all(self._settings.folder) if each.pid in running]
        if at_step_limit:
            return self._rest_is_idle(live, waited)
        # The command has ended, and left something in the background.
        if any(each.used_card for each in live):
            self._ending_since = None
        elif waited > _BACKGROUND_SECONDS:
            self.ending.gave_up = True
        return self.ending.gave_up or self._activity.quiet_seconds() > _QUIET_SECONDS

    def _rest_is_idle(self, live: list[records.Record], waited: float) -> bool:
        """Other ranks and processes get to take their steps too."""
        done = {each.pid for each in live if each.at_step_limit}
        parents = {parent for process in done for parent in activity.ancestors(process)}
        unfinished = [
            each
            for each in live
            if not each.concluded and (each.used_card or (each.matters and each.pid not in parents))
        ]
        ignored = set()
        if waited > _UNWIND_SECONDS:
            # Threads and workers of a stopped process may never end.
            ignored = {
                each.pid for each in live if done & {each.pid, *activity.ancestors(each.pid)}
            }
        if waited > _BACKGROUND_SECONDS and all(each.at_step_limit for each in unfinished):
            return True
        quiet = self._activity.quiet_seconds(ignored)
        return quiet > (_QUIET_SECONDS if unfinished else _BRIEF_QUIET_SECONDS)

    def stop_all(self) -> None:
        if not self._reap():
            return
        processes = activity.descendants(os.getpid())
        for process in processes:
            if name := _name_while_running(process):
                self.ending.stopped[process.pid] = name
        users = {each.pid for each in records.read_all(self._settings.folder) if each.used_card}
        # Frozen, a shell cannot go on to its next line when the program that it waits for ends.
        for process in sorted(processes, key=lambda process: process.pid in users):
            _send(process, _core.COLLECT_SIGNAL if process.pid in users else signal.SIGSTOP)
        deadline = time.monotonic() + _COLLECT_SECONDS
        while time.monotonic() < deadline and any(
            process.pid in users and _is_running(process) for process in processes
        ):
            time.sleep(_POLL_SECONDS / 5)
        kill_descendants()


def kill_descendants() -> None:
    """Requires that this process adopts orphans."""
    with contextlib.suppress(ChildProcessError):
        while True:
            for process in activity.descendants(os.getpid()):
                _send(process, signal.SIGKILL)
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            time.sleep(_POLL_SECONDS / 5)


def _is_running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    return False


def _name_while_running(process: psutil.Process) -> str:
    with contextlib.suppress(psutil.Error):
        if _is_running(process):
            return str(process.name() or process.pid)
    return ""


def _send(process: psutil.Process, number: int) -> None:
    with contextlib.suppress(psutil.Error):
        process.send_signal(number)
