"""Finds which ranks of a world are on this machine, when the job started them by itself.

A shell loop or torch.multiprocessing may start all ranks, or only those of one node. Each answers
here and waits until all have, or until nothing else in the job is working.
"""

import hashlib
import json
import os
import time

from dryrun.job.environment import Settings

_QUIET_SECONDS = 3.0
# Something else in the job may work for ever.
_LONGEST_SECONDS = 120.0
_POLL_SECONDS = 0.1


def answer(settings: Settings, address: str, rank: int, cards: int) -> tuple[str, list[int]]:
    """Returns the world's name, and its ranks that are here."""
    import filelock

    from dryrun.job.activity import Activity

    key = hashlib.sha256(f"{address} {cards}".encode()).hexdigest()[:12]
    lock = filelock.FileLock(settings.folder / f"world-{key}.lock")
    with lock:
        # A job may use one address for one world after another.
        number = 0
        while (world := settings.folder / f"world-{key}-{number}").exists() and (
            (world / "closed").exists() or (world / str(rank)).exists()
        ):
            number += 1
        world.mkdir(exist_ok=True)
        (world / str(rank)).write_text(str(os.getpid()))
    activity, deadline = Activity(settings.keeper), time.monotonic() + _LONGEST_SECONDS
    while True:
        with lock:
            if (world / "closed").exists():
                return world.name, json.loads((world / "closed").read_bytes())
            here = {int(path.read_text()): int(path.name) for path in world.iterdir()}
            if (
                len(here) == cards
                or activity.quiet_seconds(ignored=here) > _QUIET_SECONDS
                or time.monotonic() > deadline
            ):
                (world / "closed").write_text(json.dumps(sorted(here.values())))
                continue
        time.sleep(_POLL_SECONDS)
