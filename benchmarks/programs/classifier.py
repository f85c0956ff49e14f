"""Four training steps of a torchvision classifier in fp32 on an NVIDIA card."""

import argparse

import torch
import torchvision

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("optimizer")
parser.add_argument("batch", type=int)
parser.add_argument("side", type=int, help="of an image")
parser.add_argument("--classes", type=int, default=1000)
parser.add_argument("--clear-late", action="store_true", help="keep gradients through forward")
args = parser.parse_args()


network = torchvision.models.get_model(args.model, num_classes=args.classes).cuda()
optimizer = getattr(torch.optim, args.optimizer)(network.parameters())
criterion = torch.nn.CrossEntropyLoss()
for _ in range(4):
    pictures = torch.empty(args.batch, 3, args.side, args.side).cuda()
    classes = torch.zeros(args.batch, dtype=torch.int64).cuda()
    error = criterion(network(pictures), classes)
    if args.clear_late:
        optimizer.zero_grad()
    error.backward()
    optimizer.step()
    if not args.clear_late:
        optimizer.zero_grad()
