"""Triton and triton-ascend: kernels are recorded, and never compiled."""
