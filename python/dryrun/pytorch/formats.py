"""Ascend's internal formats, which pad a tensor's storage and leave its shape alone."""

import enum
from typing import Any

import torch

from dryrun import runs
from dryrun.pytorch import native, options


class Format(enum.IntEnum):
    UNDEFINED = -1
    NCHW = 0
    NHWC = 1
    ND = 2
    NC1HWC0 = 3
    FRACTAL_Z = 4
    NDHWC = 27
    FRACTAL_NZ = 29
    NCDHW = 30
    NDC1HWC0 = 32
    FRACTAL_Z_3D = 33
    FRACTAL_NZ_C0_16 = 50
    FRACTAL_NZ_C0_32 = 51
    FRACTAL_NZ_C0_2 = 52
    FRACTAL_NZ_C0_4 = 53
    FRACTAL_NZ_C0_8 = 54


_BASE_FORMATS = (Format.NCHW, Format.NHWC, Format.ND, Format.NDHWC, Format.NCDHW)
# torch_npu saves a tensor's format as a key of its metadata.
_SAVED_KEY = "npu_format_/"


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(_context: Any, tensor: torch.Tensor, target: int) -> Any:
        return native.module.format_cast(tensor, target)

    @staticmethod
    def backward(_context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


def get_npu_format(tensor: torch.Tensor) -> Format:
    if tensor.device.type != "npu":
        raise RuntimeError(
            f"get_npu_format: expected a tensor on the NPU, but it is on {tensor.device}"
        )
    return Format(native.module.format_of(tensor))


def _format_id(target: "int | torch.Tensor") -> int:
    return int(get_npu_format(target) if isinstance(target, torch.Tensor) else target)


def npu_format_cast(
    tensor: torch.Tensor, acl_format: "int | torch.Tensor", **_: Any
) -> torch.Tensor:
    target = _format_id(acl_format)
    return tensor if get_npu_format(tensor) == target else _Cast.apply(tensor, target)


def npu_format_cast_(
    tensor: torch.Tensor, acl_format: "int | torch.Tensor", **_: Any
) -> torch.Tensor:
    tensor.data = native.module.format_cast(tensor.data, _format_id(acl_format))
    return tensor


def is_internal(tensor: torch.Tensor) -> bool:
    return tensor.device.type == "npu" and native.module.format_of(tensor) not in _BASE_FORMATS


def empty_with_format(
    size: Any, *, dtype: Any = None, device: Any = "npu", acl_format: int = Format.ND, **_: Any
) -> torch.Tensor:
    plain = torch.empty(size, dtype=dtype, device=device)
    made = native.module.format_cast(plain, int(acl_format))
    if is_internal(made):
        runs.current().note(
            "made_by_cast",
            "A tensor that is made or copied in an internal format counts twice for a moment; on a "
            "card it counts once.",
        )
    return made


def has_own_format(tensor: torch.Tensor) -> bool:
    """Whether a plain tensor of the same shape would have another."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.device.type != "npu":
        return False
    usual = {4: Format.NCHW, 5: Format.NCDHW}.get(tensor.dim(), Format.ND)
    return bool(tensor.layout == torch.strided and native.module.format_of(tensor) != usual)


def copy_with_format(tensor: torch.Tensor) -> torch.Tensor:
    target = get_npu_format(tensor)
    made = empty_with_format(
        tensor.shape, dtype=tensor.dtype, device=tensor.device, acl_format=target
    )
    return made.copy_(tensor.detach())


def saved_metadata(tensor: torch.Tensor) -> dict[str, bool]:
    return {_SAVED_KEY + get_npu_format(tensor).name: True} if has_own_format(tensor) else {}


def restore(tensor: torch.Tensor, metadata: dict[str, bool]) -> None:
    for key in metadata:
        if key.startswith(_SAVED_KEY) and tensor.device.type == "npu":
            npu_format_cast_(tensor, Format[key.removeprefix(_SAVED_KEY)])


def convert_weights(model: torch.nn.Module, device: torch.device) -> None:
    """What torch_npu does to a model before Module.to moves the rest of it."""
    if options.get_mm_bmm_format_nd() and options.is_jit_compile_false():
        return
    for module in model.modules():
        names, target = _converted_weights(module)
        for name in names:
            weight = getattr(module, name, None)
            if weight is not None and not torch.nn.parameter.is_lazy(weight) and not weight.is_meta:
                weight.data = native.module.format_cast(weight.data.to(device), target)


def _converted_weights(module: torch.nn.Module) -> tuple[tuple[str, ...], Format]:
    nn = torch.nn
    if not options.get_mm_bmm_format_nd() and isinstance(module, nn.Linear | nn.MultiheadAttention):
        return ("weight", "q_proj_weight", "k_proj_weight", "v_proj_weight"), Format.FRACTAL_NZ
    if not options.is_jit_compile_false():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            return ("weight", "bias", "running_mean", "running_var"), Format.NC1HWC0
        if isinstance(module, nn.Conv2d) and module.groups == 1 and "weight" in module._parameters:
            return ("weight",), Format.FRACTAL_Z
        if isinstance(module, nn.Conv3d):
            return ("weight",), Format.FRACTAL_Z_3D
    return (), Format.ND
