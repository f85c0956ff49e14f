"""One run of the program, in a process of its own and out of sight."""

import atexit
import contextlib
import dataclasses
import gc
import os
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dryrun import _core, messages, session
from dryrun.errors import SetupError
from dryrun.job import runner
from dryrun.reports import report_file
from dryrun.reports.outputs import Outputs
from dryrun.search import imports, processes

_SECONDS_BETWEEN_SIGNS_OF_LIFE = 20.0
_OUTPUT_KEPT = 4000


@dataclasses.dataclass(frozen=True)
class Result:
    report: Any
    # The end of what the program printed.
    output: str


def probe(
    program: runner.Program, options: session.Options, outputs: Outputs, share_imports: bool
) -> Result:
    # The child's collector would otherwise walk, and so copy, everything imported so far.
    gc.freeze()
    with tempfile.TemporaryDirectory(prefix="dryrun-probe-") as name:
        report, output, imported, refusal = (
            Path(name, file) for file in ("report.json", "output", "imports", "refusal")
        )
        output.touch()
        imported.touch()

        def work() -> None:
            atexit._clear()
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), 1)
            os.dup2(1, 2)
            if share_imports:
                imports.Witness(imported)
            try:
                files = dataclasses.replace(_Unannounced(**vars(outputs)), json=report)
                runner.execute(program, session.Run(options), files)
            except SetupError as error:
                refusal.write_text(str(error))
            atexit._run_exitfuncs()

        own_package = program.target.partition(".")[0] if program.is_module else None
        with (
            processes.forked(work) as child,
            _muted_but_alive(output),
            imported.open("rb") as log,
            imports.Follower(log, options, own_package) as follower,
        ):
            while not child.has_exited():
                follower.catch_up()
            follower.catch_up()
        if refusal.exists():
            raise SetupError(refusal.read_text())
        if report.exists():
            return Result(report_file.read(report), _end_of(output))
        lost = messages.Report(
            format_version=_core.REPORT_FORMAT_VERSION,
            device=options.device,
            outcome="FAILED",
            error="its process ended without a report",
        )
        return Result(lost, _end_of(output))


class _Unannounced(Outputs):
    def deliver(self, report: bytes) -> int:
        self.write_files(report)
        return 0


def _end_of(output: Path) -> str:
    with output.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _OUTPUT_KEPT, 0))
        return file.read().decode(errors="replace").strip()


@contextlib.contextmanager
def _muted_but_alive(output: Path) -> Iterator[None]:
    """Hides what this process's own imports print, and shows how a long probe is doing."""
    saved = {stream: os.dup(stream) for stream in (1, 2)}
    done = threading.Event()
    started = time.monotonic()

    def tell() -> None:
        while not done.wait(_SECONDS_BETWEEN_SIGNS_OF_LIFE):
            last_line = (_end_of(output).splitlines() or [""])[-1][:120]
            seconds = time.monotonic() - started
            os.write(saved[2], f"  (running for {seconds:.0f} s) {last_line}\n".encode())

    thread = threading.Thread(target=tell)
    thread.start()
    with Path(os.devnull).open("wb") as null:
        for stream in saved:
            os.dup2(null.fileno(), stream)
    try:
        yield
    finally:
        done.set()
        thread.join()
        sys.stdout.flush()
        for stream, copy in saved.items():
            os.dup2(copy, stream)
            os.close(copy)
