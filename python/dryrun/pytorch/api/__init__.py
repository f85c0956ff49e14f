"""What torch.npu and torch.cuda have in common. Each module lists its part in `__all__`."""

from types import ModuleType
from typing import Any

from dryrun.pytorch.api import devices, graphs, memory, random, streams

# By the name of the submodule that PyTorch keeps each part in.
PARTS = {"utils": devices, "graphs": graphs, "memory": memory, "random": random, "streams": streams}


def exports(part: ModuleType) -> dict[str, Any]:
    return {name: getattr(part, name) for name in part.__all__}
