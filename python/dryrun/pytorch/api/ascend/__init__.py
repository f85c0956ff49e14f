"""What torch.npu has and torch.cuda lacks. Each module lists its part in `__all__`."""
