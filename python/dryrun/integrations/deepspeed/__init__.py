"""DeepSpeed, on its own NPU and CUDA accelerators, with no toolkit and no compiler."""
