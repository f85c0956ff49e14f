"""A job's processes, and whether any is working."""

import contextlib
import time
from collections.abc import Container

import psutil

# A process that only polls or keeps a heartbeat uses less of a core than this.
_IDLE_SHARE = 0.03
_CLOCK_ERROR_SECONDS = 0.02


def descendants(process: int) -> list[psutil.Process]:
    found: list[psutil.Process] = psutil.Process(process).children(recursive=True)
    return found


def ancestors(process: int) -> set[int]:
    with contextlib.suppress(psutil.Error):
        return {parent.pid for parent in psutil.Process(process).parents()}
    return set()


class Activity:
    def __init__(self, keeper: int) -> None:
        self._keeper = keeper
        self._busy_at = time.monotonic()
        self._work_then = 0.0
        self._ready: set[int] = set()

    def quiet_seconds(self, ignored: Container[int] = ()) -> float:
        """How long the keeper's descendants have done nothing but wait. Ask it again and again."""
        work, ready = 0.0, set()
        for process in descendants(self._keeper):
            with contextlib.suppress(psutil.Error), process.oneshot():
                if process.pid not in ignored:
                    work += sum(process.cpu_times()[:4])
                    if process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP):
                        ready.add(process.pid)
        # On a busy machine, or a slow disk, a working process may get no time at all.
        is_starved, self._ready = bool(ready & self._ready), ready
        now = time.monotonic()
        allowed = _CLOCK_ERROR_SECONDS + _IDLE_SHARE * (now - self._busy_at)
        if is_starved or abs(work - self._work_then) > allowed:
            self._busy_at, self._work_then = now, work
        return now - self._busy_at
