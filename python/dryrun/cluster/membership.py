"""A run's place in its cluster, and the variables by which torchrun would tell it."""

import collections
import os
from collections.abc import Callable, Sequence

from dryrun import _core, messages
from dryrun.cluster.peers import Peers, StorePeers, SupervisedPeers


class Membership:
    """Raises ValueError for a bad choice of cards or ranks."""

    def __init__(self, cards: int | None, ranks: str | None) -> None:
        if cards is not None and not 1 <= cards <= _core.MAX_CARDS:
            raise ValueError(f"cards must be from 1 to {_core.MAX_CARDS:,}, not {cards}")
        if cards is None and ranks is not None:
            raise ValueError("ranks can be chosen only together with a number of cards")
        self.cards = cards or 1
        # The ranks to start with.
        self.chosen = [0] if ranks is None else _core.parse_ranks(ranks, self.cards)
        self.peers = Peers(self.chosen[0])
        # The same on all ranks of one world.
        self.name = "world"
        # In a job, for ranks that it started by itself: given the world's address, a rank and the
        # number of cards, returns the world's name and the ranks that are on this machine.
        self.roll_call: Callable[[str, int, int], tuple[str, list[int]]] | None = None
        self.present: Sequence[int] | None = None
        # Set by an integration that starts only rank 0 of a world, because the others are like it.
        self.stands_for_all = False
        # By key. A destroyed group's name is used again.
        self.groups_made: collections.Counter[str] = collections.Counter()

    @property
    def is_supervised(self) -> bool:
        return isinstance(self.peers, SupervisedPeers)

    def worlds_made(self) -> int:
        """The same on all ranks, whatever other groups each belongs to."""
        return sum(count for key, count in self.groups_made.items() if key.endswith("/world"))

    def describe(self, report: bytes) -> bytes:
        """Adds this rank's place to its own report."""
        if self.cards == 1:
            return report
        rank = self.peers.rank
        merged = messages.Report.FromString(_core.merge_reports([(rank, True, report)], self.cards))
        if isinstance(self.peers, StorePeers):
            for entry in merged.ranks:
                entry.stands_for = str(rank)
        return bytes(merged.SerializeToString())


def torchrun_variables(rank: int, cards: int, cards_per_node: int) -> dict[str, str]:
    node, local_rank = divmod(rank, cards_per_node)
    values = {
        "RANK": rank,
        "WORLD_SIZE": cards,
        "LOCAL_RANK": local_rank,
        # The last node may be partly filled.
        "LOCAL_WORLD_SIZE": min(cards_per_node, cards - node * cards_per_node),
        "GROUP_RANK": node,
        "GROUP_WORLD_SIZE": -(-cards // cards_per_node),
        "ROLE_NAME": "default",
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": cards,
        # Nothing listens there, or connects.
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": 29500,
        "TORCHELASTIC_RUN_ID": "none",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", 1),
    }
    return {name: str(value) for name, value in values.items()}
