"""A shim for flash_attn_2_cuda, the compiled half of flash-attn 2, under its own Python half.

Each function takes the extension's arguments, and returns the tensors that release 2.8 returns.
The kernels' scratch memory is in their records.
"""

import importlib.machinery
import sys
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from dryrun import runs
from dryrun.pytorch import launches

_EXTENSION = "flash_attn_2_cuda"
_LARGEST_HEAD = 256
_ROW_BLOCK = 128

PATCHES = [launches.run_own_kernels("flash_attn")]


def start(run: runs.Run) -> None:
    if runs.on_npu(run):
        return
    shim = ModuleType(_EXTENSION)
    shim.__spec__ = importlib.machinery.ModuleSpec(_EXTENSION, None)
    vars(shim).update(
        {one.__name__: one for one in (fwd, varlen_fwd, fwd_kvcache, bwd, varlen_bwd)}
    )
    if _EXTENSION in sys.modules:
        run.warn(
            "flash_attn_extension",
            "flash-attn was imported before the dry run began, so its kernels are not simulated.",
        )
    else:
        sys.modules[_EXTENSION] = shim
        run.cleanup.callback(sys.modules.pop, _EXTENSION, None)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def _check(query: Tensor, key: Tensor, value: Tensor, *offsets: Tensor) -> None:
    """The first words of each message are those that people search for."""
    refusals = {
        "FlashAttention only supports Ampere GPUs or newer": (
            torch.cuda.get_device_capability() < (8, 0)
        ),
        "FlashAttention only support fp16 and bf16 data type": (
            query.dtype not in (torch.float16, torch.bfloat16)
        ),
        "query, key and value must have the same dtype": not query.dtype
        == key.dtype
        == value.dtype,
        "every tensor must be on CUDA": not all(t.is_cuda for t in (query, key, value, *offsets)),
        "cu_seqlens must have dtype int32": any(one.dtype != torch.int32 for one in offsets),
        f"FlashAttention only supports head dimension at most {_LARGEST_HEAD}": (
            query.size(-1) > _LARGEST_HEAD
        ),
        "the key's heads must divide the query's": query.size(-2) % key.size(-2) != 0,
        "key and value must have one shape, with the query's head size": (
            key.shape != value.shape or key.size(-1) != query.size(-1)
        ),
    }
    for message, applies in refusals.items():
        if applies:
            given = (f"{one.dtype} {list(one.shape)}" for one in (query, key, value))
            raise RuntimeError(f"{message}; the query, key and value are {', '.join(given)}")


def _launch(name: str, inputs: list[Tensor], writes: list[Tensor], **facts: int) -> None:
    """Packed sequences become a batch of one."""
    by_heads = ((one if one.dim() == 4 else one[None]).transpose(1, 2) for one in inputs)
    launches.launch_attention(name, by_heads, writes, **facts)


def _forward(
    inputs: list[Tensor], writes: list[Tensor], sequences: int, keys: int, causal: bool, splits: int
) -> None:
    """No query sees more than `keys` keys. With no `splits`, the kernel chooses them."""
    facts = {"sequences": sequences, "longest_key": keys, "is_causal": causal, "num_splits": splits}
    _launch("flash_attention_2", inputs, writes, **facts)


def _probabilities(query: Tensor, wanted: bool, batch: int, *lengths: int) -> Tensor:
    padded = (_round_up(length, _ROW_BLOCK) for length in lengths)
    return query.new_empty((batch, query.size(-2), *padded) if wanted else (0,))


def fwd(query: Tensor, key: Tensor, value: Tensor, out: Tensor | None, *rest: Any) -> list[Tensor]:
    _slopes, dropout, _scale, causal, _left, _right, _softcap, with_probabilities, *_ = rest
    _check(query, key, value)
    batch, rows, heads, _ = query.shape
    out = torch.empty_like(query) if out is None else out
    logsumexp = _floats(query, batch, heads, rows)
    probabilities = _probabilities(query, with_probabilities, batch, rows, key.size(1))
    results = [out, logsumexp, probabilities, query.new_empty(2, dtype=torch.int64)]
    _forward([query, key, value], results, batch, key.size(1), causal, 1 if dropout else 0)
    return results


def varlen_fwd(
    query: Tensor, key: Tensor, value: Tensor, out: Tensor | None, *rest: Any
) -> list[Tensor]:
    query_offsets, key_offsets, _used, _left_pad, _table, _slopes, rows, keys = rest[:8]
    dropout, _scale, _zero, causal, _left, _right, _softcap, with_probabilities = rest[8:16]
    _check(query, key, value, query_offsets, key_offsets)
    batch, rows, keys = query_offsets.numel() - 1, int(rows), int(keys)
    out = torch.empty_like(query) if out is None else out
    logsumexp = _floats(query, query.size(1), query.size(0))
    probabilities = _probabilities(query, with_probabilities, batch, rows, keys)
    # Only then may the keys be split.
    decodes_groups = rows == 1 and query.size(1) > key.size(-2) and not dropout
    inputs = [query[:, None] if decodes_groups else query, key, value]
    results = [out, logsumexp, probabilities, query.new_empty(2, dtype=torch.int64)]
    _forward(inputs, results, batch, keys, causal, 0 if decodes_groups else 1)
    return results


def fwd_kvcache(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> list[Tensor]:
    new_key, table, out, causal, splits = (rest[index] for index in (0, 7, 9, 11, 16))
    _check(query, key, value)
    keys = key.size(1) * (1 if table is None else table.size(1))
    out = torch.empty_like(query) if out is None else out
    results = [out, _floats(query, query.size(0), query.size(2), query.size(1))]
    appended = [] if new_key is None else [one[:, : new_key.size(1)] for one in (key, value)]
    _forward([query, key, value], results + appended, query.size(0), keys, causal, splits)
    return results


def _backward(
    tensors: tuple[Any, ...], sequences: int, keys: int, causal: bool, deterministic: bool
) -> list[Tensor]:
    """`sequences` is 0 unless they are packed."""
    _gradient, query, key, value, _out, _logsumexp, *given = tensors
    inputs, heads = [query, key, value], query.size(-2)
    gradients = [
        torch.empty_like(like) if one is None else one
        for one, like in zip(given, inputs, strict=True)
    ]
    if sequences:
        row_sums = _floats(query, heads, query.size(0) + _ROW_BLOCK * sequences)
    else:
        row_sums = _floats(query, query.size(0), heads, _round_up(query.size(1), _ROW_BLOCK))
    facts = {"sequences": sequences, "longest_key": keys, "is_causal": causal}
    results = [*gradients, row_sums]
    _launch("flash_attention_2_backward", inputs, results, **facts, in_order=deterministic)
    return results


def bwd(*arguments: Any) -> list[Tensor]:
    _slopes, _dropout, _scale, causal, _left, _right, _softcap, deterministic = arguments[9:17]
    return _backward(arguments[:9], 0, arguments[2].size(1), causal, deterministic)


def varlen_bwd(*arguments: Any) -> list[Tensor]:
    offsets, keys, causal, deterministic = (arguments[index] for index in (9, 13, 17, 21))
    return _backward(arguments[:9], offsets.numel() - 1, int(keys), causal, deterministic)
