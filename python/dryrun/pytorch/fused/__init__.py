"""The output shapes of torch_npu's own operators. Their records have everything else."""

from dryrun.pytorch.fused import attention, experts, layers, optimizers, registry

__all__ = ["attention", "experts", "install", "layers", "optimizers"]

install = registry.install
