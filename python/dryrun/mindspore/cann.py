"""A virtual CANN, on which the Ascend plugin of the stock MindSpore wheel runs."""

from dryrun import _core

cann = _core.VirtualCann.get()
