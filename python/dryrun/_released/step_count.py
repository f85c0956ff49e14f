"""The released name of dryrun.steps."""

import sys

from dryrun import steps

sys.modules[__name__] = steps
