"""The shim of torch_npu.utils."""

from dryrun.pytorch import unsimulated
from dryrun.pytorch.api.ascend.chip import get_cann_version
from torch_npu.utils import collect_env, cpp_extension
from torch_npu.utils.combine_tensors import (
    get_part_combined_tensor,
    is_combined_tensor_valid,
    npu_combine_tensors,
)
from torch_npu.utils.flops_count import FlopsCounter

__all__ = [
    "FlopsCounter",
    "collect_env",
    "cpp_extension",
    "get_cann_version",
    "get_part_combined_tensor",
    "is_combined_tensor_valid",
    "npu_combine_tensors",
    "register_asd_hook",
    "reset_thread_affinity",
    "save_async",
    "set_asd_loss_scale",
    "set_thread_affinity",
]
__getattr__ = unsimulated.other_names(__name__)

register_asd_hook = set_asd_loss_scale = unsimulated.without_effect(
    "The detection of silent faults", "a virtual card has none"
)
reset_thread_affinity = set_thread_affinity = unsimulated.without_effect(
    "Thread affinity", "the host's cores are not the cluster's"
)
save_async = unsimulated.refused(f"{__name__}.save_async", "use torch.save")
