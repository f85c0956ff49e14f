"""Attention for training.

Layouts: B batch, S sequence, N heads, D head size, H = N * D, T all tokens.
"""

from typing import Any

import torch
from torch import Tensor

from dryrun.pytorch.fused.registry import like, shapes


def sizes_of(tensor: Tensor, layout: str, heads: int) -> dict[str, Any]:
    if tensor.dim() != len(layout):
        raise RuntimeError(
            f"the layout {layout} needs {len(layout)} dimensions, not {tensor.dim()}"
        )
    sizes = {"B": 1, **dict(zip(layout, tensor.shape, strict=True))}
    if "H" in sizes:
        if sizes["H"] % heads:
            raise RuntimeError(f"{heads} heads do not divide the hidden size {sizes['H']}")
        sizes.update(N=heads, D=sizes["H"] // heads)
    return sizes


def output(
    query: Tensor, sizes: dict[str, Any], layout: str, head_size: Any, dtype: Any = None
) -> Tensor:
    sizes = {**sizes, "D": head_size, "H": sizes["N"] * head_size}
    return query.new_empty([sizes[letter] for letter in layout], dtype=dtype)


def statistic(query: Tensor, sizes: dict[str, Any], width: int) -> Tensor:
    """Numbers for each query and head."""
    rows = [sizes[letter] for letter in ("TN" if "T" in sizes else "BNS")]
    return query.new_empty([*rows, width], dtype=torch.float32)


def _training_outputs(
    query: Tensor, key: Tensor, value: Tensor, heads: int, layout: str
) -> list[Tensor]:
    layout = layout.upper()
    sizes = sizes_of(query, layout, heads)
    # Key and value have the same heads, which may be fewer than the query's.
    result = output(query, sizes, layout, sizes["D"] * value.shape[-1] // key.shape[-1])
    return [result, statistic(query, sizes, 8), statistic(query, sizes, 8), query.new_empty([0])]


def _gradients(*inputs: Any) -> tuple[Tensor, ...]:
    return tuple(inputs[0].new_empty([0]) if tensor is None else like(tensor) for tensor in inputs)


@shapes("npu_fusion_attention", "npu_fusion_attention_v2")
def _fusion_attention(*args: Any, **_: Any) -> Any:
    return (*_training_outputs(*args[:5]), 0, 0, 0)


@shapes("npu_fusion_attention_v3")
def _fusion_attention_v3(*args: Any) -> Any:
    seed, offset = (args[0].new_empty([1], dtype=torch.int64) for _ in range(2))
    return (*_training_outputs(*args[:5]), seed, offset)


@shapes("npu_fusion_attention_grad", "npu_fusion_attention_grad_v3")
def _fusion_attention_grad(*args: Any, pse: Any, sink: Any, **_: Any) -> Any:
    return _gradients(*args[:3], pse, sink)


@shapes("npu_fusion_attention_grad_v2")
def _fusion_attention_grad_v2(*args: Any, **named: Any) -> Any:
    return _gradients(*args[:3], *map(named.get, ("pse", "query_rope", "key_rope", "sink")))


@shapes("npu_sparse_flash_attention")
def _sparse_attention(query: Tensor, key: Tensor, *_: Any, **named: Any) -> Any:
    *batch, tokens, heads, _size = query.shape
    key_heads = key.shape[query.dim() - 2]
    rows = [*batch, key_heads, tokens, heads // key_heads] if named["return_softmax_lse"] else [0]
    largest = query.new_empty(rows, dtype=torch.float32)
    return like(query), largest, like(largest)


@shapes("npu_sparse_flash_attention_grad")
def _sparse_attention_grad(*args: Any) -> Any:
    query_rope, key_rope = args[10:12]
    return _gradients(*args[:3], query_rope, key_rope)


@shapes("npu_kv_quant_sparse_flash_attention")
def _quantised_sparse_attention(query: Tensor, *_: Any, **named: Any) -> Tensor:
    return query.new_empty([*query.shape[:-1], query.shape[-1] - named["rope_head_dim"]])


@shapes("npu_quant_lightning_indexer")
def _chosen_keys(query: Tensor, key: Tensor, *_: Any, **named: Any) -> Tensor:
    shape = [*query.shape[:-2], key.shape[-2], named["sparse_count"]]
    return query.new_empty(shape, dtype=torch.int32)


@shapes("npu_lightning_indexer")
def _indexer(query: Tensor, key: Tensor, _weights: Tensor, **named: Any) -> tuple[Tensor, Tensor]:
    indices = _chosen_keys(query, key, **named)
    return indices, query.new_empty(indices.shape if named["return_value"] else [0])


@shapes("npu_lightning_indexer_grad")
def _indexer_grad(query: Tensor, key: Tensor, _dy: Any, _at: Any, weights: Tensor, *_: Any) -> Any:
    return _gradients(query, key, weights)


@shapes("npu_sparse_lightning_indexer_grad_kl_loss")
def _indexer_loss(query: Tensor, _key: Tensor, *args: Any, **_: Any) -> Any:
    """The gradients of the indexer's query, key and weights, and then the loss."""
    return (*_gradients(*args[:3]), query.new_empty([1], dtype=torch.float32))


@shapes("_ring_attention_update")
def _merged(output: Tensor, largest: Tensor, total: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return like(output), like(largest), like(total)
