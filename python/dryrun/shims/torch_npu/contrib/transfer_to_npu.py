"""Importing this moves a CUDA script to the NPU, for the rest of the dry run."""

from dryrun import session
from dryrun.patches import transfer

transfer.apply(session.current())
