"""Chooses the values to try. It assumes that what fits lies on one side of a single limit."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

MOST_REJECTIONS_IN_A_ROW = 40
# A program that has accepted nothing so far is probably broken.
MOST_REJECTIONS_AT_FIRST = 12
# Past this many probes the predictions are doing badly, and every other probe halves the interval.
_TRUSTED_PROBES = 7
# How far below a full card fragmentation usually puts the limit.
_FRAGMENTATION = 0.03


@dataclasses.dataclass(frozen=True)
class Measurement:
    fits: bool
    # The share of the card, or of the budget, that the run needs.
    load: float


class Strategy:
    """Iterate for values to try, and `record` each one's result before taking the next."""

    def __init__(self, values: Sequence[int], fewest: bool, hints: Mapping[int, float]) -> None:
        """`values` ascend. With `fewest`, it is the high ones that fit.

        `hints` are expected loads. They steer the search and decide nothing.
        """
        self._hints = hints
        self._values = values
        self._fewest = fewest
        # None for a value that the program rejected.
        self._results: dict[int, Measurement | None] = {}
        self._rejections = 0
        # The limit lies between these, which have been tried unless they are out of range.
        self._below, self._above = values[0] - 1, values[-1] + 1

    def record(self, value: int, result: Measurement | None) -> None:
        self._results[value] = result
        self._rejections = 0 if result else self._rejections + 1
        if result and result.fits != self._fewest:
            self._below = value
        elif result:
            self._above = value

    @property
    def best(self) -> int | None:
        return self._if_tried(self._above if self._fewest else self._below)

    @property
    def first_failure(self) -> int | None:
        """The accepted value next to the best one."""
        return self._if_tried(self._below if self._fewest else self._above)

    @property
    def gave_up(self) -> bool:
        """Whether the search ended with values untried that might have been better."""
        return self._roundest(self._below, self._above) is not None

    def __iter__(self) -> Iterator[int]:
        while (value := self._choose()) is not None:
            yield value

    def _if_tried(self, value: int) -> int | None:
        return value if value in self._results else None

    def _choose(self) -> int | None:
        measured = {value: result for value, result in self._results.items() if result}
        if self._rejections >= (MOST_REJECTIONS_IN_A_ROW if measured else MOST_REJECTIONS_AT_FIRST):
            return None
        rejected = [value for value in self._results if self._below < value < self._above]
        if not rejected:
            return self._nearest(self._predict(measured))
        # Programs reject values that are not round, and values past a ceiling. Try both in turn.
        choice = None
        if len(self._results) % 2 == 0:
            choice = self._roundest(self._below, min(rejected)) or self._lowest_untried()
        return choice or self._roundest(self._below, self._above)

    def _predict(self, measured: dict[int, Measurement]) -> float:
        """Where the load reaches the card's limit, if it is linear in a size or in 1 / cards.

        If batch 1 takes 30% of the card and batch 4 takes 60%, it is full near batch 8.
        """
        loads = {**self._hints, **{value: result.load for value, result in measured.items()}}
        # Communication can make one card the only count that fits.
        one_may_do = self._fewest and not measured and loads.get(self._values[0], 0) <= 1
        if len(loads) < 2 or one_may_do:
            return 4 * max(measured, default=0)
        ends = [measured[value] for value in (self._below, self._above) if value in measured]
        middle = math.sqrt(max(self._below, 1) * self._above)
        if len(measured) > _TRUSTED_PROBES and len(measured) % 2:
            return middle
        # Aim short of a full card, until a probe has come close.
        is_close = any(abs(end.load - 1) < 3 * _FRAGMENTATION for end in ends)
        target = 1.0 if is_close else 1 - _FRAGMENTATION
        failed = min((end.load for end in ends if not end.fits), default=math.inf)
        if failed <= 1:
            target = max(failed - _FRAGMENTATION, sum(end.load for end in ends) / 2)
        first, second = sorted(loads, key=lambda value: abs(loads[value] - target))[:2]
        x0, x1 = (1 / value if self._fewest else value for value in (first, second))
        slope = (loads[second] - loads[first]) / (x1 - x0)
        if slope <= 0:
            return middle if len(ends) == 2 else math.inf
        limit = x0 + (target - loads[first]) / slope
        if not self._fewest:
            return limit
        return math.ceil(1 / limit) if limit > 0 else math.inf

    def _open_values(self) -> Sequence[int]:
        if isinstance(self._values, range):
            return range(self._below + 1, self._above)
        return [value for value in self._values if self._below < value < self._above]

    def _nearest(self, wanted: float) -> int | None:
        values = self._open_values()
        if not values:
            return None
        if isinstance(values, range):
            return int(min(max(wanted, values[0]), values[-1]))
        return next((value for value in values if value >= wanted), values[-1])

    def _lowest_untried(self) -> int | None:
        return next((value for value in self._open_values() if value not in self._results), None)

    def _roundest(self, below: int, above: int) -> int | None:
        """The untried value between the two that the highest power of two divides."""
        for power in reversed(range(above.bit_length())):
            unit = 1 << power
            for value in range((below // unit + 1) * unit, above, unit):
                if value not in self._results and value in self._values:
                    return value
        return None
