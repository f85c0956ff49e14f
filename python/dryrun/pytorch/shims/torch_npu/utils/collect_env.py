import torch_npu
from dryrun.pytorch import unsimulated
from dryrun.pytorch.api.ascend.chip import get_cann_version as get_cann_version

__getattr__ = unsimulated.other_names(__name__)


def get_torch_npu_version() -> str:
    return str(torch_npu.__version__)
