"""Importing this moves a CUDA script to the NPU, for the rest of the dry run."""

from dryrun import runs
from dryrun.pytorch.patches import transfer

transfer.apply(runs.current())
