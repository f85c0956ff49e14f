"""Three steps of Adam on ResNet-50 with ten classes, for one image of 244 by 244, on an NPU."""

import torch
import torch_npu  # noqa: F401
from torchvision.models import resnet50

network = resnet50(num_classes=10).npu()
adam = torch.optim.Adam(network.parameters())
picture, probabilities = torch.rand(1, 3, 244, 244).npu(), torch.rand(1, 10).npu()
criterion = torch.nn.CrossEntropyLoss()
for _ in range(3):
    error = criterion(network(picture), probabilities)
    error.backward()
    adam.step()
    adam.zero_grad()
