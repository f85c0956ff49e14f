"""torch_npu's attention. Layouts: B batch, S sequence, N heads, D size, H = N * D, T all tokens."""

import dataclasses
import functools
import itertools
import math
from typing import Any

import torch
from torch import Tensor

from dryrun.pytorch.fused.reference.registry import gradients, reference, require, wide
from dryrun.pytorch.fused.reference.softmax_attention import Attended, Dropout, attend, band

# The statistics repeat each value this often.
_LANES = 8
_V2_NAMES = {"pre_tokens": "pre_tockens", "next_tokens": "next_tockens"}
_SAVED = "softmax_in seed offset numels softmax_layout"


def _order(layout: str) -> str:
    """The dimensions once H is split, with a batch of one in front of packed tokens."""
    order = layout.replace("H", "ND").replace("T", "S")
    require(sorted(order) in (sorted("BNSD"), sorted("NSD")), f"the layout {layout}")
    return order if "B" in order else f"B{order}"


def _from_layout(tensor: Tensor, layout: str, heads: int) -> Tensor:
    tensor = tensor.unflatten(-1, (heads, -1)) if "H" in layout else tensor
    tensor = tensor if "B" in layout else tensor[None]
    return tensor if layout == "BNSD" else tensor.permute([*map(_order(layout).index, "BNSD")])


def _to_layout(tensor: Tensor, layout: str) -> Tensor:
    tensor = tensor.permute([*map("BNSD".index, _order(layout))])
    tensor = tensor if "B" in layout else tensor[0]
    return tensor.flatten(-2) if "H" in layout else tensor


def _spans(ends: Any) -> list[slice]:
    listed = ends.tolist() if isinstance(ends, Tensor) else ends
    # A list may be padded with zeros.
    growing = itertools.accumulate([0, *listed], max)
    return [slice(start, end) for start, end in itertools.pairwise(growing)]


def _joined(parts: list[Attended], dim: int) -> Attended:
    return Attended(*(torch.cat(pieces, dim) for pieces in zip(*parts, strict=True)))


@dataclasses.dataclass
class _Masking:
    mask: Tensor | None
    sparse_mode: int
    before: int
    after: int

    def hidden(self, rows: int, columns: int, item: int | None = None) -> Tensor | None:
        """For one item of the batch, or for all. From mode 2 on the mask is only a template."""
        if self.mask is None or self.mask.numel() == 0:
            return None
        if self.sparse_mode in (2, 3):
            return band(rows, columns, math.inf, 0, columns - rows if self.sparse_mode == 3 else 0)
        if self.sparse_mode == 4:
            return band(rows, columns, self.before, self.after, columns - rows)
        require(self.sparse_mode in (0, 1), f"sparse_mode {self.sparse_mode}")
        mask = self.mask[:, None] if self.mask.dim() == 3 else self.mask
        return _part(mask, rows, columns, item).bool()


def _part(scores: Tensor, rows: int, columns: int, item: int | None) -> Tensor:
    if item is not None and scores.dim() == 4 and len(scores) > 1:
        scores = scores[item : item + 1]
    return scores[..., :rows, :columns]


@dataclasses.dataclass
class _Training:
    """The arguments that the forward and the backward operator share."""

    heads: int
    layout: str
    scale: float
    masking: _Masking
    prefix: list[int] | None
    query_ends: Any
    key_ends: Any
    dropout: Dropout

    def run(self, query: Tensor, key: Tensor, value: Tensor, pse: Any, sink: Any) -> Attended:
        key_heads = self.heads * key.shape[-1] // query.shape[-1]
        query = _from_layout(query, self.layout, self.heads)
        key, value = (_from_layout(each, self.layout, key_heads) for each in (key, value))
        if self.layout != "TND":
            require(pse is None or pse.shape[-2] in (1, query.shape[2]), "a compressed pse")
            bias = None if pse is None else wide(pse) * self.scale
            return self._attend(query, key, value, slice(None), bias, sink)
        require(pse is None, "pse with packed sequences")
        spans = enumerate(zip(_spans(self.query_ends), _spans(self.key_ends), strict=True))
        parts = [
            self._attend(query[:, :, q], key[:, :, k], value[:, :, k], slice(i, i + 1), None, sink)
            for i, (q, k) in spans
            if q.stop > q.start
        ]
        return _joined(parts, 2)

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, items: slice, bias: Any, sink: Any
    ) -> Attended:
        rows, columns = query.shape[2], key.shape[2]
        hidden: Tensor | None
        if self.masking.sparse_mode in (5, 6) and self.prefix:
            shared = torch.arange(columns) < torch.tensor(self.prefix[items]).view(-1, 1, 1, 1)
            hidden = band(rows, columns, math.inf, 0, columns - rows) & ~shared
        else:
            hidden = self.masking.hidden(rows, columns)
        return attend(
            query, key, value, self.scale, hidden=hidden, bias=bias, sink=sink, dropout=self.dropout
        )


@reference(
    "npu_fusion_attention",
    "npu_fusion_attention_v2",
    "npu_fusion_attention_v3",
    ignores="seed offset",
    renames=_V2_NAMES,
)
def _fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None,
    atten_mask: Tensor | None,
    scale: float,
    keep_prob: float,
    pre_tockens: int,
    next_tockens: int,
    prefix: list[int] | None,
    actual_seq_qlen: Any,
    actual_seq_kvlen: Any,
    sparse_mode: int,
    softmax_layout: str = "",
    sink: Tensor | None = None,
) -> Any:
    layout, dropout = input_layout.upper(), Dropout(1 - keep_prob)
    masking = _Masking(atten_mask, sparse_mode, pre_tockens, next_tockens)
    lengths = actual_seq_qlen, actual_seq_kvlen
    call = _Training(head_num, layout, scale, masking, prefix, *lengths, dropout)
    result = call.run(query, key, value, pse, sink)
    output = _to_layout(result.output, layout).to(query.dtype)
    dropout.remember(output)
    statistics = [each.expand(-1, -1, -1, _LANES) for each in (result.largest, result.total)]
    if layout == "TND" and softmax_layout == "TND":
        statistics = [_to_layout(each, layout) for each in statistics]
    elif layout == "TND":
        # Each sequence's values lie head by head, whatever the shape says.
        spans = _spans(actual_seq_qlen)
        statistics = [torch.cat([each[:, :, s].flatten() for s in spans]) for each in statistics]
    return output, *statistics, *[torch.empty(0)] * 3


@reference("npu_fusion_attention_grad", "npu_fusion_attention_grad_v3", ignores=_SAVED)
def _fusion_attention_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dy: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None,
    atten_mask: Tensor | None,
    attention_in: Tensor | None,
    scale_value: float,
    keep_prob: float,
    pre_tockens: int,
    next_tockens: int,
    prefix: list[int] | None,
    actual_seq_qlen: Any,
    actual_seq_kvlen: Any,
    sparse_mode: int,
    softmax_max: Tensor | None,
    softmax_sum: Tensor | None,
    sink: Tensor | None = None,
) -> Any:
    require(attention_in is not None, "a call without attention_in")
    layout, dropout = input_layout.upper(), Dropout(1 - keep_prob, attention_in)
    masking = _Masking(atten_mask, sparse_mode, pre_tockens, next_tockens)
    lengths = actual_seq_qlen, actual_seq_kvlen
    call = _Training(head_num, layout, scale_value, masking, prefix, *lengths, dropout)

    def output(*inputs: Any) -> Tensor:
        result = call.run(*inputs)
        # Ring attention passes the statistics of a longer row than this call sees.
        if softmax_max is not None and softmax_sum is not None and layout != "TND":
            given = (softmax_max + softmax_sum.log())[..., :1]
            same = torch.isclose(given, result.logsumexp, rtol=0.05, atol=0.05).all()
            require(same, "statistics that are not those of its own inputs")
        return _to_layout(result.output, layout)

    return gradients(output, [query, key, value, pse, sink], dy)


@reference("npu_fusion_attention_grad_v2", ignores=_SAVED, renames=_V2_NAMES)
@functools.wraps(_fusion_attention_backward)
def _fusion_attention_backward_v2(**named: Any) -> Any:
    """The gradients of the two rope inputs come before the sink's."""
    *others, sink = _fusion_attention_backward(**named)
    return *others, None, None, sink


def from_pages(cache: Tensor, pages: Tensor, heads: int, length: int) -> Tensor:
    """The cache is [pages, tokens, H] or [pages, N, tokens, D]."""
    require(cache.dim() in (3, 4), "this layout of the cache")
    cache = cache if cache.dim() == 4 else cache.unflatten(-1, (heads, -1)).transpose(1, 2)
    used = cache[pages[: -(-length // cache.shape[2])].long()]
    return used.transpose(0, 1).flatten(1, 2)[None, :, :length]


def _lengths(given: Any, batch: int, whole: int) -> list[int]:
    """One length may stand for all."""
    listed = given.tolist() if isinstance(given, Tensor) else given
    return (listed * batch)[:batch] if listed else [whole] * batch


@reference(
    "npu_fused_infer_attention_score",
    "npu_fused_infer_attention_score_v2",
    ignores="block_size softmax_lse_flag return_softmax_lse workspace",
    renames={
        "actual_seq_qlen": "actual_seq_lengths",
        "actual_seq_kvlen": "actual_seq_lengths_kv",
        "num_query_heads": "num_heads",
        "softmax_scale": "scale",
    },
)
def _infer_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pse_shift: Tensor | None,
    atten_mask: Tensor | None,
    actual_seq_lengths: Any,
    actual_seq_lengths_kv: Any,
    block_table: Tensor | None,
    num_heads: int,
    scale: float,
    pre_tokens: int,
    next_tokens: int,
    input_layout: str,
    num_key_value_heads: int,
    sparse_mode: int,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    learnable_sink: Tensor | None = None,
    out: list[Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    require(key.is_floating_point() and key.itemsize > 1, "quantised keys")
    layout, _, written = input_layout.partition("_")
    is_packed, key_heads = "T" in layout, num_key_value_heads or num_heads
    if query_rope is not None and key_rope is not None:
        require(key_heads == 1 or "H" not in layout, "rope in this layout")
        query = torch.cat([_from_layout(t, layout, num_heads) for t in (query, query_rope)], -1)
        key = torch.cat([key, key_rope], -1)
    else:
        query = _from_layout(query, layout, num_heads)
    if block_table is None:
        key, value = (_from_layout(each, layout, key_heads) for each in (key, value))
    if is_packed:
        places = [(0, span) for span in _spans(actual_seq_lengths)]
    else:
        # With a single token for each item, the query's lengths are not looked at.
        given = actual_seq_lengths if query.shape[2] > 1 else None
        places = [(i, slice(0, n)) for i, n in enumerate(_lengths(given, *query.shape[:3:2]))]
    if atten_mask is not None and query.shape[2] == 1 and not is_packed:
        sparse_mode = 0
        atten_mask = atten_mask[:, None] if atten_mask.dim() == 2 else atten_mask
    masking = _Masking(atten_mask, sparse_mode, pre_tokens, next_tokens)
    if is_packed and block_table is None:
        key_spans = _spans(actual_seq_lengths_kv)
    else:
        key_spans = [
            slice(0, n) for n in _lengths(actual_seq_lengths_kv, len(places), key.shape[2])
        ]
    size = value.shape[-1] // (key_heads if value.dim() == 3 else 1)
    output = torch.zeros(*query.shape[:3], size)
    logsumexp = torch.full([*query.shape[:3], 1], math.inf)
    for item, ((row, span), key_span) in enumerate(zip(places, key_spans, strict=True)):
        if block_table is None:
            keys, values = (each[row : row + 1, :, key_span] for each in (key, value))
        else:
            pages = block_table[item], key_heads, key_span.stop
            keys, values = from_pages(key, *pages), from_pages(value, *pages)
        queries = query[row : row + 1, :, span]
        if shape := (queries.numel() and keys.numel() and (queries.shape[2], keys.shape[2], item)):
            bias = None if pse_shift is None else _part(pse_shift, *shape)
            hidden, sink = masking.hidden(*shape), learnable_sink
            result = attend(queries, keys, values, scale, hidden=hidden, bias=bias, sink=sink)
            output[row, :, span], logsumexp[row, :, span] = result.output[0], result.logsumexp[0]
    rows = _to_layout(logsumexp, "TND") if is_packed else logsumexp
    results = _to_layout(output, written or layout), rows
    for target, result in zip(out or [], results, strict=False):
        if target.numel() == result.numel():
            target.copy_(result.reshape(target.shape))
    return results


@reference("npu_prompt_flash_attention")
def _prompt_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pse_shift: Tensor | None,
    atten_mask: Tensor | None,
    actual_seq_lengths: Any,
    actual_seq_lengths_kv: Any,
    num_heads: int,
    scale_value: float,
    pre_tokens: int,
    next_tokens: int,
    input_layout: str,
    num_key_value_heads: int,
    sparse_mode: int,
) -> Tensor:
    tensors = query, key, value, pse_shift, atten_mask, actual_seq_lengths, actual_seq_lengths_kv
    settings = scale_value, pre_tokens, next_tokens, input_layout, num_key_value_heads, sparse_mode
    return _infer_attention(*tensors, None, num_heads, *settings)[0]


@reference("npu_incre_flash_attention", ignores="block_size")
def _incremental_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pse_shift: Tensor | None,
    atten_mask: Tensor | None,
    actual_seq_lengths: Any,
    block_table: Tensor | None,
    num_heads: int,
    scale_value: float,
    input_layout: str,
    num_key_value_heads: int,
) -> Tensor:
    tensors = query, key, value, pse_shift, atten_mask, None, actual_seq_lengths, block_table
    settings = scale_value, 0, 0, input_layout, num_key_value_heads, 0
    return _infer_attention(*tensors, num_heads, *settings)[0]
