from dryrun.pytorch import unsimulated
from torchair import ge

__getattr__ = unsimulated.other_names(__name__)

DataType, Tensor, TensorSpec = ge.DataType, ge.Tensor, ge.TensorSpec
compat_as_bytes, get_default_ge_graph, get_invalid_desc, next_unique_name = (
    unsimulated.refused(f"{__name__}.{name}", ge.NO_GRAPH)
    for name in ("compat_as_bytes", "get_default_ge_graph", "get_invalid_desc", "next_unique_name")
)
