"""torch_npu's fused operators: their signatures, output shapes and saved tensors."""

from dryrun.pytorch.fused import attention, experts, layers, optimizers, registry

__all__ = ["attention", "experts", "install", "layers", "optimizers"]

install = registry.install
