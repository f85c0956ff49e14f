"""One run of the program, as a job of its own and out of sight."""

import contextlib
import dataclasses
import gc
import importlib
import os
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from dryrun import messages, session
from dryrun.job import forks, supervisor
from dryrun.job.program import Program
from dryrun.reports.outputs import Outputs
from dryrun.search import imports

_SECONDS_BETWEEN_SIGNS_OF_LIFE = 20.0
_OUTPUT_KEPT = 4000


@dataclasses.dataclass(frozen=True)
class Result:
    report: Any
    # The end of what the program printed.
    output: str


def probe(
    program: Program, options: session.Options, outputs: Outputs, share_imports: bool
) -> Result:
    # The child's collector would otherwise walk, and so copy, everything imported so far.
    gc.freeze()
    with tempfile.TemporaryDirectory(prefix="dryrun-probe-") as name:
        output, imported = Path(name, "output"), Path(name, "imports")
        output.touch()
        imported.touch()

        def prepare() -> None:
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), 1)
            os.dup2(1, 2)
            if share_imports:
                imports.Witness(imported)

        job = supervisor.Job(
            program, options, outputs, share_imports, keeps_new_files=False, prepare=prepare
        )
        flag, module = (*program.python_arguments, "", "")[:2]
        own_package = module.partition(".")[0] if flag == "-m" else None
        with (
            supervisor.started(job) as (keeper, wait_for_result),
            _muted_but_alive(output),
            imported.open("rb") as log,
            imports.Follower(log, options, own_package) as follower,
        ):
            while not forks.has_exited(keeper):
                follower.catch_up()
            follower.catch_up()
            result = wait_for_result()
        outputs.write_files(result.report, result.errors)
        return Result(messages.Report.FromString(result.report), _end_of(output))


def import_ahead(names: Sequence[str], device: str) -> None:
    """Spares the first probe importing them beside this process. It will report what fails."""
    with tempfile.NamedTemporaryFile() as output, _muted_but_alive(Path(output.name)):
        os.dup2(output.fileno(), 2)
        with contextlib.suppress(Exception), session.simulate(session.Options(device=device)):
            for name in names:
                importlib.import_module(name)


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
