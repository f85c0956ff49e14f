"""The output shapes of torch_npu's own operators. Their records have everything else."""

from dryrun.pytorch.fused import (
    atb,
    attention,
    casts,
    collectives,
    experts,
    inference,
    layers,
    optimizers,
    quantisation,
    registry,
)

__all__ = [
    "atb",
    "attention",
    "casts",
    "collectives",
    "experts",
    "inference",
    "install",
    "layers",
    "optimizers",
    "quantisation",
]

install = registry.install
