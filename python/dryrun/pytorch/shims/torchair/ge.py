"""What converters to the Graph Engine name. They are defined, and a dry run never calls them."""

import enum
import types

from dryrun.pytorch import unsimulated

__getattr__ = unsimulated.other_names(__name__)

NO_GRAPH = "no graph is converted for the Graph Engine"

# In the Graph Engine's order, in which 5 is not used.
_DTYPES = """FLOAT FLOAT16 INT8 INT32 UINT8 - INT16 UINT16 UINT32 INT64 UINT64 DOUBLE BOOL STRING
    DUAL_SUB_INT8 DUAL_SUB_UINT8 COMPLEX64 COMPLEX128 QINT8 QINT16 QINT32 QUINT8 QUINT16 RESOURCE
    STRING_REF DUAL VARIANT BF16 UNDEFINED INT4 UINT1 INT2 UINT2 COMPLEX32 HIFLOAT8 FLOAT8_E5M2
    FLOAT8_E4M3FN FLOAT8_E8M0 FLOAT6_E3M2 FLOAT6_E2M3 FLOAT4_E2M1 FLOAT4_E1M2 MAX"""
DataType = enum.IntEnum(  # type: ignore[misc]
    "DataType", {f"DT_{name}": n for n, name in enumerate(_DTYPES.split()) if name != "-"}
)


class Tensor:
    __init__ = unsimulated.refused("torchair.ge.Tensor", NO_GRAPH)


class TensorSpec:
    __init__ = unsimulated.refused("torchair.ge.TensorSpec", NO_GRAPH)


Cast, Const, Fill, custom_op = (
    unsimulated.refused(f"torchair.ge.{name}", NO_GRAPH)
    for name in ("Cast", "Const", "Fill", "custom_op")
)
attr = types.SimpleNamespace(
    **{
        prefix + kind: unsimulated.refused(f"torchair.ge.attr.{prefix}{kind}", NO_GRAPH)
        for prefix in ("", "List")
        for kind in ("Bool", "DataType", "Float", "Int", "Str")
    }
)
