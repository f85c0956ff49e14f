"""The shim of torchair: Dynamo really traces, and each graph then runs unfused."""

from collections.abc import Callable
from typing import Any

import torch_npu  # noqa: F401 - the real package imports it too

from dryrun.pytorch import unsimulated
from torchair import ge as ge
from torchair.ge_concrete_graph import fx2ge_converter

__getattr__ = unsimulated.other_names(__name__)

register_fx_node_ge_converter = fx2ge_converter.register_fx_node_ge_converter
register_replacement = unsimulated.without_effect(
    "torchair.register_replacement", "graphs run unfused"
)


class _Options:
    """Takes any setting, at any depth. None of them changes how a graph is simulated."""

    def __getattr__(self, name: str) -> "_Options":
        if name.startswith("__"):
            raise AttributeError(name)
        return vars(self).setdefault(name, _Options())  # type: ignore[no-any-return]


class CompilerConfig(_Options):
    def __init__(self) -> None:
        self.mode = "max-autotune"


def get_npu_backend(**_: Any) -> Callable[..., Any]:
    from dryrun.pytorch.patches import compiler

    return compiler.run_unfused
