"""The released name of dryrun.reports.report_file."""

import sys

from dryrun.reports import report_file

sys.modules[__name__] = report_file
