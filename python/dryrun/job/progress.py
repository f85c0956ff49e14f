"""Tells the user that a long run is alive."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator

from dryrun import _core

# Whole lines, and not a redrawn one, because the program shares the terminal.
_FIRST_SECONDS = 5.0
_LONGEST_SECONDS = 30.0


@contextlib.contextmanager
def shown(simulator: _core.Simulator) -> Iterator[None]:
    done = threading.Event()
    started = time.monotonic()

    def tell() -> None:
        interval = _FIRST_SECONDS
        while not done.wait(interval):
            steps, launches, reserved = simulator.progress()
            if launches:
                line = (
                    f"dryrun: {time.monotonic() - started:.0f} s, {steps:,} steps, "
                    f"{launches:,} operators, peak {_core.format_bytes(reserved)} reserved\n"
                )
                os.write(2, line.encode())
                interval = min(2 * interval, _LONGEST_SECONDS)

    threading.Thread(target=tell, name="dryrun-progress", daemon=True).start()
    try:
        yield
    finally:
        done.set()
