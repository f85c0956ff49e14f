"""Writes folders that vLLM can serve in a dry run: a published config and a byte-level tokenizer.

Usage: models.py FOLDER
"""

import json
import sys
from pathlib import Path

_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128256,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
_QWEN = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "vocab_size": 151936,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
}
_EXPERTS = {
    **_QWEN,
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
_INT8 = {"num_bits": 8, "type": "int", "symmetric": True}
_W8A8 = {
    "quant_method": "compressed-tensors",
    "format": "int-quantized",
    "ignore": ["lm_head", "re:.*mlp.gate$"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {**_INT8, "strategy": "channel", "dynamic": False},
            "input_activations": {**_INT8, "strategy": "token", "dynamic": True},
        }
    },
}


def _sized(kind: dict, layers: int, hidden: int, width: int, heads: int) -> dict:
    names = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
    return kind | dict(zip(names, (layers, hidden, width, heads), strict=True))


CONFIGS = {
    "llama-3-8b": _sized(_LLAMA, 32, 4096, 14336, 32),
    "llama-3-70b": _sized(_LLAMA, 80, 8192, 28672, 64),
    "qwen3-0.6b": _sized(_QWEN, 28, 1024, 3072, 16) | {"tie_word_embeddings": True},
    "qwen3-8b": _sized(_QWEN, 36, 4096, 12288, 32),
    "qwen3-32b": _sized(_QWEN, 64, 5120, 25600, 64),
    "qwen3-30b-a3b": _sized(_EXPERTS, 48, 2048, 6144, 32),
}
CONFIGS |= {f"{name}-w8a8": c | {"quantization_config": _W8A8} for name, c in CONFIGS.items()}


def write(name: str, folder: Path, **changes: object) -> Path:
    import tokenizers

    folder.mkdir(parents=True, exist_ok=True)
    config = {**CONFIGS[name], "torch_dtype": "bfloat16", "eos_token_id": 256, **changes}
    (folder / "config.json").write_text(json.dumps(config))
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    bytewise = tokenizers.ByteLevelBPETokenizer({c: i for i, c in enumerate(alphabet)}, [])
    bytewise.add_special_tokens(["<|end|>"])
    bytewise.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|end|>",
        "chat_template": "{% for message in messages %}{{ message.content }}{% endfor %}",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


if __name__ == "__main__":
    for each in CONFIGS:
        write(each, Path(sys.argv[1], each))
