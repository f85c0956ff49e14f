"""A made-up load, and the loop that offers it to an engine on the virtual clock."""

import collections
import dataclasses
import itertools
import math
import random
import re
from collections.abc import Callable

from dryrun.serving.meter import Meter

EXAMPLE = "requests=200,input=1024,output=256,rate=4"
# So many times the concurrency are sent, so that the median request is past the first rush.
ROUNDS = 3
_LARGEST = {"requests": 10**5, "input": 2**24, "output": 2**24, "rate": 10**6, "concurrency": 10**5}


@dataclasses.dataclass(frozen=True)
class Load:
    requests: int = 100
    # Tokens in each request.
    input: int = 1024
    output: int = 256
    # Requests a second, at random times. None sends all at once.
    rate: float | None = None
    # A request is held back while this many are unanswered.
    concurrency: int | None = None


def parse(text: str) -> Load:
    """Raises ValueError."""
    fields: dict[str, float] = {}
    for part in filter(None, re.split(r"[,\s]+", re.sub(r"\s*=\s*", "=", text.lower()))):
        name, _, number = part.partition("=")
        if name not in _LARGEST:
            raise ValueError(f"a load has {', '.join(_LARGEST)}, as in {EXAMPLE}, and no {name!r}")
        try:
            fields[name] = float(number) if name == "rate" else int(number)
        except ValueError:
            fields[name] = math.nan
        if not 0 < fields[name] <= _LARGEST[name]:
            raise ValueError(
                f"a load's {name} must be above 0 and at most {_LARGEST[name]:,}, not {number!r}"
            )
    fields.setdefault("requests", max(Load.requests, ROUNDS * fields.get("concurrency", 0)))
    return Load(**fields)  # type: ignore[arg-type]


def offer(
    load: Load, meter: Meter, submit: Callable[[str], None], step: Callable[[], None]
) -> None:
    """`step` runs the engine once, and tells `meter` its time and its tokens."""
    chance = random.Random(0)
    gaps = (chance.expovariate(load.rate) if load.rate else 0 for _ in range(load.requests - 1))
    due = collections.deque(itertools.accumulate(gaps, initial=meter.now))
    most, had_room_since = load.concurrency or math.inf, meter.now
    while due or meter.unanswered:
        if not meter.unanswered:
            meter.now = max(meter.now, due[0])
        while due and due[0] <= meter.now and meter.unanswered < most:
            name = f"load-{len(due)}"
            meter.arrive(name, load.input, max(due.popleft(), had_room_since))
            submit(name)
        was_full = meter.unanswered >= most
        step()
        had_room_since = meter.now if was_full else had_room_since
