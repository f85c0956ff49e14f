"""The shim of CANN's Python interface: what frameworks ask it about the card."""

from acl import rt
from dryrun import runs
from dryrun.pytorch import unsimulated

__all__ = ["get_soc_name", "rt"]
__getattr__ = unsimulated.other_names("acl")


def get_soc_name() -> str:
    return str(runs.current().profile.product_name)
