"""AlexNet under DDP, batch 32, fp32, SGD with momentum, as inferred from an Ascend profile."""

import torch
import torch_npu  # noqa: F401
import torchvision

torch.distributed.init_process_group("hccl")
model = torch.nn.parallel.DistributedDataParallel(torchvision.models.alexnet().npu())
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=1e-4)
for _ in range(4):
    images, labels = torch.rand(32, 3, 224, 224).npu(), torch.randint(1000, (32,)).npu()
    loss = torch.nn.functional.cross_entropy(model(images), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
