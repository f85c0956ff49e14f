"""ATB's newer operators. The older ones are attributes of torch_npu itself."""

import torch

from dryrun.pytorch import unsimulated

__getattr__ = unsimulated.other_names(__name__)

npu_multi_head_latent_attention = torch.ops.atb.npu_multi_head_latent_attention
npu_paged_cache_load = torch.ops.atb.npu_paged_cache_load
npu_ring_mla = torch.ops.atb.npu_ring_mla
