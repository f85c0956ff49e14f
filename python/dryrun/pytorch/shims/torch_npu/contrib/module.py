"""The layers of torch_npu.contrib that are simulated."""

import torch

from dryrun.pytorch import unsimulated

__getattr__ = unsimulated.other_names(__name__)


class NpuDropPath(torch.nn.Module):
    """Stochastic depth: in training it drops whole samples, and scales the others up."""

    def __init__(self, drop_prob: float | None = None) -> None:
        super().__init__()
        self.drop_prob = drop_prob

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not (self.training and self.drop_prob):
            return x
        kept = 1 - self.drop_prob
        return x * x.new_empty(len(x), *[1] * (x.dim() - 1)).bernoulli_(kept).div_(kept)
