"""One card's memory and step times when a model is served as vllm-ascend serves it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from dryrun import messages, runs
from dryrun.planning.model import Model

BLOCK_TOKENS = 128
# vLLM pads the vocabulary to a multiple of this.
_VOCABULARY_UNIT = 64


@dataclasses.dataclass(frozen=True)
class Engine:
    """The settings that vLLM takes, with the defaults of `vllm serve`."""

    model: Model
    max_length: int
    utilization: float = 0.92
    batched_tokens: int = 2048
    sequences: int = 256
    # W8A8, in all products but the output layer's.
    is_quantised: bool = False


def _tensor(*shape: int, dtype: str = "bfloat16") -> dict[str, Any]:
    return {"shape": shape, "dtype": dtype}


class Deployment:
    def __init__(self, engine: Engine, cards: int, run: runs.Run) -> None:
        self.engine, self.cards, self._run = engine, cards, run
        model = self._model = engine.model
        self._heads = model.heads // cards
        # With more cards than key-value heads, each has a copy of one.
        self._key_heads = max(model.key_heads // cards, 1)
        self._query_width = self._heads * model.head_size
        self._key_width = self._key_heads * model.head_size
        self._vocabulary = -(-model.vocabulary // _VOCABULARY_UNIT) * _VOCABULARY_UNIT // cards
        self._dtype = "int8" if engine.is_quantised else "bfloat16"
        self._layer_seconds = functools.cache(self._time_layer)
        self._head_seconds = functools.cache(self._time_head)

    def describe(self) -> Any:
        engine, card = self.engine, self._run.report.ranks[0]
        taken = int(engine.utilization * card.capacity_bytes)
        weights, activations = self._weight_bytes(), self._activation_bytes()
        outside = self._communicator_bytes()
        room = max(taken - weights - activations - outside, 0)
        blocks = room // (BLOCK_TOKENS * self._model.layers * 2 * self._key_width * 2)
        shortfall = "no room for one request" if blocks * BLOCK_TOKENS < engine.max_length else ""
        if taken > card.capacity_bytes - card.outside_allocator_bytes - outside:
            shortfall = "less is free than --utilization"
        return messages.Serving(
            shortfall=shortfall,
            engine="a paged cache",
            cards=self.cards,
            tensor_parallel=self.cards,
            weight_bytes=weights,
            peak_activation_bytes=activations,
            outside_pytorch_bytes=outside,
            kv_cache_bytes=room,
            kv_cache_tokens=blocks * BLOCK_TOKENS,
            max_length=engine.max_length,
            full_length_requests=blocks / -(-engine.max_length // BLOCK_TOKENS),
        )

    def step_seconds(self, queries: Sequence[int], keys: Sequence[int], sampled: int) -> float:
        """For each request, its new tokens, and all its tokens with those."""
        layer = self._layer_seconds(sum(queries)) + self._time_attention(queries, keys)
        return self._model.layers * layer + self._head_seconds(sampled)

    def _products(self) -> list[tuple[int, int]]:
        """The inputs and outputs of a layer's dense weights."""
        hidden, width = self._model.hidden, self._model.width // self.cards
        attention = [(hidden, self._query_width + 2 * self._key_width), (self._query_width, hidden)]
        return attention + [(hidden, 2 * width), (width, hidden)] * bool(width)

    def _weight_bytes(self) -> int:
        model = self._model
        layer = sum(rows * columns for rows, columns in self._products())
        layer += model.experts * model.per_expert // self.cards
        layer *= 1 if self.engine.is_quantised else 2
        layer += 2 * model.hidden * (2 + model.experts)
        tables = (1 if model.is_tied else 2) * self._vocabulary * model.hidden
        # The cosines and sines together, and each again for both halves of a head.
        angles = 3 * model.longest * model.head_size
        return model.layers * layer + 2 * (tables + angles)

    def _activation_bytes(self) -> int:
        """The larger of a full batch's feed-forward part, and the sampling of all sequences."""
        model, engine = self._model, self.engine
        routed = model.chosen_experts * (2 * model.hidden + 3 * model.expert_width // self.cards)
        per_token = 4 * model.hidden + 3 * model.width // self.cards + routed
        sampling = 10 * min(engine.sequences, engine.batched_tokens) * model.vocabulary
        return max(2 * engine.batched_tokens * per_token, sampling)

    def _communicator_bytes(self) -> int:
        buffer = self._run.profile.interconnect.group_buffer
        return int(buffer.mebibytes * buffer.copies * 2**20) if self.cards > 1 else 0

    def _kernel(self, name: str, outputs: list[Any], /, **arguments: Any) -> float:
        return float(self._run.simulator.prepare(name, arguments, outputs)["seconds"])

    def _product(self, tokens: int, rows: int, columns: int, dtype: str = "bfloat16") -> float:
        given = {"self": _tensor(tokens, rows, dtype=dtype)}
        given["mat2"] = _tensor(rows, columns, dtype=dtype)
        return self._kernel("mm", [_tensor(tokens, columns)], **given)

    def _pass_over(self, elements: int) -> float:
        """A kernel that reads so many, and writes as many."""
        return self._kernel("neg", [_tensor(elements)], **{"self": _tensor(elements)})

    def _collective(self, name: str, elements: int) -> float:
        ranks = list(range(self.cards))
        return self._run.simulator.collective_seconds(name, 2 * elements, ranks) * (self.cards > 1)

    def _time_layer(self, tokens: int) -> float:
        model, rotated = self._model, self._query_width + self._key_width
        seconds = sum(self._product(tokens, *each, self._dtype) for each in self._products())
        # Two norms with their sums, the rotation, the cache's update and the gate.
        widths = [2 * model.hidden, 2 * model.hidden, rotated, 2 * self._key_width]
        widths += [3 * model.width // self.cards // 2] * bool(model.width)
        widths += [self._query_width, self._key_width] * model.norms_heads
        widths += [rows for rows, _ in self._products()] * self.engine.is_quantised
        seconds += sum(self._pass_over(tokens * width) for width in widths)
        seconds += 2 * self._collective("all_reduce", tokens * model.hidden)
        return seconds + (self._time_experts(tokens) if model.experts else 0)

    def _time_experts(self, tokens: int) -> float:
        model, dtype = self._model, self._dtype
        rows, width = tokens * model.chosen_experts, max(model.expert_width // self.cards, 1)
        seconds = self._product(tokens, model.hidden, model.experts)
        for depth, columns in ((model.hidden, 2 * width), (width, model.hidden)):
            seconds += self._kernel(
                "npu_grouped_matmul",
                [_tensor(rows, columns)],
                x=[_tensor(rows, depth, dtype=dtype)],
                weight=[_tensor(model.experts, depth, columns, dtype=dtype)],
            )
        # Choosing, sorting, the gate, and adding up.
        moved = (tokens * model.experts, rows * model.hidden, 2 * rows * width, rows * model.hidden)
        return seconds + sum(self._pass_over(elements // 2 + 1) for elements in moved)

    def _time_attention(self, queries: Sequence[int], keys: Sequence[int]) -> float:
        """As one request with all the arithmetic, and one that reads the rest of the keys."""
        tokens, blocks = sum(queries), sum(keys) // BLOCK_TOKENS + 1
        seen = sum(new * (old - new / 2) for new, old in zip(queries, keys, strict=True)) / tokens
        query = _tensor(tokens, self._heads, self._model.head_size)
        cache = _tensor(blocks, BLOCK_TOKENS, self._key_width)
        return self._kernel(
            "npu_fused_infer_attention_score",
            [query],
            query=query,
            key=cache,
            value=cache,
            block_table=_tensor(2, blocks, dtype="int32"),
            block_size=BLOCK_TOKENS,
            actual_seq_lengths=[tokens, tokens],
            actual_seq_lengths_kv=[seen, sum(keys) - seen],
            num_heads=self._heads,
            input_layout="TND",
        )

    def _time_head(self, sequences: int) -> float:
        sequences = max(sequences, 1)
        logits = sequences * self._model.vocabulary
        seconds = self._product(sequences, self._model.hidden, self._vocabulary)
        return seconds + self._collective("all_gather", logits) + self._pass_over(3 * logits)
