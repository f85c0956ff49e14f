"""How a rank reaches the others: through its launcher, through a real store, or not at all."""

import contextlib
import itertools
import os
import pickle
import threading
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import Future
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Any

from dryrun import _core
from dryrun.cluster.meeting_point import Answer, Post, check_agreement

_POSTS_PER_MESSAGE = 256


@contextlib.contextmanager
def short_address(socket: Path) -> Iterator[str]:
    """A socket's address has room for only about a hundred bytes of its path."""
    folder = os.open(socket.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{socket.name}"
    finally:
        os.close(folder)


class Peers:
    """Has none: this rank stands for all."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.simulated: Sequence[int] = [rank]
        # Whether the ranks that differ are known, so that traffic need not show them.
        self.has_mesh = False

    def declare_mesh(self, stages: Sequence[int]) -> None:
        """`stages` has this rank, and one of each other kind. All the rest are like one of them."""
        self.has_mesh = True
        self.invite(stages, for_values=False, is_pipeline=True)

    def define_group(self, name: Hashable, ranks: Sequence[int]) -> None:
        pass

    def invite(self, ranks: Sequence[int], *, for_values: bool, is_pipeline: bool = False) -> None:
        """Says that `ranks` differ from this one. Afterwards `simulated` has those that run."""

    def post(self, post: Post, will_fetch: bool) -> None:
        pass

    def fetch(self, post: Post) -> Answer:
        return Answer(list(self.simulated), {})


class SupervisedPeers(Peers):
    """Thread-safe: backward and checkpoint threads communicate too."""

    def __init__(self, rank: int, simulated: Sequence[int], launcher: Path) -> None:
        super().__init__(rank)
        self.simulated = simulated
        self._launcher = launcher
        self._connection: Connection | None = None
        self._process = 0
        self._sending = threading.Lock()
        self._unsent: list[tuple[object, ...]] = []
        self._numbers = itertools.count()
        self._replies: dict[int, Future[Any]] = {}

    def define_group(self, name: Hashable, ranks: Sequence[int]) -> None:
        self._tell("define_group", None, name, ranks)

    def invite(self, ranks: Sequence[int], *, for_values: bool, is_pipeline: bool = False) -> None:
        self.simulated = self._ask("invite", ranks, for_values, is_pipeline)

    def post(self, post: Post, will_fetch: bool) -> None:
        with self._sending:
            self._unsent.append(("post", None, post, will_fetch))
            # While this rank is alone nobody waits for these, and only it can bring another in.
            if len(self.simulated) > 1 or len(self._unsent) >= _POSTS_PER_MESSAGE:
                self._flush()

    def fetch(self, post: Post) -> Answer:
        # The main thread waits for the autograd engine's, which Python did not start.
        thread = threading.current_thread()
        blocks_rank = thread is threading.main_thread() or isinstance(
            thread, threading._DummyThread
        )
        answer: Answer = self._ask("fetch", post._replace(values=None), blocks_rank)
        return answer

    def _tell(self, *message: object) -> None:
        with self._sending:
            self._unsent.append(message)
            self._flush()

    def _flush(self) -> None:
        batch, self._unsent = self._unsent, []
        # Most processes that a rank starts never communicate, and a fork has no listener.
        if self._connection is None or self._process != os.getpid():
            with short_address(self._launcher) as address:
                self._connection, self._process = Client(address, "AF_UNIX"), os.getpid()
            threading.Thread(
                target=self._listen, args=[self._connection], name="dryrun-peers", daemon=True
            ).start()
        self._connection.send((self.rank, batch))

    def _ask(self, request: str, *arguments: object) -> Any:
        number = next(self._numbers)
        reply = self._replies[number] = Future()
        self._tell(request, number, *arguments)
        return reply.result()

    def _listen(self, connection: Connection) -> None:
        try:
            while True:
                number, result = connection.recv()
                reply = self._replies.pop(number)
                failed = isinstance(result, BaseException)
                reply.set_exception(result) if failed else reply.set_result(result)
        except (EOFError, OSError):
            # The launcher has gone, and nobody will answer.
            os.kill(os.getpid(), _core.COLLECT_SIGNAL)


class StorePeers(Peers):
    """The ranks are processes that someone else started."""

    def __init__(self, rank: int, present: Sequence[int], store: Any) -> None:
        super().__init__(rank)
        self.simulated = present
        self._store = store
        self._groups: dict[Hashable, Sequence[int]] = {}

    def define_group(self, name: Hashable, ranks: Sequence[int]) -> None:
        self._groups[name] = ranks

    def post(self, post: Post, will_fetch: bool) -> None:
        message = pickle.dumps((post.signature, post.values))
        self._store.set(f"dryrun/{post.key}/{self.rank}", message)

    def fetch(self, post: Post) -> Answer:
        members: Sequence[Any] = self._groups.get(post.senders, [post.senders])
        senders = [member for member in members if member in self.simulated]
        keys = [f"dryrun/{post.key}/{sender}" for sender in senders]
        values = {}
        for sender, key in zip(senders, keys, strict=True):
            signature, values[sender] = pickle.loads(self._store.get(key))
            check_agreement(self.rank, post.signature, sender, signature)
        # The last reader clears up, or a long run would fill the store.
        readers = f"dryrun/{post.key}/readers"
        if self._store.add(readers, 1) == len(senders):
            for key in [*keys, readers]:
                self._store.delete_key(key)
        return Answer(list(self.simulated), values)
