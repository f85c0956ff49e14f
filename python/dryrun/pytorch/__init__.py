"""The virtual card behind PyTorch."""
