"""Each function ends its results with a status, which is 0 for success."""

from dryrun.pytorch import unsimulated

__getattr__ = unsimulated.other_names("acl.rt")
memcpy = unsimulated.refused("acl.rt.memcpy", "a virtual card has no memory at its addresses")


def get_mem_info(_kind: int) -> tuple[int, int, int]:
    """Free and total bytes."""
    import torch

    free, total = torch.npu.mem_get_info()
    return free, total, 0
