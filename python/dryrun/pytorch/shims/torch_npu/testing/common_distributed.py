from typing import Any

from dryrun.pytorch import unsimulated
from dryrun.pytorch.api import devices
from torch_npu.testing.common_utils import skip_unless

__getattr__ = unsimulated.other_names(__name__)


def skipIfUnsupportMultiNPU(npu_number_needed: int) -> Any:
    return skip_unless(
        lambda: devices.device_count() >= npu_number_needed, f"needs {npu_number_needed} cards"
    )
