"""The sizes of a decoder, from its Hugging Face configuration."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from dryrun.errors import SetupError

_LARGEST_CONFIG = 16 * 2**20
_MOST_LAYERS = 1000
_LARGEST_SIZE = 2**24
_USUAL_LONGEST = 2**15
# All have RMS norms, rotary positions, grouped heads and gated feed-forward layers.
_KINDS = ("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "seed_oss")


@dataclasses.dataclass(frozen=True)
class Model:
    layers: int
    hidden: int
    heads: int
    key_heads: int
    head_size: int
    vocabulary: int
    # Of the feed-forward part that every token passes. With experts, it is the shared one, or 0.
    width: int
    experts: int = 0
    chosen_experts: int = 0
    expert_width: int = 0
    norms_heads: bool = False
    is_tied: bool = False
    longest: int = _USUAL_LONGEST
    states_quantisation: bool = False

    @property
    def query_width(self) -> int:
        return self.heads * self.head_size

    @property
    def key_width(self) -> int:
        return self.key_heads * self.head_size

    @property
    def dense_per_layer(self) -> int:
        """Parameters, like the next two, without norms, biases and the router."""
        return self.hidden * (2 * self.query_width + 2 * self.key_width + 3 * self.width)

    @property
    def per_expert(self) -> int:
        return 3 * self.hidden * self.expert_width

    @property
    def parameters(self) -> int:
        tables = (1 if self.is_tied else 2) * self.vocabulary * self.hidden
        return tables + self.layers * (self.dense_per_layer + self.experts * self.per_expert)

    def flops_per_token(self, length: int) -> int:
        """Of forward and backward passes. Causal attention counts half of the square."""
        used = self.dense_per_layer + self.chosen_experts * self.per_expert
        layer = used + self.hidden * self.experts + self.query_width * length
        return 6 * (self.layers * layer + self.vocabulary * self.hidden)


def read(name: str) -> Model:
    """`name` is a Hugging Face name, a config.json or a folder that has one."""
    try:
        path = Path(name, "config.json") if Path(name).is_dir() else Path(name)
        if not (Path(name).exists() or name.endswith(".json")):
            from huggingface_hub import hf_hub_download

            path = Path(hf_hub_download(name, "config.json"))
        if path.stat().st_size > _LARGEST_CONFIG:
            raise ValueError("it is over 16 MiB")
        fields = json.loads(path.read_bytes())
        if not isinstance(fields, dict):
            raise TypeError("it is no JSON object")
        return _from_fields(fields)
    except Exception as error:  # The Hub has many kinds.
        cause = " ".join(str(error).split())[:300]
        raise SetupError(f"cannot plan for {name}: {cause}") from error


def _from_fields(fields: dict[str, Any]) -> Model:
    kind = fields.get("model_type")
    if kind not in _KINDS:
        raise ValueError(f"this plan takes the model types {', '.join(_KINDS)}, not {kind!r}")

    def size(name: str, default: int | None = None, largest: int = _LARGEST_SIZE) -> int:
        value = fields.get(name)
        if not value and default is not None:
            return default
        if type(value) is not int or not 0 < value <= largest:
            raise ValueError(f"{name} must be a whole number from 1 to {largest:,}, not {value!r}")
        return value

    hidden, heads = size("hidden_size"), size("num_attention_heads")
    model = Model(
        layers=size("num_hidden_layers", largest=_MOST_LAYERS),
        hidden=hidden,
        heads=heads,
        key_heads=size("num_key_value_heads", heads),
        head_size=size("head_dim", hidden // heads),
        vocabulary=size("vocab_size"),
        width=size("intermediate_size"),
        norms_heads=kind.startswith("qwen3"),
        is_tied=bool(fields.get("tie_word_embeddings")),
        longest=size("max_position_embeddings", _USUAL_LONGEST),
        states_quantisation=bool(fields.get("quantization_config")),
    )
    if heads % model.key_heads or not model.head_size:
        raise ValueError(f"{heads} heads do not suit its key-value heads or its hidden_size")
    if not kind.endswith(("moe", "mixtral")):
        return model
    if fields.get("mlp_only_layers") or size("decoder_sparse_step", 1) > 1:
        raise ValueError("only some of its layers have experts")
    experts = size("num_local_experts", 0) or size("num_experts")
    return dataclasses.replace(
        model,
        width=size("shared_expert_intermediate_size", 0),
        experts=experts,
        chosen_experts=size("num_experts_per_tok", largest=experts),
        expert_width=size("moe_intermediate_size", model.width),
    )
