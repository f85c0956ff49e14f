"""The shapes of the Llama 3 family, for the cluster examples."""

from transformers import LlamaConfig

# Width, MLP width, layers, attention heads and vocabulary.
SIZES = {
    "tiny": (512, 1536, 4, 8, 4096),
    "8b": (4096, 14336, 32, 32, 128256),
    "70b": (8192, 28672, 80, 64, 128256),
    "405b": (16384, 53248, 126, 128, 128256),
}


def llama_config(size: str) -> LlamaConfig:
    width, mlp_width, layers, heads, vocabulary = SIZES[size]
    return LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=mlp_width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=8,
        max_position_embeddings=8192,
        use_cache=False,
    )
