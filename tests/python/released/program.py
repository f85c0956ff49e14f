"""The first release ran this to write report.json and events.trace, under profile.textproto."""

import torch

small = torch.empty(2**20, device="npu")
large = torch.empty(2**28, device="npu")
small.sin().sum().item()
