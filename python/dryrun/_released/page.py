"""The released name of dryrun.reports.page."""

import sys

from dryrun.reports import page

sys.modules[__name__] = page
