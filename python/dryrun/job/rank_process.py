"""The life of one simulated rank, in a process forked from the supervisor."""

import atexit
import contextlib
import dataclasses
import gc
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from dryrun import session
from dryrun.cluster.peers import SupervisedPeers
from dryrun.errors import SetupError
from dryrun.reports.outputs import Outputs

if TYPE_CHECKING:
    from dryrun.job.runner import Program

# The outputs that each rank writes for itself. The supervisor writes the rest.
_OWN_FILES = ("snapshot", "events", "trace")


@dataclasses.dataclass(frozen=True)
class Job:
    program: "Program"
    run: session.Run
    outputs: Outputs
    simulated: Sequence[int]


@dataclasses.dataclass(frozen=True)
class _RankOutputs(Outputs):
    peers: Any = None

    def deliver(self, report: bytes) -> int:
        self.peers.tell("report", report)
        return 0


def main(job: Job, rank: int, connection: Connection, reported: bool, is_first: bool) -> NoReturn:
    exit_now = os._exit
    try:
        _leave_supervisor(silent=not reported)
        peers = SupervisedPeers(rank, job.simulated, connection)
        try:
            _execute(job, peers, _own_files(job.outputs, rank, is_first) if reported else {})
        except SetupError as error:
            peers.tell("setup_error", str(error))
        _finalise()
    except BaseException:
        traceback.print_exc()
        exit_now(1)
    exit_now(0)


def _leave_supervisor(silent: bool) -> None:
    # As under torchrun, a group of its own lets all that the rank starts be ended with it.
    os.setsid()
    atexit._clear()
    # Collecting the objects that it inherits would only copy their pages.
    gc.freeze()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT, signal.SIGTERM})
    if torch := sys.modules.get("torch"):
        # OpenMP's threads do not survive a fork, and it would wait for them for ever.
        torch.set_num_threads(1)
    if silent:
        sys.stdout = Path(os.devnull).open("w")  # noqa: SIM115
        os.dup2(sys.stdout.fileno(), 1)
    # torchrun runs Python unbuffered. Whole lines keep the ranks' output apart.
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(line_buffering=True, write_through=False)


def _own_files(outputs: Outputs, rank: int, is_first: bool) -> dict[str, Path]:
    paths: dict[str, Path | None] = {name: getattr(outputs, name) for name in _OWN_FILES}
    return {
        name: path if is_first else path.with_stem(f"{path.stem}.rank{rank}")
        for name, path in paths.items()
        if path is not None
    }


def _execute(job: Job, peers: SupervisedPeers, files: dict[str, Path]) -> None:
    from dryrun.job import runner

    job.run.cluster.peers = peers
    outputs = _RankOutputs(peers=peers, history=job.outputs.html is not None, **files)
    runner.execute(job.program, job.run, outputs)


def _finalise() -> None:
    """What the interpreter would do on its way out. Returning would run the supervisor's code."""
    atexit._run_exitfuncs()
    gc.collect()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
