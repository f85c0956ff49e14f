"""One card's part of a decoder, with the kernels and collectives that Megatron would launch.

Activations are [tokens, features]. Between products, a tensor-parallel group splits the tokens.
Only shapes matter here, so the mathematics is not completed where that would allocate nothing.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from dryrun.planning.layouts import Layout
from dryrun.planning.shards import Bucket

_npu = torch.ops.npu
_Move = Callable[[Tensor, Any], tuple[Tensor, Any]]


def _gather(x: Tensor, group: Any) -> tuple[Tensor, Any]:
    whole = x.new_empty(len(x) * group.size(), *x.shape[1:])
    return whole, dist.all_gather_into_tensor(whole, x.contiguous(), group, async_op=True)


def _scatter(x: Tensor, group: Any) -> tuple[Tensor, Any]:
    part = x.new_empty(len(x) // group.size(), *x.shape[1:])
    return part, dist.reduce_scatter_tensor(part, x.contiguous(), group=group, async_op=True)


def _swap(x: Tensor, group: Any) -> tuple[Tensor, Any]:
    received = x.new_empty(x.shape)
    return received, dist.all_to_all_single(received, x.contiguous(), group=group, async_op=True)


def _finish(result: Tensor, work: Any) -> Tensor:
    work.wait()
    return result


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, group: Any, there: _Move, back: _Move) -> Tensor:
        context.group, context.back = group, back
        return _finish(*there(x, group))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return _finish(*context.back(gradient, context.group)), None, None, None


def _exchange(x: Tensor, group: Any, there: _Move, back: _Move) -> Any:
    return _Exchange.apply(x, group, there, back) if group.size() > 1 else x


class _Product(torch.autograd.Function):
    """With a group, it gathers the tokens first, and again in backward rather than keep them."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Any, group: Any, fuses: bool) -> Tensor:
        context.save_for_backward(x)
        context.others = weight, group, fuses
        return (_finish(*_gather(x, group)) if group else x) @ weight.t()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        (x,), (weight, group, fuses) = context.saved_tensors, context.others
        gathering = _gather(x, group) if group else None
        of_input = gradient @ weight
        x = _finish(*gathering) if gathering else x
        scattering = _scatter(of_input, group) if group else None
        if fuses:
            torch.ops.atb._npu_matmul_add_fp32(gradient, x, weight.main_grad)
        else:
            weight.main_grad.add_(gradient.t() @ x)
        return _finish(*scattering) if scattering else of_input, None, None, None


class _CrossEntropy(torch.autograd.Function):
    """Over a vocabulary that the group splits. It keeps the probabilities in float32."""

    @staticmethod
    def forward(context: Any, logits: Tensor, group: Any) -> Tensor:
        wide = logits.float()
        largest = wide.amax(-1, keepdim=True)
        dist.all_reduce(largest, dist.ReduceOp.MAX, group)
        total = wide.sub_(largest).exp_().sum(-1, keepdim=True)
        dist.all_reduce(total, group=group)
        context.save_for_backward(wide.div_(total))
        return total.log()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return context.saved_tensors[0].mul_(gradient), None


@dataclasses.dataclass(frozen=True)
class Unit:
    """What is gathered, recomputed and reduced as a whole."""

    buckets: list[Bucket]
    forward: Callable[[Tensor], Tensor]
    recomputes: bool = False


class Builder:
    def __init__(self, layout: Layout, groups: dict[str, Any]) -> None:
        self._layout, self._model, self._groups = layout, layout.job.model, groups
        self._device: Any = torch.accelerator.current_accelerator()
        self._on_npu = self._device.type == "npu"
        self._table: Bucket | None = None
        self._angles = self._empty(layout.job.length, 1, 1, self._model.head_size)
        # Ascend's kernel takes a causal mask of this size, whatever the length.
        self._mask = self._empty(2048, 2048, dtype=torch.bool) if self._on_npu else None

    def embedding(self) -> Unit:
        table = self._table = self._new_table()

        def forward(tokens: Tensor) -> Any:
            found = functional.embedding(tokens, table.named["table"])
            return _exchange(found, self._groups["tensor"], _scatter, _gather)

        return Unit([table], forward)

    def head(self) -> Unit:
        table = self._table if self._table and self._model.is_tied else self._new_table()

        def forward(x: Tensor) -> Any:
            logits = self._widen(self._norm(x, table.named["norm"]), table.named["table"])
            return _CrossEntropy.apply(logits, self._groups["tensor"]).mean()

        return Unit([table], forward)

    def layer(self) -> Unit:
        model, split, hidden = self._model, self._layout.tensor, self._model.hidden
        shapes = {
            "qkv": ((model.query_width + 2 * model.key_width) // split, hidden),
            "out": (hidden, model.query_width // split),
            "up": (2 * model.width // split, hidden),
            "down": (hidden, model.width // split),
            "router": (model.experts, hidden),
            "norm": (hidden,),
            "head_norm": (model.head_size,),
        }
        buckets = [self._bucket(shapes, "data")]
        if own := model.experts // self._layout.expert:
            wide, narrow = (own, hidden, 2 * model.expert_width), (own, model.expert_width, hidden)
            buckets.append(self._bucket({"ups": wide, "downs": narrow}, "expert_data"))
        weights = {name: each for bucket in buckets for name, each in bucket.named.items()}

        def forward(x: Tensor) -> Any:
            attended = self._attend(self._norm(x, weights["norm"]), weights)
            x = x + self._narrow(attended, weights["out"])
            normed = self._norm(x, weights["norm"])
            if model.experts:
                x = x + self._route(normed, weights)
            if model.width:
                gated = self._gate(self._widen(normed, weights["up"]))
                x = x + self._narrow(gated, weights["down"])
            return x

        return Unit(buckets, forward, self._layout.recomputes)

    def _empty(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self._device)

    def _bucket(self, shapes: dict[str, Any], group: str) -> Bucket:
        return Bucket(shapes, self._groups[group], self._layout.zero_stage)

    def _new_table(self) -> Bucket:
        hidden = self._model.hidden
        return self._bucket({"table": (self._layout.vocabulary, hidden), "norm": (hidden,)}, "data")

    def _multiply(self, x: Tensor, weight: Any, group: Any = None) -> Any:
        return _Product.apply(x, weight, group, self._on_npu and self._layout.zero_stage < 2)

    def _widen(self, x: Tensor, weight: Any) -> Any:
        return self._multiply(
            x, weight, self._groups["tensor"] if self._layout.tensor > 1 else None
        )

    def _narrow(self, x: Tensor, weight: Any) -> Any:
        return _exchange(self._multiply(x, weight), self._groups["tensor"], _scatter, _gather)

    def _norm(self, x: Tensor, weight: Tensor) -> Any:
        if self._on_npu:
            return _npu.npu_rms_norm(x, weight)[0]
        return functional.rms_norm(x, weight.shape, weight)

    def _gate(self, x: Tensor) -> Any:
        if self._on_npu:
            return _npu.npu_swiglu(x)
        gate, linear = x.chunk(2, -1)
        return functional.silu(gate) * linear

    def _rotate(self, x: Tensor) -> Any:
        if self._on_npu:
            return _npu._rotary_position_embedding(x, self._angles, self._angles, "half")
        return x * self._angles + x.flip(-1) * self._angles

    def _attend(self, x: Tensor, weights: dict[str, Any]) -> Any:
        model, layout = self._model, self._layout
        heads, key_heads = model.heads // layout.tensor, model.key_heads // layout.tensor
        shape = (layout.job.length, layout.micro_batch, -1, model.head_size)
        parts = self._widen(x, weights["qkv"]).view(shape).split([heads, key_heads, key_heads], 2)
        query, key, value = (part.contiguous() for part in parts)
        del parts
        if model.norms_heads:
            query, key = (self._norm(each, weights["head_norm"]) for each in (query, key))
        query, key = self._rotate(query), self._rotate(key)
        if self._on_npu:
            flat = (each.flatten(2) for each in (query, key, value))
            result = _npu.npu_fusion_attention(
                *flat, heads, "SBH", atten_mask=self._mask, sparse_mode=2
            )[0]
        else:
            by_head = (each.permute(1, 2, 0, 3) for each in (query, key, value))
            result = functional.scaled_dot_product_attention(
                *by_head, is_causal=True, enable_gqa=True
            ).permute(2, 0, 1, 3)
        return result.reshape(layout.tokens, -1)

    def _route(self, x: Tensor, weights: dict[str, Any]) -> Any:
        """Every expert gets the same number of tokens."""
        model, group = self._model, self._groups["expert"]
        scores = functional.linear(x, weights["router"]).float().softmax(-1)
        shares = scores.topk(model.chosen_experts)[0].to(x.dtype)
        rows = -(-len(x) * model.chosen_experts // model.experts) * model.experts
        order = self._empty(rows, dtype=torch.int64)
        sent = _exchange(x.index_select(0, order), group, _swap, _swap)
        if group.size() > 1:
            # What arrives is in the order of its senders, and is sorted by expert.
            sent = sent.index_select(0, order)
        sent = sent.view(len(weights["ups"]), -1, model.hidden)
        sent = (self._gate(sent @ weights["ups"]) @ weights["downs"]).flatten(0, 1)
        if group.size() > 1:
            sent = sent.index_select(0, order)
        back = _exchange(sent, group, _swap, _swap)[: shares.numel()]
        return (shares[:, None] @ back.view(*shares.shape, -1))[:, 0]
