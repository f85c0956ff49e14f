"""A thread that dies of an error leaves part of the program undone, and Python only prints it."""

import sys
import threading
from collections.abc import Callable

from dryrun import runs
from dryrun.patching import ACCURACY, Wrap, Wrapper


def _watch(original: Wrapper) -> Callable[[threading.Thread], None]:
    """Lies beneath threading.excepthook, which programs and test runners replace."""
    print_error = original()

    def on_error(thread: threading.Thread) -> None:
        if (run := runs.active()) and (error := sys.exc_info()[1]):
            run.fail(error, "a thread died of ")
        print_error(thread)

    return on_error


PATCHES = [Wrap(ACCURACY, "threading:_make_invoke_excepthook", _watch, copies=False)]
