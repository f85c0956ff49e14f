"""The compiled device, and the one device type that it stands behind in this process."""

from typing import Any

from dryrun.pytorch import build

module: Any = build.load()
# "npu" or "cuda", once the device is installed.
device_type = ""
