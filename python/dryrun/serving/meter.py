"""Follows requests on the virtual clock, and sums up their latencies."""

import dataclasses
import statistics
from typing import Any


@dataclasses.dataclass(slots=True)
class _Request:
    input: int
    arrived: float
    output: int = 0
    first_token: float = 0
    ended: float = 0


class Meter:
    def __init__(self) -> None:
        self.now = 0.0
        self.preemptions = 0
        self._open: dict[str, _Request] = {}
        self._ended: list[_Request] = []
        self._most_open = 0

    @property
    def unanswered(self) -> int:
        return len(self._open)

    def arrive(self, name: str, tokens: int, time: float) -> None:
        self._open.setdefault(name, _Request(tokens, time))
        self._most_open = max(self._most_open, len(self._open))

    def produce(self, name: str, tokens: int) -> None:
        if request := self._open.get(name):
            request.first_token = request.first_token if request.output else self.now
            request.output += tokens

    def end(self, name: str) -> None:
        if request := self._open.pop(name, None):
            request.ended = self.now
            self._ended.append(request)

    def cut_short(self, name: str) -> None:
        """A request that was given up before its first token is left out."""
        if name in self._open and not self._open[name].output:
            del self._open[name]
        self.end(name)

    def describe(self, serving: Any, from_clients: bool) -> None:
        ended = self._ended
        seconds = ended[-1].ended - min(each.arrived for each in ended) if ended else 0
        if seconds <= 0:
            return
        load = serving.load
        load.requests, load.seconds, load.from_clients = len(ended), seconds, from_clients
        load.input_tokens = sum(each.input for each in ended)
        load.output_tokens = sum(each.output for each in ended)
        load.requests_per_second = len(ended) / seconds
        load.output_tokens_per_second = load.output_tokens / seconds
        load.concurrency, load.preemptions = self._most_open, self.preemptions
        _sum_up([r.first_token - r.arrived for r in ended if r.output], load.first_token)
        later = [(r.ended - r.first_token) / (r.output - 1) for r in ended if r.output > 1]
        _sum_up(later, load.each_later_token)
        _sum_up([r.ended - r.arrived for r in ended], load.whole_request)


def _sum_up(seconds: list[float], latency: Any) -> None:
    if seconds:
        points = seconds if len(seconds) > 1 else 2 * seconds
        cuts = statistics.quantiles(points, n=100, method="inclusive")
        latency.mean = statistics.fmean(seconds)
        latency.p50, latency.p90, latency.p99 = cuts[49], cuts[89], cuts[98]
