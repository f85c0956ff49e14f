"""The shim of torch_npu.contrib."""
