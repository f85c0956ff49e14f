"""PyTorch's fused cells for CUDA. Each saves its activated gates for its gradient."""

from typing import Any

import torch
from torch import Tensor

from dryrun.pytorch.fused.reference.registry import reference, wide


def _gates(products: Tensor, bias: Tensor | None, count: int) -> tuple[Tensor, ...]:
    return tuple((wide(products) if bias is None else wide(products) + bias).chunk(count, 1))


@reference("aten::_thnn_fused_lstm_cell")
def _lstm(
    input_gates: Tensor, hidden_gates: Tensor, cx: Tensor, input_bias: Any, hidden_bias: Any
) -> tuple[Tensor, ...]:
    halves = _gates(input_gates, input_bias, 4), _gates(hidden_gates, hidden_bias, 4)
    admit, keep, new, emit = map(torch.add, *halves)
    admit, keep, new, emit = admit.sigmoid(), keep.sigmoid(), new.tanh(), emit.sigmoid()
    cell = keep * cx + admit * new
    return emit * cell.tanh(), cell, torch.cat([admit, keep, new, emit], 1)


@reference("aten::_thnn_fused_lstm_cell_backward_impl", ignores="has_bias")
def _lstm_backward(
    grad_hy: Any, grad_cy: Any, cx: Tensor, cy: Tensor, workspace: Tensor
) -> tuple[Tensor, ...]:
    admit, keep, new, emit = wide(workspace).chunk(4, 1)
    squashed, of_output = wide(cy).tanh(), 0 if grad_hy is None else grad_hy
    of_cell = of_output * emit * (1 - squashed**2) + (0 if grad_cy is None else grad_cy)
    parts = [
        of_cell * new * admit * (1 - admit),
        of_cell * cx * keep * (1 - keep),
        of_cell * admit * (1 - new**2),
        of_output * squashed * emit * (1 - emit),
    ]
    of_gates = torch.cat(parts, 1)
    return of_gates, of_cell * keep, of_gates.sum(0)


@reference("aten::_thnn_fused_gru_cell")
def _gru(
    input_gates: Tensor, hidden_gates: Tensor, hx: Tensor, input_bias: Any, hidden_bias: Any
) -> tuple[Tensor, Tensor]:
    given, held = _gates(input_gates, input_bias, 3), _gates(hidden_gates, hidden_bias, 3)
    reset, keep = (given[0] + held[0]).sigmoid(), (given[1] + held[1]).sigmoid()
    new = (given[2] + reset * held[2]).tanh()
    return new + keep * (hx - new), torch.cat([reset, keep, new, hx, held[2]], 1)


@reference("aten::_thnn_fused_gru_cell_backward", ignores="has_bias")
def _gru_backward(grad_hy: Tensor, workspace: Tensor) -> tuple[Tensor, ...]:
    reset, keep, new, before, held = wide(workspace).chunk(5, 1)
    of_new = grad_hy * (1 - keep) * (1 - new**2)
    shared = of_new * held * reset * (1 - reset), grad_hy * (before - new) * keep * (1 - keep)
    of_given, of_held = torch.cat([*shared, of_new], 1), torch.cat([*shared, of_new * reset], 1)
    return of_given, of_held, grad_hy * keep, of_given.sum(0), of_held.sum(0)
