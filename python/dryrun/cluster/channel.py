"""One process group's messages: numbers its collectives, so that all ranks mean the same one."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from dryrun.cluster.meeting_point import Answer, Post
from dryrun.cluster.peers import Peers


@dataclasses.dataclass(frozen=True)
class Group:
    # The same on all members.
    key: str
    # For the report.
    name: str
    backend: str
    ranks: Sequence[int]


class Channel:
    """The native process group calls this. A `peer` is a rank within the group."""

    def __init__(self, peers: Peers, group: Group, make_backend: Callable[[Group], Any]) -> None:
        self._peers, self._group, self._make_backend = peers, group, make_backend
        self._counters: dict[object, itertools.count[int]] = collections.defaultdict(
            itertools.count
        )
        self._invited: set[tuple[int, bool]] = set()
        peers.define_group(group.key, group.ranks)

    def invite(self, peer: int, for_values: bool) -> None:
        if (peer, for_values) not in self._invited and (for_values or not self._peers.has_mesh):
            self._invited.add((peer, for_values))
            self._peers.invite([self._group.ranks[peer]], for_values=for_values)

    def post(
        self,
        collective: str,
        peer: int,
        tag: int,
        size: int,
        dtype: str,
        values: tuple[int, bytes, list[int], float],
    ) -> Post | None:
        """Returns what to fetch, or None if there is nothing to wait for."""
        group, own = self._group, self._peers.rank
        amount = f" of {size:,} bytes" if size >= 0 else ""
        amount += f" of {dtype}" if dtype else ""
        route: tuple[int, ...] = ()
        senders: str | int = group.key
        if collective in ("send", "recv"):
            ends = (own, group.ranks[peer])
            senders, receiver = ends if collective == "send" else ends[::-1]
            route = (senders, receiver, tag)
            signature = f"a transfer{amount} from rank {senders} to rank {receiver}"
        else:
            root = f" with root {group.ranks[peer]}" if peer >= 0 else ""
            signature = f"{collective}{amount}{root} on group {group.name}"
        key = (group.key, route, next(self._counters[route, collective == "recv"]))
        post = Post(key, senders, signature, values, len(values[1]))
        will_fetch = (
            collective != "send" and len(self._peers.simulated) > 1 and len(group.ranks) > 1
        )
        if collective != "recv":
            self._peers.post(post, will_fetch)
        return post if will_fetch else None

    def fetch(self, post: Post) -> Answer:
        return self._peers.fetch(post)

    def split(self, members: Sequence[int], key: str, name: str) -> Any:
        ranks = [self._group.ranks[member] for member in members]
        if self._peers.rank not in ranks:
            return None
        parent = self._group
        return self._make_backend(Group(f"{parent.key}/{key}", name or key, parent.backend, ranks))
