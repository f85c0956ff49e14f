"""Fused optimizer steps, which update `var`, `m` and `v` in place."""

import math

import torch
from torch import Tensor

from dryrun.pytorch.fused.reference.registry import reference, wide


def _moments(m: Tensor, v: Tensor, grad: Tensor, beta1: float, beta2: float) -> tuple[Tensor, ...]:
    first, second = wide(m).lerp(grad, 1 - beta1), wide(v).lerp(grad.square(), 1 - beta2)
    m.copy_(first)
    v.copy_(second)
    return first, second


@reference("npu_apply_adam", ignores="use_locking")
def _adam(
    beta1_power: float,
    beta2_power: float,
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    grad: Tensor,
    use_nesterov: bool | None,
    var: Tensor,
    m: Tensor,
    v: Tensor,
) -> tuple[Tensor, ...]:
    first, second = _moments(m, v, wide(grad), beta1, beta2)
    direction = first.lerp(wide(grad), 1 - beta1) if use_nesterov else first
    rate = lr * math.sqrt(1 - beta2_power) / (1 - beta1_power)
    return var.copy_(var - rate * direction / (second.sqrt() + epsilon)), m, v


@reference("npu_apply_adam_w")
def _adam_w(
    beta1_power: float,
    beta2_power: float,
    lr: float,
    weight_decay: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    grad: Tensor,
    max_grad_norm: Tensor | None,
    amsgrad: bool | None,
    maximize: bool | None,
    var: Tensor,
    m: Tensor,
    v: Tensor,
) -> tuple[Tensor, ...]:
    """The powers are those of the step before."""
    first, second = _moments(m, v, -wide(grad) if maximize else wide(grad), beta1, beta2)
    if amsgrad and max_grad_norm is not None:
        second = torch.maximum(second, max_grad_norm)
    spread = (second / (1 - beta2_power * beta2)).sqrt() + epsilon
    step = first / (1 - beta1_power * beta1) / spread
    return var.copy_(wide(var) * (1 - lr * weight_decay) - lr * step), m, v
