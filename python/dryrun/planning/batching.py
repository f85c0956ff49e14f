"""Continuous batching as vLLM does it: first come first served, with prompts cut into chunks."""

import collections
import dataclasses

from dryrun.planning.deployment import BLOCK_TOKENS, Deployment
from dryrun.serving import load
from dryrun.serving.meter import Meter


@dataclasses.dataclass(slots=True)
class _Request:
    name: str
    # Its prompt, and its answer so far.
    tokens: int
    cached: int = 0


def _blocks(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class _Scheduler:
    def __init__(self, deployment: Deployment, wanted: load.Load, cache_tokens: int) -> None:
        self.meter = Meter()
        self._deployment, self._wanted = deployment, wanted
        self._free = cache_tokens // BLOCK_TOKENS
        self._waiting: collections.deque[_Request] = collections.deque()
        self._running: list[_Request] = []

    def submit(self, name: str) -> None:
        self._waiting.append(_Request(name, self._wanted.input))

    def step(self) -> None:
        queries = self._schedule()
        batch = self._running[: len(queries)]
        sampled = [each for each in batch if each.cached == each.tokens]
        keys = [each.cached for each in batch]
        self.meter.now += self._deployment.step_seconds(queries, keys, len(sampled))
        for request in sampled:
            request.tokens += 1
            self.meter.produce(request.name, 1)
            if request.tokens == self._wanted.input + self._wanted.output:
                self.meter.end(request.name)
                self._running.remove(request)
                self._free += _blocks(request.cached)

    def _schedule(self) -> list[int]:
        """The new tokens of each request that runs, from the first on."""
        queries: list[int] = []
        budget, preemptions = self._deployment.engine.batched_tokens, self.meter.preemptions
        while budget:
            if len(queries) == len(self._running) and not (
                preemptions == self.meter.preemptions and self._admit()
            ):
                break
            request = self._running[len(queries)]
            count = min(request.tokens - request.cached, budget)
            needed = _blocks(request.cached + count) - _blocks(request.cached)
            if needed > self._free:
                self._preempt_newest()
                continue
            self._free, budget = self._free - needed, budget - count
            request.cached += count
            queries.append(count)
        return queries

    def _admit(self) -> bool:
        has_room = len(self._running) < self._deployment.engine.sequences
        if not (self._waiting and has_room and _blocks(self._waiting[0].tokens) <= self._free):
            return False
        self._running.append(self._waiting.popleft())
        return True

    def _preempt_newest(self) -> None:
        request = self._running.pop()
        self._free, request.cached = self._free + _blocks(request.cached), 0
        self._waiting.appendleft(request)
        self.meter.preemptions += 1


def serve(deployment: Deployment, wanted: load.Load, cache_tokens: int) -> Meter:
    """Requires that the cache holds one whole request."""
    scheduler = _Scheduler(deployment, wanted, cache_tokens)
    load.offer(wanted, scheduler.meter, scheduler.submit, scheduler.step)
    return scheduler.meter
