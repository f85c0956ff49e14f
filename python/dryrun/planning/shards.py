"""One card's weights, gradients and optimizer state, sharded as a ZeRO stage says."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dryrun.pytorch import native

_CATEGORY = native.module.Category


def _flat(count: int, dtype: torch.dtype, category: Any) -> Tensor:
    tensor = torch.empty(count, dtype=dtype, device=torch.accelerator.current_accelerator())
    native.module.tag(tensor, category)
    return tensor


def _hold(tensor: Tensor, is_held: bool) -> None:
    tensor.untyped_storage().resize_(tensor.nbytes if is_held else 0)


def _add_to_total(weight: Any) -> None:
    # A product adds its own. Later releases of PyTorch call the hook all the same.
    if weight.grad is not None:
        weight.main_grad.add_(weight.grad)
        weight.grad = None


class Bucket:
    """The weights of one layer that the same ranks have copies of."""

    def __init__(self, shapes: dict[str, tuple[int, ...]], group: Any, zero_stage: int) -> None:
        self._group, self._stage = group, zero_stage if group.size() > 1 else 0
        sizes = [math.prod(shape) for shape in shapes.values()]
        ranks = group.size() if self._stage else 1
        own = -(-sum(sizes) // ranks)
        self._weights = _flat(own * ranks, torch.bfloat16, _CATEGORY.PARAMETER)
        self._gradients = _flat(own * ranks, torch.float32, _CATEGORY.GRADIENT)
        self.named: dict[str, Any] = {}
        parts = (whole[: sum(sizes)].split(sizes) for whole in (self._weights, self._gradients))
        for (name, shape), values, total in zip(shapes.items(), *parts, strict=True):
            weight = self.named[name] = values.view(shape).data.requires_grad_()
            weight.main_grad = total.view(shape)
            weight.register_post_accumulate_grad_hook(_add_to_total)
        self._own_weights, self._own_gradients = self._weights[:own], self._gradients[:own]
        if self._stage >= 2:
            _hold(self._gradients, False)
            self._own_gradients = _flat(own, torch.float32, _CATEGORY.GRADIENT)
        if self._stage == 3:
            _hold(self._weights, False)
            self._own_weights = _flat(own, torch.bfloat16, _CATEGORY.PARAMETER)
        self._state = [_flat(own, torch.float32, _CATEGORY.OPTIMIZER_STATE) for _ in range(3)]
        self._fetching: Any = None
        self._reducing: Any = None

    def _gather(self) -> Any:
        return dist.all_gather_into_tensor(self._weights, self._own_weights, self._group, True)

    def _scatter(self, into: Tensor) -> Any:
        return dist.reduce_scatter_tensor(into, self._gradients, group=self._group, async_op=True)

    def prefetch(self) -> None:
        if self._stage == 3 and self._fetching is None:
            _hold(self._weights, True)
            self._fetching = self._gather()

    def open(self, for_backward: bool) -> None:
        self.prefetch()
        if self._fetching is not None:
            self._fetching.wait()
        if for_backward and self._stage >= 2:
            self.settle()
            _hold(self._gradients, True)
            self._gradients.zero_()

    def close(self, for_backward: bool) -> None:
        if self._stage == 3:
            self._fetching = None
            _hold(self._weights, False)
        if for_backward and self._stage >= 2:
            self._reducing = self._scatter(self._gradients[: len(self._own_gradients)])

    def settle(self) -> None:
        """Waits for the gradients that close() sent."""
        if self._reducing is not None:
            self._reducing.wait()
            self._reducing = None
            self._own_gradients.add_(self._gradients[: len(self._own_gradients)])
            _hold(self._gradients, False)

    def reduce(self) -> Tensor:
        """Returns the norm of its own gradients."""
        if self._stage == 1:
            self._scatter(self._own_gradients).wait()
        return torch.linalg.vector_norm(self._own_gradients)

    def update(self, steps: Tensor) -> None:
        master, first, second = ([each] for each in self._state)
        self._own_gradients.mul_(0.5)
        settings = {"lr": 1e-4, "beta1": 0.9, "beta2": 0.95, "weight_decay": 0.1, "eps": 1e-8}
        gradients, switches = [self._own_gradients], {"amsgrad": False, "maximize": False}
        torch._fused_adamw_(master, gradients, first, second, [], [steps], **settings, **switches)
        self._own_weights.copy_(master[0])
        if self._stage in (1, 2):
            self._gather().wait()
        (self._own_gradients if self._stage >= 2 else self._gradients).zero_()
