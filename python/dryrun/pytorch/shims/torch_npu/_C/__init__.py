"""The one part of torch_npu's native module that training frameworks name."""

from torch_npu._C import _distributed_c10d

__all__ = ["_distributed_c10d"]
