"""Where simulated ranks meet: each posts its part of a collective, and fetches the others'.

A rank may join late, because only the running program shows which ranks differ. It starts from the
program's beginning and finds there what the others posted. What they settled without it stays so.
"""

import dataclasses
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

# Ranks that the program's own traffic brings in. Each is a process with a framework in it.
MOST_DISCOVERED_RANKS = 16
# Once the posts take this much, they are dropped as soon as they are read, and no rank can join.
_LONGEST_HISTORY_BYTES = 256 * 2**20
_BYTES_PER_POST = 400


class Post(NamedTuple):
    # The same on all ranks that take part.
    key: Hashable
    # The ranks that post under this key, if they are simulated.
    senders: Hashable
    # The collective and its size, on which the ranks must agree.
    signature: str
    values: Any
    size: int


class Answer(NamedTuple):
    # When the collective was settled.
    simulated: list[int]
    values: dict[int, Any]


class MismatchError(RuntimeError):
    """The ranks disagree in a way that would hang or corrupt a real job."""


@dataclasses.dataclass
class _Meeting:
    signature: str
    posts: dict[int, Any] = dataclasses.field(default_factory=dict)
    settled_among: list[int] | None = None
    readers: int = 0


def check_agreement(rank: int, signature: str, other: int, other_signature: str) -> None:
    if signature != other_signature:
        raise MismatchError(
            f"ranks disagree: rank {rank} is in {signature}, and rank {other} in {other_signature}"
        )


class MeetingPoint:
    def __init__(self, ranks: Iterable[int]) -> None:
        self.simulated = sorted(ranks)
        self._groups: dict[Hashable, frozenset[int]] = {}
        self._meetings: dict[Hashable, _Meeting] = {}
        self._history_bytes = 0

    def define_group(self, name: Hashable, ranks: Iterable[int]) -> None:
        self._groups[name] = frozenset(ranks)

    def admit(self, ranks: Iterable[int], limit: int) -> list[int]:
        """Returns those that are new and may start."""
        room = 0 if self._is_forgetful else max(limit - len(self.simulated), 0)
        admitted = [rank for rank in ranks if rank not in self.simulated][:room]
        self.simulated = sorted(self.simulated + admitted)
        return admitted

    def post(self, rank: int, post: Post, will_fetch: bool) -> None:
        self._history_bytes += post.size + _BYTES_PER_POST
        if self._is_forgetful and self.simulated == [rank] and not will_fetch:
            return
        meeting = self._meetings.setdefault(post.key, _Meeting(post.signature))
        meeting.readers += will_fetch
        # A rank that disagrees learns of it when it fetches.
        if meeting.settled_among is None and post.signature == meeting.signature:
            meeting.posts[rank] = post.values
            if not self.awaited(post):
                meeting.settled_among = self.simulated

    def awaited(self, post: Post) -> list[int]:
        """The simulated ranks that have yet to post."""
        meeting = self._meetings.get(post.key)
        if meeting is not None and meeting.settled_among is not None:
            return []
        senders = self._groups.get(post.senders, (post.senders,))
        posted = meeting.posts if meeting is not None else {}
        return [rank for rank in self.simulated if rank in senders and rank not in posted]

    def check(self, rank: int, post: Post) -> None:
        if meeting := self._meetings.get(post.key):
            check_agreement(rank, post.signature, min(meeting.posts), meeting.signature)

    def fetch(self, post: Post) -> Answer:
        """Requires that nobody is awaited."""
        meeting = self._meetings.get(post.key)
        if meeting is None:
            return Answer(self.simulated, {})
        meeting.readers -= 1
        if self._is_forgetful and meeting.readers <= 0:
            del self._meetings[post.key]
        return Answer(meeting.settled_among or self.simulated, meeting.posts)

    @property
    def _is_forgetful(self) -> bool:
        return self._history_bytes > _LONGEST_HISTORY_BYTES
