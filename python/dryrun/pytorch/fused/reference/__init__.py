"""The mathematics of the operators that have no CPU kernel, for --compute."""

from dryrun.pytorch.fused.reference import (
    attention,
    batch_norm,
    cuda_attention,
    experts,
    layers,
    optimizers,
    quantisation,
    recurrent,
    serving,
)

__all__ = [
    "attention",
    "batch_norm",
    "cuda_attention",
    "experts",
    "layers",
    "optimizers",
    "quantisation",
    "recurrent",
    "serving",
]
