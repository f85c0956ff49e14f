"""The parts of torch_npu's native module that frameworks name."""

from dryrun.pytorch import storages, unsimulated
from dryrun.pytorch.api import devices, streams
from dryrun.pytorch.api.ascend import chip, tasks
from torch_npu._C import _distributed_c10d as _distributed_c10d

__getattr__ = unsimulated.other_names(__name__)

_NPUTaskGroupHandle = tasks.TaskGroup
_get_cann_version = chip.get_cann_version
_npu_getDevice = devices.current_device
_npu_getDeviceCount = devices.device_count
_npu_get_soc_version = chip.get_soc_version
_npu_setDevice = devices.set_device
_weak_ref_tensor = storages.weak_reference


def _npu_getCurrentRawStream(device: int) -> int:
    return streams.current_stream(device).npu_stream


_npu_getCurrentRawStreamNoWait = _npu_getCurrentRawStream
