"""Forked children that leave nothing running."""

import contextlib
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator

_GRACE_SECONDS = 15.0
_POLL_SECONDS = 0.01


class Child:
    def __init__(self, process: int) -> None:
        self.process = process

    def has_exited(self) -> bool:
        """Waits a moment if it has not."""
        if os.waitid(os.P_PID, self.process, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            return True
        time.sleep(_POLL_SECONDS)
        return False


@contextlib.contextmanager
def forked(work: Callable[[], None]) -> Iterator[Child]:
    """Leaving the block ends the child, if it still runs, and whatever it started."""
    sys.stdout.flush()
    sys.stderr.flush()
    exit_now = os._exit
    process = os.fork()
    if process == 0:
        try:
            os.setsid()
            work()
        except KeyboardInterrupt:
            pass
        except BaseException:
            traceback.print_exc()
        finally:
            exit_now(0)
    child = Child(process)
    try:
        yield child
    finally:
        # It gets the time to remove its scratch files and to stop its own children.
        os.kill(process, signal.SIGTERM)
        deadline = time.monotonic() + _GRACE_SECONDS
        while not child.has_exited() and time.monotonic() < deadline:
            pass
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process, signal.SIGKILL)
        os.waitpid(process, 0)
