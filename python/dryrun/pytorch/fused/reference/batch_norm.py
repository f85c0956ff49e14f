"""The parts of SyncBatchNorm, which have no CPU kernels. Channels are the second dimension."""

import torch
from torch import Tensor

from dryrun.pytorch.fused.reference.registry import reference, wide


def _by_channel(x: Tensor) -> Tensor:
    return wide(x).transpose(0, 1).flatten(1)


def _along(values: Tensor | None, x: Tensor, default: float = 0) -> Tensor | float:
    return default if values is None else wide(values).view(-1, *[1] * (x.dim() - 2))


@reference("aten::batch_norm_stats")
def _statistics(input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_by_channel(input), 1, correction=0)
    return mean, (variance + eps).rsqrt()


@reference("aten::batch_norm_gather_stats_with_counts", ignores="input")
def _pooled_statistics(
    mean: Tensor,
    invstd: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    total = wide(counts).sum()
    shares = wide(counts) / total
    pooled = shares @ wide(mean)
    variance = shares @ (wide(invstd) ** -2 - eps + (mean - pooled) ** 2)
    for running, new in ((running_mean, pooled), (running_var, variance * total / (total - 1))):
        if running is not None:
            running.copy_(wide(running).lerp(new, momentum))
    return pooled, (variance + eps).rsqrt()


@reference("aten::batch_norm_elemt", ignores="eps")
def _normalise(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor
) -> Tensor:
    scale = _along(invstd, input) * _along(weight, input, 1)
    return (wide(input) - _along(mean, input)) * scale + _along(bias, input)


@reference("aten::batch_norm_backward_reduce", ignores="weight input_g weight_g bias_g")
def _gradient_sums(
    grad_out: Tensor, input: Tensor, mean: Tensor, invstd: Tensor
) -> tuple[Tensor, ...]:
    plain = _by_channel(grad_out).sum(1)
    centred = _by_channel(grad_out * (wide(input) - _along(mean, input))).sum(1)
    return plain, centred, centred * invstd, plain.clone()


@reference("aten::batch_norm_backward_elemt")
def _input_gradient(
    grad_out: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    count: Tensor,
) -> Tensor:
    slope = _along(sum_dy_xmu * invstd**2, input)
    shared = _along(sum_dy, input) + (wide(input) - _along(mean, input)) * slope
    return (grad_out - shared / count.sum()) * _along(invstd, input) * _along(weight, input, 1)
