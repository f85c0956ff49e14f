"""The fused optimizers. They keep weights, gradients and state in blocks, one for each dtype.

So gradients are never freed, and a step's temporaries are as large as a whole parameter group. The
arithmetic on the blocks is PyTorch's.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.adadelta import adadelta
from torch.optim.adam import adam
from torch.optim.adamw import adamw
from torch.optim.optimizer import required
from torch.optim.rmsprop import rmsprop
from torch.optim.sgd import sgd

from dryrun.pytorch import formats, storages, unsimulated
from torch_npu.utils import get_part_combined_tensor, npu_combine_tensors

__getattr__ = unsimulated.other_names(__name__)

_DTYPES = (torch.float32, torch.float16)
_Group = dict[str, Any]


@dataclasses.dataclass
class _Part:
    """The parameters of one group and one dtype."""

    group_index: int
    members: list[torch.Tensor]
    weights: Any = None
    gradients: Any = None
    state: dict[str, Any] | None = None


class NpuFusedOptimizerBase(torch.optim.Optimizer):
    def __init__(self, params: Any, default: _Group) -> None:
        for name, value in default.items():
            if isinstance(value, int | float) and value < 0:
                raise ValueError(f"Invalid {name} value: {value}")
        if not all(0 <= beta < 1 for beta in default.get("betas", ())):
            raise ValueError(f"Invalid beta parameters: {default['betas']}")
        super().__init__(params, default)
        self.is_fused_optimizer = True
        self._parts: list[_Part] = []
        self._weights: list[Any] = [None] * len(_DTYPES)
        self._gradients: list[Any] = [None] * len(_DTYPES)
        self._masks: list[Any] = []

    def _state_names(self, group: _Group) -> list[str]:
        raise NotImplementedError

    def _update(self, group: _Group, part: _Part, state: dict[str, Any], steps: int) -> None:
        """`steps` have been taken before this one."""
        raise NotImplementedError

    def _combine(self) -> None:
        """Once, when the first gradients exist. A parameter that has none then is never updated."""
        if self._parts:
            return
        trained = [
            [p for p in group["params"] if p.grad is not None] for group in self.param_groups
        ]
        for dtype in {p.dtype for members in trained for p in members}.difference(_DTYPES):
            raise TypeError(
                "Fused optimizer's parameters must be either float32 or float16, but received "
                f"{dtype}. Use the optimizer of torch.optim."
            )
        for slot, dtype in enumerate(_DTYPES):
            chosen = [[p for p in members if p.dtype == dtype] for members in trained]
            parts = [_Part(index, members) for index, members in enumerate(chosen) if members]
            weights = [p for part in parts for p in part.members]
            rooms = [sum(map(storages.room_for, part.members)) for part in parts]
            for p in weights:
                p.grad = _in_format_of(p, p.grad)
            self._weights[slot] = npu_combine_tensors(weights)
            self._gradients[slot] = npu_combine_tensors([p.grad for p in weights])
            start = 0
            for part, room in zip(parts, rooms, strict=True):
                part.weights = get_part_combined_tensor(self._weights[slot], start, room)
                part.gradients = get_part_combined_tensor(self._gradients[slot], start, room)
                start += room
            self._parts += parts

    def _combine_state(self, part: _Part) -> dict[str, Any]:
        names = self._state_names(self.param_groups[part.group_index])
        for p in part.members:
            own = self.state[p]
            own.setdefault("step", 0)
            for name in names:
                own[name] = own[name].clone() if name in own else torch.zeros_like(p)
        blocks = {}
        for name in names:
            # At the weights' own offsets, which a format's padding may have moved.
            blocks[name] = torch.zeros_like(part.weights)
            for p in part.members:
                values = self.state[p][name].clone()
                start = p.storage_offset() - part.weights.storage_offset()
                storages.npu_change_data_ptr(self.state[p][name], blocks[name], start)
                self.state[p][name].copy_(values)
        return blocks

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        self._combine()
        for part in self._parts:
            if part.state is None:
                part.state = self._combine_state(part)
        for part in self._parts:
            steps = int(self.state[part.members[0]]["step"])
            self._update(self.param_groups[part.group_index], part, part.state or {}, steps)
            for p in part.members:
                self.state[p]["step"] = steps + 1
        return loss

    @torch.no_grad()
    def zero_grad(self, set_to_none: bool = False) -> None:
        if set_to_none:
            raise ValueError("set_to_none is not supported in fused optimizers")
        self._combine()
        for block in self._gradients:
            if block is not None:
                block.zero_()

    def get_combined_params(self) -> list[Any]:
        return self._weights

    def get_combined_grads(self) -> list[Any]:
        return self._gradients

    @torch.no_grad()
    def clip_grad_norm_fused_(self, max_norm: float, norm_type: float = 2) -> torch.Tensor:
        self._combine()
        blocks = [block for block in self._gradients if block is not None]
        if not blocks:
            return torch.tensor(0.0)
        # A card keeps a float32 mask of the formats' padding.
        self._masks = self._masks or [torch.ones_like(b, dtype=torch.float32) for b in blocks]
        pairs = zip(blocks, self._masks, strict=True)
        if norm_type == torch.inf:
            norm = torch.stack([b.float().abs().mul_(mask).max() for b, mask in pairs]).max()
        else:
            sums = [b.float().abs().pow(norm_type).mul_(mask).sum() for b, mask in pairs]
            norm = torch.stack(sums).sum() ** (1 / norm_type)
        factor = (max_norm / (norm + 1e-6)).clamp(max=1)
        for block in blocks:
            block.mul_(factor)
        return norm


def _in_format_of(weight: torch.Tensor, gradient: Any) -> Any:
    return formats.npu_format_cast(gradient, weight) if formats.is_internal(weight) else gradient


def _listed(part: _Part, state: dict[str, Any], names: str, steps: int) -> list[list[Any]]:
    """The first arguments of PyTorch's functional optimizers."""
    kept = [[state[name]] if name in state else [] for name in names.split()]
    return [[part.weights], [part.gradients], *kept, [torch.tensor(float(steps), device="cpu")]]


def _settings(group: _Group, names: str) -> dict[str, Any]:
    return {"foreach": False, "maximize": False, **{name: group[name] for name in names.split()}}


class NpuFusedSGD(NpuFusedOptimizerBase):
    def __init__(
        self,
        params: Any,
        lr: Any = required,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening")
        given = {"lr": lr, "momentum": momentum, "dampening": dampening, "nesterov": nesterov}
        super().__init__(params, {**given, "weight_decay": weight_decay})

    def _state_names(self, group: _Group) -> list[str]:
        return ["momentum_buffer"] if group["momentum"] else []

    def _update(self, group: _Group, part: _Part, state: dict[str, Any], steps: int) -> None:
        settings = _settings(group, "lr momentum nesterov weight_decay")
        # The first step puts the whole gradient into the empty buffer.
        dampening = group["dampening"] if steps else 0
        buffers = [state.get("momentum_buffer")]
        sgd([part.weights], [part.gradients], buffers, dampening=dampening, **settings)


class NpuFusedAdam(NpuFusedOptimizerBase):
    _step = staticmethod(adam)
    _usual_decay = 0.0

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float | None = None,
        amsgrad: bool = False,
    ) -> None:
        decay = self._usual_decay if weight_decay is None else weight_decay
        given = {"lr": lr, "betas": betas, "eps": eps, "amsgrad": amsgrad}
        super().__init__(params, {**given, "weight_decay": decay})

    def _state_names(self, group: _Group) -> list[str]:
        return ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else [])]

    def _update(self, group: _Group, part: _Part, state: dict[str, Any], steps: int) -> None:
        self._step(
            *_listed(part, state, "exp_avg exp_avg_sq max_exp_avg_sq", steps),
            **_settings(group, "amsgrad eps lr weight_decay"),
            beta1=group["betas"][0],
            beta2=group["betas"][1],
        )


class NpuFusedAdamW(NpuFusedAdam):
    _step = staticmethod(adamw)
    _usual_decay = 1e-2


class NpuFusedAdadelta(NpuFusedOptimizerBase):
    def __init__(
        self,
        params: Any,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
    ) -> None:
        super().__init__(params, {"lr": lr, "rho": rho, "eps": eps, "weight_decay": weight_decay})

    def _state_names(self, group: _Group) -> list[str]:
        return ["square_avg", "acc_delta"]

    def _update(self, group: _Group, part: _Part, state: dict[str, Any], steps: int) -> None:
        adadelta(
            *_listed(part, state, "square_avg acc_delta", steps),
            **_settings(group, "eps lr rho weight_decay"),
        )


class NpuFusedRMSprop(NpuFusedOptimizerBase):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
    ) -> None:
        given = {"lr": lr, "alpha": alpha, "eps": eps, "momentum": momentum, "centered": centered}
        super().__init__(params, {**given, "weight_decay": weight_decay})

    def _state_names(self, group: _Group) -> list[str]:
        optional = {"momentum_buffer": group["momentum"], "grad_avg": group["centered"]}
        return ["square_avg", *filter(optional.get, optional)]

    def _update(self, group: _Group, part: _Part, state: dict[str, Any], steps: int) -> None:
        rmsprop(
            *_listed(part, state, "square_avg grad_avg momentum_buffer", steps),
            **_settings(group, "alpha centered eps lr momentum weight_decay"),
        )
