"""Trains a stack of wide layers: a small job for trying `dryrun fit` and `dryrun diff`."""

import argparse

import torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--batch", type=int, default=8)
parser.add_argument("--length", type=int, default=4096)
args = parser.parse_args()

with torch.accelerator.current_accelerator():
    model = torch.nn.Sequential()
    for _ in range(8):
        model.extend([torch.nn.Linear(8192, 8192), torch.nn.GELU()])
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        model(torch.randn(args.batch, args.length, 8192)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
