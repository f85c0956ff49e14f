"""Forked children that never return into their parent's code."""

import atexit
import contextlib
import ctypes
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator

_POLL_SECONDS = 0.01
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

_exit_now = os._exit


def fork(work: Callable[[], None]) -> int:
    """Returns the child's id. It has none of this process's handlers."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    if process := os.fork():
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return process
    try:
        atexit._clear()
        for number in STOP_SIGNALS:
            if signal.getsignal(number) is not signal.SIG_IGN:
                is_interrupt = number == signal.SIGINT
                signal.signal(
                    number, signal.default_int_handler if is_interrupt else signal.SIG_DFL
                )
        signal.pthread_sigmask(signal.SIG_UNBLOCK, (*STOP_SIGNALS, signal.SIGCHLD))
        work()
        _exit_now(0)
    except KeyboardInterrupt:
        pass
    except BaseException:
        traceback.print_exc()
    _exit_now(1)


def has_exited(child: int) -> bool:
    """Waits a moment if it has not. Leaves it to be reaped."""
    if os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        return True
    time.sleep(_POLL_SECONDS)
    return False


@contextlib.contextmanager
def forked(work: Callable[[], None]) -> Iterator[int]:
    """The child gets SIGTERM, to clear up and exit, if this process leaves the block or dies."""

    def work_for_parent() -> None:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
        work()

    child = fork(work_for_parent)
    try:
        yield child
    finally:
        os.kill(child, signal.SIGTERM)
        os.waitpid(child, 0)


def adopt_orphans() -> None:
    """From now on no descendant can leave this process's tree."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
