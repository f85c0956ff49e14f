"""How a rank reaches the others: through the supervisor, through a real store, or not at all."""

import itertools
import os
import pickle
import signal
import threading
from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import Any

from dryrun.cluster.meeting_point import Answer, Post, check_agreement

_POSTS_PER_MESSAGE = 256


class Peers:
    """Has none: this rank stands for all."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.simulated: Sequence[int] = [rank]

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

    def __init__(self, rank: int, simulated: Sequence[int], connection: Connection) -> None:
        super().__init__(rank)
        self.simulated = simulated
        self._connection = connection
        self._sending = threading.Lock()
        self._unsent: list[tuple[object, ...]] = []
        self._numbers = itertools.count()
        self._replies: dict[int, Future[Any]] = {}
        threading.Thread(target=self._listen, name="dryrun-peers", daemon=True).start()

    def define_group(self, name: Hashable, ranks: Sequence[int]) -> None:
        self.tell("define_group", name, ranks)

    def invite(self, ranks: Sequence[int], *, for_values: bool, is_pipeline: bool = False) -> None:
        self.simulated = self._ask("invite", ranks, for_values, is_pipeline)

    def post(self, post: Post, will_fetch: bool) -> None:
        with self._sending:
            self._unsent.append(("post", post, will_fetch))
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

    def tell(self, *message: object) -> None:
        with self._sending:
            self._unsent.append(message)
            self._flush()

    def _flush(self) -> None:
        batch, self._unsent = self._unsent, []
        self._connection.send(batch)

    def _ask(self, request: str, *arguments: object) -> Any:
        number = next(self._numbers)
        reply = self._replies[number] = Future()
        self.tell(request, number, *arguments)
        return reply.result()

    def _listen(self) -> None:
        try:
            while True:
                number, result = self._connection.recv()
                reply = self._replies.pop(number)
                failed = isinstance(result, BaseException)
                reply.set_exception(result) if failed else reply.set_result(result)
        except (EOFError, OSError):
            # The supervisor was killed. This process leads its own group.
            os.killpg(os.getpid(), signal.SIGKILL)


class StorePeers(Peers):
    """Every rank is a process that someone else started, as torchrun does."""

    def __init__(self, rank: int, cards: int, store: Any) -> None:
        super().__init__(rank)
        self.simulated = range(cards)
        self._store = store
        self._groups: dict[Hashable, Sequence[int]] = {}

    def define_group(self, name: Hashable, ranks: Sequence[int]) -> None:
        self._groups[name] = ranks

    def post(self, post: Post, will_fetch: bool) -> None:
        message = pickle.dumps((post.signature, post.values))
        self._store.set(f"dryrun/{post.key}/{self.rank}", message)

    def fetch(self, post: Post) -> Answer:
        senders: Sequence[Any] = self._groups.get(post.senders, [post.senders])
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
