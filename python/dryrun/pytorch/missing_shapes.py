"""Meta kernels for aten operators that have none in PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dryrun import runs

_libraries: list[torch.library.Library] = []


def _like(position: int) -> Callable[..., Tensor]:
    return lambda *args, **_: args[position].new_empty(args[position].shape)


def _householder(matrix: Tensor) -> tuple[Tensor, Tensor]:
    return matrix.mT.contiguous().mT, matrix.new_empty([*matrix.shape[:-2], min(matrix.shape[-2:])])


def _channel_statistics(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(x.dtype, torch.float32)
    return x.new_empty(x.shape[1], dtype=dtype), x.new_empty(x.shape[1], dtype=dtype)


def _channel_gradients(
    _gradient: Tensor, x: Tensor, _mean: Tensor, _scale: Tensor, weight: Any, *wanted: bool
) -> Any:
    sums = _channel_statistics(x) if wanted[0] else (None, None)
    return (*sums, *(weight.new_empty(weight.shape) if each else None for each in wanted[1:]))


def _factor_gradients(_gradient: Tensor, left: Tensor, right: Tensor, wanted: list[bool]) -> Any:
    factors = zip((left, right), wanted, strict=True)
    return tuple(each.new_empty(each.shape) if is_wanted else None for each, is_wanted in factors)


def _with_mask(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)


def _add_relu_into(left: Tensor, right: Tensor, *, alpha: Any = 1, out: Tensor) -> Tensor:
    return out.resize_(torch.broadcast_shapes(left.shape, right.shape))


def _gru_cell(_given: Tensor, _held: Tensor, state: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return state.new_empty(state.shape), state.new_empty(len(state), 5 * state.shape[1])


def _gru_gradients(gradient: Tensor, _saved: Tensor, has_bias: bool) -> Any:
    gates = [gradient.new_empty(len(gradient), 3 * gradient.shape[1]) for _ in range(2)]
    biases = [each.sum(0) if has_bias else None for each in gates]
    return (*gates, gradient.new_empty(gradient.shape), *biases)


def _stay_padded(*_: Any) -> bool:
    runs.current().note(
        "padded_encoder",
        "TransformerEncoder was simulated with its padding, where a card may use nested tensors.",
    )
    return False


_SHAPES: dict[str, Any] = {
    "_add_relu.Tensor": lambda left, right, **_: left + right,
    "_add_relu.out": _add_relu_into,
    "_add_relu_.Tensor": lambda left, *_, **__: left,
    "_aminmax": lambda x: tuple(x.aminmax()),
    "_aminmax.dim": lambda x, dim, keepdim=False: tuple(x.aminmax(dim=dim, keepdim=keepdim)),
    "_ctc_loss_backward": _like(1),
    "_cummax_helper": lambda *_: None,
    "_cummin_helper": lambda *_: None,
    "_dirichlet_grad": _like(0),
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams": _with_mask,
    "_logcumsumexp": _like(0),
    "_masked_softmax": _like(0),
    "_masked_softmax_backward": _like(0),
    "_nested_tensor_from_mask_left_aligned": _stay_padded,
    "_sample_dirichlet": _like(0),
    "_standard_gamma_grad": _like(0),
    "_thnn_fused_gru_cell": _gru_cell,
    "_thnn_fused_gru_cell_backward": _gru_gradients,
    "_transformer_encoder_layer_fwd": _like(0),
    "_use_cudnn_ctc_loss": lambda *_: False,
    "_use_cudnn_ctc_loss.Tensor": lambda *_: False,
    "_use_miopen_ctc_loss": lambda *_: False,
    "_use_miopen_ctc_loss.Tensor": lambda *_: False,
    # SyncBatchNorm's parts.
    "batch_norm_backward_elemt": _like(1),
    "batch_norm_backward_reduce": _channel_gradients,
    "batch_norm_elemt": _like(0),
    "batch_norm_gather_stats_with_counts": _channel_statistics,
    "batch_norm_stats": _channel_statistics,
    "binomial": _like(0),
    "fake_quantize_per_channel_affine_cachemask": _with_mask,
    "fake_quantize_per_tensor_affine_cachemask": _with_mask,
    "fractional_max_pool3d_backward": _like(1),
    "geqrf": _householder,
    "matmul_backward": _factor_gradients,
    "multi_margin_loss_backward": _like(1),
    "multilabel_margin_loss_backward": _like(1),
}


def register() -> None:
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    known = set(torch._C._dispatch_get_all_op_names())
    for name, shapes in _SHAPES.items():
        operator = f"aten::{name}"
        if operator in known and not torch._C._dispatch_has_kernel_for_dispatch_key(
            operator, "Meta"
        ):
            library.impl(name, shapes, "Meta")
