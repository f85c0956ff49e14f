"""The released name of dryrun.pytest_plugin."""

import sys

from dryrun import pytest_plugin

sys.modules[__name__] = pytest_plugin
