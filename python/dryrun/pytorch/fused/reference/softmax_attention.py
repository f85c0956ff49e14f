"""What all attention kernels compute. Tensors are [batch, heads, tokens, size]."""

import collections
import hashlib
import math
from typing import NamedTuple

import torch
from torch import Tensor

from dryrun.pytorch.fused.reference.registry import generator, require, wide

_MOST_SEEDS = 2**16

# Not every kernel hands its dropout's seed to its gradient, but each hands over its output, which
# checkpointing and offloading reproduce. So the seed is found by a digest of the output.
_seeds: collections.OrderedDict[bytes, int] = collections.OrderedDict()


class Attended(NamedTuple):
    output: Tensor
    # Of each row of scores: its largest, and the sum of the exponentials of the rest above that.
    largest: Tensor
    total: Tensor

    @property
    def logsumexp(self) -> Tensor:
        return self.largest + self.total.log()


class Dropout:
    """The same seed gives the same masks, in the same order."""

    def __init__(self, probability: float, output: Tensor | None = None) -> None:
        """With the `output` of a forward pass, repeats that pass's masks."""
        self._probability = probability
        if probability > 0:
            seed = generator().initial_seed() if output is None else _seeds.get(_digest(output))
            require(seed is not None, "a dropout mask that its own forward pass did not draw")
            self._generator = torch.Generator().manual_seed(seed or 0)

    def __call__(self, weights: Tensor) -> Tensor:
        if self._probability == 0:
            return weights
        kept = torch.rand(weights.shape, generator=self._generator) >= self._probability
        return weights * kept / ((1 - self._probability) or 1)

    def remember(self, output: Tensor) -> None:
        if self._probability > 0:
            _seeds[_digest(output)] = self._generator.initial_seed()
            if len(_seeds) > _MOST_SEEDS:
                _seeds.popitem(last=False)


def _digest(output: Tensor) -> bytes:
    return hashlib.sha1(output.float().contiguous().numpy(), usedforsecurity=False).digest()


def band(rows: int, columns: int, before: float, after: float, shift: int = 0) -> Tensor:
    """True where a key is hidden: outside `before` and `after` its query's place plus `shift`."""
    distance = torch.arange(columns) - torch.arange(shift, rows + shift)[:, None]
    return (distance > after) | (distance < -before)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    *,
    hidden: Tensor | None = None,
    bias: Tensor | None = None,
    sink: Tensor | None = None,
    dropout: Dropout | None = None,
) -> Attended:
    """`bias` is added to the scaled scores. A query that sees no key gives zeros."""
    batch, heads, rows, _ = query.shape
    # The query heads that share a key head become more rows of one head.
    grouped = wide(query).reshape(batch, key.shape[1], -1, query.shape[-1])
    scores = (grouped @ wide(key).mT).view(batch, heads, rows, key.shape[2]) * scale
    if bias is not None:
        scores = scores + bias
    if hidden is not None:
        scores = scores.masked_fill(hidden, -math.inf)
    if sink is not None:
        scores = torch.cat([scores, sink.view(1, -1, 1, 1).expand(batch, -1, rows, 1)], -1)
    largest = scores.detach().amax(-1, keepdim=True).clamp(min=torch.finfo(scores.dtype).min)
    weights = (scores - largest).exp()
    total = weights.sum(-1, keepdim=True)
    # The largest score adds 1, so only a row with none is changed.
    weights = weights[..., : key.shape[2]] / total.masked_fill(total == 0, 1)
    weights = dropout(weights) if dropout else weights
    output = weights.reshape(*grouped.shape[:3], -1) @ wide(value)
    return Attended(output.view(batch, heads, rows, -1), largest, total)
