"""Internals that vllm-ascend patches as it starts. A dry run builds no graph with them."""

from dryrun.pytorch import unsimulated
from torchair import fx_summary as fx_summary
from torchair import ge

_unpack_meta_list = unsimulated.refused(f"{__name__}._unpack_meta_list", ge.NO_GRAPH)


class _NpuGraphConverter:
    __init__ = unsimulated.refused(f"{__name__}._NpuGraphConverter", ge.NO_GRAPH)
