from collections.abc import Callable
from typing import Any

from dryrun.pytorch import unsimulated
from torchair import ge


def register_fx_node_ge_converter(aten_op: Any) -> Callable[[Any], Any]:
    unsimulated.note_no_effect("A converter of torchair's", ge.NO_GRAPH)
    return lambda converter: converter


def declare_supported(supported_cases: Any) -> Callable[[Any], Any]:
    return register_fx_node_ge_converter(None)
