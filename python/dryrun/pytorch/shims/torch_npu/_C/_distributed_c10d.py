import dataclasses
from typing import Any

from dryrun.pytorch import native


@dataclasses.dataclass
class _Options:
    # Of its keys, only hccl_buffer_size changes a dry run.
    hccl_config: dict[str, Any] = dataclasses.field(default_factory=dict)
    is_high_priority_stream: bool = False


ProcessGroupHCCL = native.module.ProcessGroup
ProcessGroupHCCL.Options = _Options
