"""The shim of torch_npu.multiprocessing."""
