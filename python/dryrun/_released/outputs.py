"""The released name of dryrun.reports.outputs."""

import sys

from dryrun.reports import outputs

sys.modules[__name__] = outputs
