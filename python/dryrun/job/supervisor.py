"""Starts the simulated ranks, passes their messages, and makes one report of theirs."""

import contextlib
import dataclasses
import multiprocessing.connection
import os
import shutil
import signal
import sys
import time
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

from dryrun import _core, messages, session
from dryrun.cluster.meeting_point import MOST_DISCOVERED_RANKS, MeetingPoint, MismatchError, Post
from dryrun.errors import SetupError, StepLimitReached
from dryrun.job import rank_process
from dryrun.reports.outputs import Outputs

if TYPE_CHECKING:
    from dryrun.job.runner import Program

# For a rank to write its report once it is told to stop, and then to exit.
_GRACE_SECONDS = 10.0
# A rank's own children may keep its connection open after it has died.
_POLL_SECONDS = 0.05
_HEALTHY = (messages.Report.FINISHED, messages.Report.STOPPED_AT_STEP_LIMIT)


@dataclasses.dataclass
class _Rank:
    number: int
    process: int
    connection: multiprocessing.connection.Connection
    reported: bool
    # By request: what it waits for, and whether the whole rank does.
    waits: dict[int, tuple[Post, bool]] = dataclasses.field(default_factory=dict)
    outcome: int | None = None

    def reply(self, request: int, result: object) -> None:
        self.waits.pop(request, None)
        with contextlib.suppress(OSError):
            self.connection.send((request, result))

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.process, number)


def supervise(program: "Program", run: session.Run, outputs: Outputs) -> int:
    """Returns the exit status. `run` is started only in the ranks' processes."""
    supervisor = _Supervisor(program, run, outputs)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, run.scratch, ignore_errors=True)
        cleanup.callback(supervisor.kill_all)
        for number in (signal.SIGINT, signal.SIGTERM):
            before = signal.signal(number, lambda *_: supervisor.stop_all())
            cleanup.callback(signal.signal, number, before)
        report = supervisor.run_to_end()
    return outputs.deliver(report)


class _Supervisor:
    def __init__(self, program: "Program", run: session.Run, outputs: Outputs) -> None:
        self._program, self._run, self._outputs = program, run, outputs
        self._chosen = run.cluster.chosen
        self._meeting_point = MeetingPoint(self._chosen)
        self._ranks: dict[int, _Rank] = {}
        self._running: dict[int, _Rank] = {}
        self._reports: list[tuple[int, bool, bytes]] = []
        self._left_out: set[int] = set()
        self._deadline: float | None = None

    def run_to_end(self) -> bytes:
        for number in self._chosen:
            self._start(number, reported=True)
        while self._running:
            connections = [rank.connection for rank in self._running.values()]
            multiprocessing.connection.wait([c for c in connections if not c.closed], _POLL_SECONDS)
            for rank in list(self._running.values()):
                self._attend(rank)
            self._answer_fetches()
            if self._deadline is not None and time.monotonic() > self._deadline:
                for rank in self._running.values():
                    rank.signal(signal.SIGKILL)
        report = messages.Report.FromString(
            _core.merge_reports(self._reports, self._run.cluster.cards)
        )
        report.notes.extend(self._notes())
        return bytes(report.SerializeToString())

    def stop_all(self) -> None:
        if self._deadline is None:
            self._deadline = time.monotonic() + _GRACE_SECONDS
            for rank in self._running.values():
                if rank.outcome is None:
                    rank.signal(signal.SIGTERM)

    def kill_all(self) -> None:
        for rank in list(self._running.values()):
            self._reap(rank)

    def _start(self, number: int, reported: bool) -> None:
        ours, theirs = multiprocessing.Pipe()
        sys.stdout.flush()
        sys.stderr.flush()
        # The child must not run this process's handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
        process = os.fork()
        if process == 0:
            for connection in (ours, *(rank.connection for rank in self._ranks.values())):
                connection.close()
            job = rank_process.Job(
                self._program, self._run, self._outputs, self._meeting_point.simulated
            )
            rank_process.main(job, number, theirs, reported, is_first=number == self._chosen[0])
        theirs.close()
        self._ranks[number] = self._running[number] = _Rank(number, process, ours, reported)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _attend(self, rank: _Rank) -> None:
        has_exited = os.waitid(os.P_PID, rank.process, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        while not rank.connection.closed and rank.connection.poll():
            try:
                batch = rank.connection.recv()
            except (EOFError, OSError):
                rank.connection.close()
                break
            for request, *arguments in batch:
                getattr(self, f"_on_{request}")(rank, *arguments)
        if has_exited:
            status = self._reap(rank)
            if rank.outcome is None:
                how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
                error = f"its process ended without a report ({how})"
                self._on_report(rank, self._run.simulator.report(messages.Report.FAILED, error))

    def _reap(self, rank: _Rank) -> int:
        """Also ends whatever the rank left running."""
        rank.signal(signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(rank.process, signal.SIGKILL)
        rank.connection.close()
        del self._running[rank.number]
        return os.waitstatus_to_exitcode(os.waitpid(rank.process, 0)[1])

    def _on_define_group(self, _rank: _Rank, name: Hashable, ranks: Sequence[int]) -> None:
        self._meeting_point.define_group(name, ranks)

    def _on_invite(
        self, rank: _Rank, request: int, ranks: Sequence[int], for_values: bool, is_pipeline: bool
    ) -> None:
        chooses = self._run.options.ranks is None
        if (chooses or for_values) and self._deadline is None:
            limit = _core.MAX_SIMULATED_RANKS if is_pipeline else MOST_DISCOVERED_RANKS
            for admitted in self._meeting_point.admit(ranks, limit + len(self._chosen) - 1):
                self._start(admitted, reported=chooses)
            self._left_out.update(ranks)
        rank.reply(request, self._meeting_point.simulated)

    def _on_post(self, rank: _Rank, post: Post, will_fetch: bool) -> None:
        self._meeting_point.post(rank.number, post, will_fetch)

    def _on_fetch(self, rank: _Rank, request: int, post: Post, blocks_rank: bool) -> None:
        rank.waits[request] = post, blocks_rank

    def _on_report(self, rank: _Rank, report: bytes) -> None:
        rank.outcome = messages.Report.FromString(report).outcome
        self._reports.append((rank.number, rank.reported, report))
        if rank.outcome not in _HEALTHY:
            self.stop_all()

    def _on_setup_error(self, _rank: _Rank, message: str) -> None:
        raise SetupError(message)

    def _answer_fetches(self) -> None:
        for rank in self._running.values():
            for request, (post, _) in list(rank.waits.items()):
                try:
                    result = self._result_of(rank, post)
                except MismatchError as error:
                    result = error
                if result is not None:
                    rank.reply(request, result)
        self._break_deadlock()

    def _result_of(self, rank: _Rank, post: Post) -> object:
        """None if it is too early to say."""
        if self._deadline is not None:
            return KeyboardInterrupt()
        self._meeting_point.check(rank.number, post)
        awaited = self._meeting_point.awaited(post)
        if not awaited:
            return self._meeting_point.fetch(post)
        for other in awaited:
            outcome = self._ranks[other].outcome
            if outcome == messages.Report.STOPPED_AT_STEP_LIMIT:
                return StepLimitReached()
            if outcome is not None:
                raise MismatchError(
                    f"the job would hang: rank {rank.number} waits in {post.signature} "
                    f"for rank {other}, which has ended"
                )
        return None

    def _break_deadlock(self) -> None:
        live = [rank for rank in self._running.values() if rank.outcome is None]
        stuck = {
            rank.number: (request, post)
            for rank in live
            for request, (post, blocks_rank) in rank.waits.items()
            if blocks_rank
        }
        if not live or len(stuck) < len(live):
            return
        waits = "; ".join(
            f"rank {number} waits in {post.signature} "
            f"for rank {self._meeting_point.awaited(post)[0]}"
            for number, (_, post) in sorted(stuck.items())
        )
        first = min(stuck)
        self._ranks[first].reply(stuck[first][0], MismatchError(f"the job would hang: {waits}"))

    def _notes(self) -> list[str]:
        notes = []
        if helpers := sorted(rank.number for rank in self._ranks.values() if not rank.reported):
            notes.append(
                "The verdict leaves out ranks that also ran, because the chosen ones needed their "
                f"values: {_core.format_ranks(helpers)}."
            )
        if left_out := sorted(self._left_out - set(self._ranks)):
            notes.append(
                f"Warning: ranks {_core.format_ranks(left_out)} seem to differ from the others but "
                "were not simulated, because too many do or it showed too late. Use --ranks."
            )
        return notes
