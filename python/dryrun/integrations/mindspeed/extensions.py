"""The functions of MindSpeed's extensions, as calls of operators with the same allocations."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dryrun import runs
from dryrun.pytorch import native
from dryrun.pytorch.fused import collectives, registry

_npu = torch.ops.npu
# What the attention extension takes by position, and torch_npu's operators by name.
_ATTENTION = """pse padding_mask atten_mask scale keep_prob pre_tokens next_tokens inner_precise
    prefix actual_seq_qlen actual_seq_kvlen sparse_mode gen_mask_parallel sync pse_type q_start_idx
    kv_start_idx"""
_ATTENTION_GRADIENT = """pse padding_mask atten_mask softmax_max softmax_sum softmax_in attention_in
    scale_value keep_prob pre_tokens next_tokens inner_precise seed offset numels prefix
    actual_seq_qlen actual_seq_kvlen sparse_mode gen_mask_parallel sync pse_type q_start_idx
    kv_start_idx"""


def _attend(*given: Any) -> Any:
    named = dict(zip(_ATTENTION.split(), given[5:], strict=True))
    return _npu.npu_fusion_attention_v2(*given[:5], **named)


def _attend_backward(*given: Any) -> Any:
    named = dict(zip(_ATTENTION_GRADIENT.split(), given[6:], strict=True))
    return _npu.npu_fusion_attention_grad_v2(*given[:6], **named)[:4]


def _merge_attention(*given: Any, layout: str = "SBH", **_: Any) -> Any:
    return _npu._ring_attention_update(*given[:6], given[7] if given[7:] else layout)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, mode: int = 0) -> Any:
    learns_tables = cos.requires_grad and sin.requires_grad
    operator = _npu.npu_rotary_mul if learns_tables else _npu._rotary_position_embedding
    return operator(x, cos, sin, ("half", "interleave")[mode])


def _grouped(
    x: list[Tensor], weight: list[Tensor], bias: Any, groups: Any, axis: int, as_counts: int
) -> Any:
    listed = isinstance(groups, list)
    operator = _npu.npu_grouped_matmul.List if listed else _npu.npu_grouped_matmul.default
    return operator(
        x,
        weight,
        bias=bias or None,
        group_list=groups,
        split_item=3,
        group_type=axis,
        group_list_type=as_counts,
    )


def _grouped_input_gradient(
    gradient: list[Tensor], weight: list[Tensor], groups: Any, as_counts: int
) -> Any:
    return _grouped(gradient, [weight[0].mT], None, groups, 0, as_counts), [], []


def _grouped_gradients(
    gradient: list[Tensor], x: list[Tensor], weight: list[Tensor], groups: Any, as_counts: int
) -> Any:
    of_input = _grouped_input_gradient(gradient, weight, groups, as_counts)[0]
    if registry.is_transposed(weight[0]):
        of_weight = _grouped([gradient[0].contiguous().mT], x, None, groups, 2, as_counts)[0].mT
    else:
        of_weight = _grouped([x[0].mT], gradient, None, groups, 2, as_counts)[0]
    return of_input, [of_weight.reshape(weight[0].shape)], []


def _add_grouped(x: Tensor, gradient: Tensor, groups: Tensor, total: Tensor) -> None:
    _npu.npu_grouped_matmul_add_(total.view(len(groups), x.shape[-1], -1), x, gradient, groups)


def _adamw(weight: Tensor, gradient: Tensor, *others: Any) -> None:
    first, second, largest, step, *settings = others
    names = ("lr", "beta1", "beta2", "weight_decay", "eps", "amsgrad", "maximize")
    named = dict(zip(names, settings, strict=True))
    kept = [largest] if named["amsgrad"] else []
    torch._fused_adamw_([weight], [gradient], [first], [second], kept, [step], **named)


def _reuse(target: Tensor, source: Tensor, offset: int) -> None:
    """Frees the target's memory, and puts it and all its views inside the source's."""
    if not 0 <= offset * target.element_size() <= source.nbytes - target.nbytes:
        raise RuntimeError(f"Offsets overflow: {target.numel()} elements from {offset}")
    address = source.untyped_storage().data_ptr() + offset * target.element_size()
    native.module.point_storage_at(target, address)


def _lcal(kind: str, x: Tensor, weight: Tensor, bias: Any, result: Tensor, *_: Any) -> None:
    runs.current().note("lcal", "Lcal's own buffers are counted as those of an HCCL group.")
    group = sys.modules["megatron.core.parallel_state"].get_tensor_model_parallel_group()
    rows = max(x.numel() // x.shape[-1], result.numel() // result.shape[-1])
    moved = x if kind == "ALL_GATHER" else result
    with collectives.transferring(group, kind, rows * moved.shape[-1] * moved.element_size()):
        _npu._lcal_product(x, weight, bias, rows, result)


def _lcal_alone(x: Tensor, weight: Tensor, bias: Any, result: Tensor, *_: Any) -> None:
    _npu._lcal_product(x, weight, bias, x.numel() // x.shape[-1], result)


def _call(name: str) -> Callable[..., Any]:
    """The operators are defined after this module is imported."""
    return lambda *args, **kwargs: getattr(_npu, name)(*args, **kwargs)


_GROUPED: dict[str, Callable[..., Any]] = {
    "npu_gmm": _grouped,
    "npu_gmm_backward": _grouped_gradients,
    "npu_gmm_backward_fusion": _grouped_input_gradient,
}
_ALONE: dict[str, Callable[..., Any]] = {
    "npu_apply_fused_adamw_v2": _adamw,
    "npu_groupmatmul_add_fp32": _add_grouped,
    "npu_matmul_add_fp32": lambda *given: torch.ops.atb._npu_matmul_add_fp32(*given),
    "npu_moe_token_permute": _call("npu_moe_token_permute"),
    "npu_moe_token_unpermute": _call("npu_moe_token_unpermute"),
    "npu_ring_attention_update": _merge_attention,
    "npu_rotary_position_embedding": _rotate,
    "rms_norm": lambda *args, **kwargs: _npu.npu_rms_norm(*args, **kwargs)[0],
    "swiglu": _call("npu_swiglu"),
}
# By the builder's name for the extension.
FUNCTIONS: dict[str, dict[str, Callable[..., Any]]] = {
    **{name: {name: function} for name, function in _ALONE.items()},
    "algorithm": {"reuse_data_ptr": _reuse},
    "fusion_attention_v2": {
        "npu_fusion_attention_v2": _attend,
        "npu_fusion_attention_grad_v2": _attend_backward,
    },
    "grouped_matmul": _GROUPED,
    "grouped_matmul_v2": _GROUPED,
    "lcal": {
        "all_gather_matmul": functools.partial(_lcal, "ALL_GATHER"),
        "all_gather_matmul_v2": functools.partial(_lcal, "ALL_GATHER"),
        "matmul_all_reduce": functools.partial(_lcal, "ALL_REDUCE"),
        "matmul_reduce_scatter": functools.partial(_lcal, "REDUCE_SCATTER"),
        "pure_matmul": _lcal_alone,
    },
}
