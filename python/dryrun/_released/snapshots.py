"""The released name of dryrun.reports.snapshots."""

import sys

from dryrun.reports import snapshots

sys.modules[__name__] = snapshots
