"""AlexNet under DDP, batch 32, fp32, SGD with momentum, as inferred from an Ascend profile.

As in PyTorch's ImageNet example, running means of two accuracies stay on the card.
"""

import types

import torch
import torch_npu  # noqa: F401
import torchvision
from torch import Tensor

BATCH = 32

torch.distributed.init_process_group("hccl")
model = torch.nn.parallel.DistributedDataParallel(torchvision.models.alexnet().npu())
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=1e-4)
totals, means = [0, 0], [0, 0]
# What lives on into the next step, as a loop's variables do.
kept = types.SimpleNamespace()


@torch.no_grad()
def accuracies(scores: Tensor, labels: Tensor) -> list[Tensor]:
    best = scores.topk(5)[1].t()
    right = best == labels.expand_as(best)
    return [right[:k].flatten().float().sum(0, keepdim=True).mul_(100 / BATCH) for k in (1, 5)]


def step() -> None:
    kept.images = kept.labels = None
    kept.images = torch.empty(BATCH, 3, 224, 224).npu()
    kept.labels = torch.randint(1000, (BATCH,)).npu()
    kept.scores = model(kept.images)
    kept.loss = torch.nn.functional.cross_entropy(kept.scores, kept.labels)
    kept.accuracies = accuracies(kept.scores, kept.labels)
    for i, accuracy in enumerate(kept.accuracies):
        totals[i] += accuracy[0] * BATCH
        means[i] = totals[i] / BATCH
    optimizer.zero_grad()
    kept.loss.backward()
    optimizer.step()


for _ in range(4):
    step()
