"""Norms, activations, losses, dropout and casts."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dryrun import runs
from dryrun.pytorch.fused.reference.registry import generator, gradients, reference, require, wide

_BITS = 2 ** torch.arange(8, dtype=torch.uint8, device="cpu")
# What npu_scaled_masked_softmax puts in place of a masked score.
_MASKED_SCORE = -10000.0


def _scaled_where(kept: Tensor, x: Tensor, p: float) -> Tensor:
    return wide(x) * kept * (1 / (1 - p) if p < 1 else 0)


@reference("_npu_dropout")
def _dropout(x: Tensor, p: float) -> tuple[Tensor, Tensor]:
    """The mask has a bit for each element, lowest first, and is padded to 128 bits."""
    kept = torch.rand(-(-x.numel() // 128) * 128, generator=generator()) >= p
    mask = (kept.view(-1, 8) * _BITS).sum(1, dtype=torch.uint8)
    return _scaled_where(kept[: x.numel()].view(x.shape), x, p), mask


@reference("npu_dropout_backward")
def _dropout_backward(grad_output: Tensor, mask: Tensor, p: float) -> Tensor:
    kept = (mask.reshape(-1, 1) & _BITS).flatten()[: grad_output.numel()] != 0
    return _scaled_where(kept.view(grad_output.shape), grad_output, p)


@reference("aten::_embedding_bag")
def _embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int,
) -> tuple[Tensor, ...]:
    """The CPU's kernel may leave out each index's bag, which the gradient would then read as 0."""
    if ((indices < 0) | (indices >= len(weight))).any():
        raise IndexError(f"embedding_bag got an index outside its {len(weight)} rows")
    options = (scale_grad_by_freq, mode, sparse, per_sample_weights, include_last_offset)
    sums, bags, *rest = torch.ops.aten._embedding_bag(
        weight, indices, offsets, *options, padding_idx
    )
    if not bags.numel():
        starts = offsets[:-1] if include_last_offset else offsets
        bags = torch.bucketize(torch.arange(len(indices)), starts.contiguous(), right=True) - 1
    return sums, bags, *rest


@reference("aten::max_pool2d_with_indices")
def _max_pool(
    x: Tensor,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool,
    out: Tensor | None = None,
    indices: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    pooled, places = torch.ops.aten.max_pool2d_with_indices(
        wide(x) if x.is_floating_point() else x, kernel_size, stride, padding, dilation, ceil_mode
    )
    if out is not None and indices is not None:
        return out.copy_(pooled), indices.copy_(places)
    # The other Ascend cards give a mask in a layout of their own, which stays unknown.
    run = runs.current()
    return pooled, places if runs.on_cuda(run) or run.profile.chip == "950" else None


@reference("_max_pool2d_backward")
def _max_pool_backward(
    grad_output: Tensor,
    x: Tensor,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool,
) -> Any:
    window = kernel_size, stride, padding, dilation, ceil_mode
    return gradients(lambda x: functional.max_pool2d(x, *window), [x], grad_output)[0]


def _trailing(gamma: Tensor) -> list[int]:
    return list(range(-gamma.dim(), 0))


@reference("npu_rms_norm")
def rms_norm(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    x = wide(x)
    rstd = (x.square().mean(_trailing(gamma), keepdim=True) + epsilon).rsqrt()
    return x * rstd * gamma, rstd


@reference("npu_rms_norm_backward")
def _rms_norm_backward(dy: Tensor, x: Tensor, gamma: Tensor, rstd: Tensor) -> tuple[Tensor, Tensor]:
    rstd = rstd.reshape([*x.shape[: x.dim() - gamma.dim()], *[1] * gamma.dim()])
    normal, weighted = wide(x) * rstd, wide(dy) * gamma
    along = (weighted * normal).mean(_trailing(gamma), keepdim=True)
    return (weighted - normal * along) * rstd, (dy * normal).sum_to_size(gamma.shape)


@reference("npu_add_rms_norm")
def _add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, ...]:
    total = wide(x1) + x2
    return (*rms_norm(total, gamma, epsilon), total)


@reference("npu_rotary_mul", "_rotary_position_embedding")
def rotary_mul(
    x: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str, rotate: Tensor | None = None
) -> Tensor:
    x = wide(x)
    if rotate is not None:
        turned = x @ wide(rotate)
    elif rotary_mode == "half":
        first, second = x.chunk(2, -1)
        turned = torch.cat([-second, first], -1)
    else:
        require(rotary_mode == "interleave", f"the mode {rotary_mode}")
        turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    return x * r1 + turned * r2


@reference("npu_rotary_mul_backward")
def _rotary_mul_backward(grad: Tensor, x: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str) -> Any:
    return gradients(lambda x, r1, r2: rotary_mul(x, r1, r2, rotary_mode), [x, r1, r2], grad)


@reference("_rotary_position_embedding_backward")
def _rotary_input_backward(grad: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str) -> Any:
    """A rotation is linear, so any input gives the same gradient."""
    return gradients(lambda x: rotary_mul(x, r1, r2, rotary_mode), [grad], grad)[0]


@reference("npu_swiglu")
def swiglu(x: Tensor, dim: int) -> Tensor:
    gate, linear = wide(x).chunk(2, dim)
    return functional.silu(gate) * linear


@reference("npu_swiglu_backward")
def _swiglu_backward(grad_output: Tensor, x: Tensor, dim: int) -> Any:
    return gradients(lambda x: swiglu(x, dim), [x], grad_output)[0]


@reference("npu_geglu")
def _geglu(x: Tensor, dim: int, approximate: int, activate_left: bool) -> tuple[Tensor, Tensor]:
    left, right = wide(x).chunk(2, dim)
    gate, linear = (left, right) if activate_left else (right, left)
    activated = functional.gelu(gate, approximate="tanh" if approximate else "none")
    return activated * linear, activated


@reference("npu_geglu_grad", ignores="gelu")
def _geglu_backward(
    grad_output: Tensor, x: Tensor, dim: int, approximate: int, activate_left: bool
) -> Any:
    return gradients(lambda x: _geglu(x, dim, approximate, activate_left)[0], [x], grad_output)[0]


@reference("fast_gelu", "npu_fast_gelu")
def fast_gelu(x: Tensor) -> Tensor:
    return wide(x) * torch.sigmoid(1.702 * wide(x))


@reference("npu_fast_gelu_backward")
def _fast_gelu_backward(grad: Tensor, x: Tensor) -> Any:
    return gradients(fast_gelu, [x], grad)[0]


@reference("npu_gelu")
def _gelu(x: Tensor, approximate: str) -> Tensor:
    return functional.gelu(wide(x), approximate=approximate)


@reference("npu_gelu_backward")
def _gelu_backward(grad_output: Tensor, x: Tensor, approximate: str) -> Any:
    return torch.ops.aten.gelu_backward(wide(grad_output), wide(x), approximate=approximate)


@reference("npu_mish")
def _mish(x: Tensor) -> Tensor:
    return functional.mish(wide(x))


@reference("npu_mish_backward")
def _mish_backward(grad: Tensor, x: Tensor) -> Any:
    return torch.ops.aten.mish_backward(wide(grad), wide(x))


@reference("npu_silu")
def _silu(x: Tensor) -> Tensor:
    return functional.silu(wide(x))


@reference("npu_silu_backward", ignores="result")
def _silu_backward(grad_output: Tensor, x: Tensor) -> Any:
    return torch.ops.aten.silu_backward(wide(grad_output), wide(x))


def _softmax_mask(x: Tensor, mask: Tensor, fixed_triu_mask: bool) -> Tensor:
    return torch.ones(x.shape[-2:], dtype=torch.bool).triu(1) if fixed_triu_mask else mask.bool()


@reference("npu_scaled_masked_softmax")
def _masked_softmax(x: Tensor, mask: Tensor, scale: float, fixed_triu_mask: bool) -> Tensor:
    hidden = _softmax_mask(x, mask, fixed_triu_mask)
    return (wide(x) * scale).masked_fill(hidden, _MASKED_SCORE).softmax(-1)


@reference("npu_scaled_masked_softmax_backward")
def _masked_softmax_backward(
    y_grad: Tensor, y: Tensor, mask: Tensor, scale: float, fixed_triu_mask: bool
) -> Tensor:
    y = wide(y)
    of_scores = y * (y_grad - (y * y_grad).sum(-1, keepdim=True))
    return (of_scores * scale).masked_fill(_softmax_mask(y, mask, fixed_triu_mask), 0)


@reference("npu_cross_entropy_loss")
def _cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
) -> tuple[Tensor, ...]:
    logits = wide(input)
    loss = functional.cross_entropy(
        logits,
        target.long(),
        weight,
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
    )
    return loss, logits.log_softmax(-1)


@reference("npu_cross_entropy_loss_backward", ignores="lse_for_zloss")
def _cross_entropy_backward(
    grad_loss: Tensor,
    log_prob: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
) -> Any:
    # Log-probabilities differ from the logits by a constant in each row, which the loss ignores.
    settings = target, weight, reduction, ignore_index, label_smoothing
    return gradients(lambda x: _cross_entropy(x, *settings)[0], [log_prob], grad_loss)[0]


@reference("npu_clipped_swiglu")
def _clipped_swiglu(
    x: Tensor, dim: int, alpha: float, limit: float, bias: float, interleaved: bool
) -> Tensor:
    require(not interleaved or dim % x.dim() == x.dim() - 1, "interleaving along this dimension")
    gate, linear = (
        wide(x).unflatten(-1, (-1, 2)).unbind(-1) if interleaved else wide(x).chunk(2, dim)
    )
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (linear.clamp(-limit, limit) + bias)


@reference("npu_bmmV2", ignores="output_sizes")
def _product(x: Tensor, mat2: Tensor) -> Tensor:
    return wide(x) @ wide(mat2)


@reference("_bmm_v2_backward")
def _product_backward(grad: Tensor, x: Tensor, mat2: Tensor) -> Any:
    return gradients(torch.matmul, [x, mat2], grad)


@reference("npu_transpose_batchmatmul")
def _transposed_product(
    input: Tensor,
    weight: Tensor,
    perm_x1: Any,
    perm_x2: Any,
    batch_split_factor: int | None,
    perm_y: Any,
) -> Tensor:
    require(perm_y in (None, [1, 0, 2]), "this order of the result")
    left, right = input.permute(perm_x1 or [0, 1, 2]), weight.permute(perm_x2 or [0, 1, 2])
    rows = (wide(left) @ wide(right)).transpose(0, 1)
    return rows.reshape(len(rows), batch_split_factor or 1, -1).transpose(0, 1)


@reference("atb::_npu_matmul_add_fp32")
def _accumulate_product(x: Tensor, weight: Tensor, C: Tensor) -> None:
    C.add_(wide(x).mT @ wide(weight))


@reference("npu_transpose", ignores="require_contiguous")
def _transpose(x: Tensor, perm: list[int]) -> Tensor:
    return x.permute(perm)
