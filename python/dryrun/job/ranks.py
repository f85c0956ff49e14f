"""Takes a launcher's place: starts only the ranks that differ, and passes their messages."""

import contextlib
import dataclasses
import json
import multiprocessing.connection
import os
import signal
import socket
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NoReturn

import filelock
import psutil

from dryrun import _core
from dryrun.cluster import membership, peers
from dryrun.cluster.meeting_point import MOST_DISCOVERED_RANKS, MeetingPoint, MismatchError, Post
from dryrun.errors import SetupError
from dryrun.job import activity, forks, records
from dryrun.job.environment import RANK_VARIABLE, Settings
from dryrun.job.program import Program
from dryrun.runs import Run

# For the other ranks to leave their reports once one has failed.
_GRACE_SECONDS = 10.0
# A rank's own children may keep its connection open after it has died.
_POLL_SECONDS = 0.05

# Gives a rank's program, from the variables that torchrun would set for it.
ProgramOf = Callable[[Mapping[str, str]], Program]


def start_job(settings: Settings, program: Program, shares_imports: bool) -> NoReturn:
    """The job's first process becomes the program or, for --cards, its launcher."""
    cards = settings.options.cards
    if cards is None:
        _become(program, shares_imports)
    per_node = max(Run(settings.options).profile.interconnect.cards_per_node, 1)
    os._exit(_Launcher(settings, cards, per_node, lambda _: program, shares_imports).run())


def launch_for_launcher(cards: int, per_node: int, node: object, program_of: ProgramOf) -> int:
    """Runs the ranks of all nodes, whichever `node` the launcher was told that it is."""
    settings = Settings.inherited()
    if not 1 <= cards <= _core.MAX_CARDS:
        raise SetupError(f"the launcher asks for {cards} cards; the limit is {_core.MAX_CARDS:,}")
    if given := os.environ.get(RANK_VARIABLE):
        # --cards has started the whole command once for each chosen rank.
        outer = records.Place(**json.loads(given))
        if outer.rank != outer.simulated[0]:
            return 0
    launcher = _Launcher(settings, settings.options.cards or cards, per_node, program_of, False)
    if settings.options.cards not in (None, cards):
        text = f"--cards {settings.options.cards} replaced the launcher's count of {cards}."
        launcher.note("launcher_cards", text)
    if cards == per_node:
        return launcher.run()
    # A script may start the launchers of several nodes on this one. The first stands for all.
    first_node = settings.folder / f"first-node-of-{cards}"
    with filelock.FileLock(first_node.with_suffix(".lock")):
        if not first_node.exists():
            first_node.write_text(str(node))
        return launcher.run() if first_node.read_text() == str(node) else 0


def _become(program: Program, shares_imports: bool) -> NoReturn:
    if shares_imports and program.python_arguments:
        from dryrun.job import process

        process.run_in_this_process(program.python_arguments)
    program.execute()


@dataclasses.dataclass
class _Rank:
    number: int
    process: int
    reported: bool
    has_ended: bool = False
    # By connection and request: what it waits for, and whether the whole rank does.
    waits: dict["_Request", tuple[Post, bool]] = dataclasses.field(default_factory=dict)

    def reply(self, request: "_Request", result: object) -> None:
        self.waits.pop(request, None)
        connection, number = request
        with contextlib.suppress(OSError):
            connection.send((number, result))


_Request = tuple[multiprocessing.connection.Connection, int]


class _Launcher:
    def __init__(
        self,
        settings: Settings,
        cards: int,
        per_node: int,
        program_of: ProgramOf,
        shares_imports: bool,
    ) -> None:
        self._settings, self._cards, self._per_node = settings, cards, per_node
        self._program_of, self._shares_imports = program_of, shares_imports
        ranks = settings.options.ranks
        # A collective's true result needs every rank.
        if ranks is None and settings.options.compute and cards <= MOST_DISCOVERED_RANKS:
            ranks = f"0-{max(cards, 1) - 1}"
        try:
            self._chosen = membership.Membership(cards, ranks).chosen
        except ValueError as error:
            raise SetupError(str(error)) from error
        self._record = records.Record.new(settings.folder, "the launcher")
        self._record.concluded = True
        self._name = f"cluster-{self._record.file('').stem}"
        self._meeting_point = MeetingPoint(self._chosen)
        self._ranks: dict[int, _Rank] = {}
        self._connections: list[multiprocessing.connection.Connection] = []
        self._listener = socket.socket(socket.AF_UNIX)
        self._left_out: set[int] = set()

    def note(self, code: str, text: str, is_warning: bool = False) -> None:
        self._record.notes[code] = (text, is_warning)
        self._record.save()

    def run(self) -> int:
        """Returns the exit status."""
        with peers.short_address(self._settings.folder / self._name) as address:
            self._listener.bind(address)
        self._listener.listen(_core.MAX_SIMULATED_RANKS)
        for number in self._chosen:
            self._start(number, reported=True)
        with self._listener:
            while live := [rank for rank in self._ranks.values() if not rank.has_ended]:
                # A rank's last messages must be read before it is known to have ended.
                ended = [(rank, os.waitpid(rank.process, os.WNOHANG)) for rank in live]
                self._receive()
                for rank, (process, status) in ended:
                    rank.has_ended = process != 0
                    if status and not self._settings.step_limit_mark.exists():
                        self._stop_others()
                        return 1
                self._answer_fetches()
        return 0

    def _start(self, number: int, reported: bool) -> None:
        place = records.Place(
            self._name, self._cards, number, reported, self._meeting_point.simulated
        )
        variables = membership.torchrun_variables(number, self._cards, self._per_node)

        def become_rank() -> None:
            self._listener.close()
            for connection in self._connections:
                connection.close()
            os.environ.update(variables)
            os.environ[RANK_VARIABLE] = json.dumps(dataclasses.asdict(place))
            if not reported:
                os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            _become(self._program_of(variables), self._shares_imports)

        self._ranks[number] = _Rank(number, forks.fork(become_rank), reported)

    def _stop_others(self) -> None:
        """As torchrun does when a rank fails."""
        others = []
        for rank in self._ranks.values():
            with contextlib.suppress(psutil.Error):
                if not rank.has_ended:
                    others += [psutil.Process(rank.process), *activity.descendants(rank.process)]
        for process in others:
            with contextlib.suppress(psutil.Error):
                process.send_signal(_core.COLLECT_SIGNAL)
        self._record.stopped = [process.pid for process in others]
        self._record.save()
        for process in psutil.wait_procs(others, _GRACE_SECONDS)[1]:
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal.SIGKILL)

    def _receive(self) -> None:
        multiprocessing.connection.wait([self._listener, *self._connections], _POLL_SECONDS)
        while multiprocessing.connection.wait([self._listener], 0):
            accepted = self._listener.accept()[0].detach()
            self._connections.append(multiprocessing.connection.Connection(accepted))
        for connection in list(self._connections):
            try:
                while connection.poll():
                    number, batch = connection.recv()
                    self._handle(self._ranks[number], connection, batch)
            except (EOFError, OSError):
                self._connections.remove(connection)
                connection.close()

    def _handle(
        self,
        rank: _Rank,
        connection: multiprocessing.connection.Connection,
        batch: list[tuple[object, ...]],
    ) -> None:
        for kind, number, *arguments in batch:
            getattr(self, f"_on_{kind}")(rank, (connection, number), *arguments)

    def _on_define_group(
        self, _rank: _Rank, _request: _Request, name: Hashable, ranks: Sequence[int]
    ) -> None:
        self._meeting_point.define_group(name, ranks)

    def _on_invite(
        self,
        rank: _Rank,
        request: _Request,
        ranks: Sequence[int],
        for_values: bool,
        is_pipeline: bool,
    ) -> None:
        chooses = self._settings.options.ranks is None
        if chooses or for_values:
            limit = _core.MAX_SIMULATED_RANKS if is_pipeline else MOST_DISCOVERED_RANKS
            for admitted in self._meeting_point.admit(ranks, limit + len(self._chosen) - 1):
                self._start(admitted, reported=chooses)
            self._left_out.update(ranks)
            self._note_ranks()
        rank.reply(request, self._meeting_point.simulated)

    def _on_post(self, rank: _Rank, _request: _Request, post: Post, will_fetch: bool) -> None:
        self._meeting_point.post(rank.number, post, will_fetch)

    def _on_fetch(self, rank: _Rank, request: _Request, post: Post, blocks_rank: bool) -> None:
        rank.waits[request] = post, blocks_rank

    def _answer_fetches(self) -> None:
        for rank in self._ranks.values():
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
        self._meeting_point.check(rank.number, post)
        awaited = self._meeting_point.awaited(post)
        if not awaited:
            return self._meeting_point.fetch(post)
        for other in awaited:
            if self._ranks[other].has_ended and not self._settings.step_limit_mark.exists():
                raise MismatchError(
                    f"the job would hang: rank {rank.number} waits in {post.signature} "
                    f"for rank {other}, which has ended"
                )
        return None

    def _break_deadlock(self) -> None:
        live = [rank for rank in self._ranks.values() if not rank.has_ended]
        stuck = {
            rank.number: (request, post)
            for rank in live
            for request, (post, blocks_rank) in rank.waits.items()
            if blocks_rank
        }
        if not live or len(stuck) < len(live) or self._settings.step_limit_mark.exists():
            return
        waits = "; ".join(
            f"rank {number} waits in {post.signature} "
            f"for rank {self._meeting_point.awaited(post)[0]}"
            for number, (_, post) in sorted(stuck.items())
        )
        first = min(stuck)
        self._ranks[first].reply(stuck[first][0], MismatchError(f"the job would hang: {waits}"))

    def _note_ranks(self) -> None:
        if helpers := sorted(rank.number for rank in self._ranks.values() if not rank.reported):
            self.note(
                "helper_ranks",
                "The verdict leaves out ranks that also ran, because the chosen ones needed their "
                f"values: {_core.format_ranks(helpers)}.",
            )
        if left_out := sorted(self._left_out - set(self._ranks)):
            self.note(
                "ranks_left_out",
                f"ranks {_core.format_ranks(left_out)} seem to differ from the others but were not "
                "simulated, because too many do or it showed too late. Use --ranks.",
                is_warning=True,
            )
