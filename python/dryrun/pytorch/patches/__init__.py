"""Changes to PyTorch's own Python. Importing this imports PyTorch and loads the device."""

from dryrun import patching
from dryrun.pytorch import compat
from dryrun.pytorch.patches import (
    checkpoints,
    compiler,
    cuda,
    distributed,
    dlpack,
    meta_kernels,
    models,
    sharding,
    sharding_speed,
    tensors,
    transfer,
)
from dryrun.runs import Run

_ALWAYS = (
    checkpoints,
    tensors,
    models,
    distributed,
    sharding,
    sharding_speed,
    cuda,
    compiler,
    dlpack,
    meta_kernels,
)
MODULES = (*_ALWAYS, transfer)


def apply(run: Run, outermost: bool) -> None:
    if outermost:
        patching.apply(run, [patch for module in _ALWAYS for patch in module.PATCHES])
    if transfer.is_wanted(run):
        transfer.apply(run)
    # Last, because Dynamo keeps references to what the patches replace.
    compat.prepare_meta_kernels()
