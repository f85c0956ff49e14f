"""Helpers for moving a program to Ascend. They work on real cards as well as in a dry run."""

import contextlib
import importlib
import os
from collections.abc import Iterator

import torch
from torch import nn

_OFF = ("", "no", "No", "false", "False")
# Kept on the module itself, so that a deep copy can be restored too.
_SAVED = "_before_attention_fallback"
_FRACTAL_Z, _FRACTAL_NZ = 4, 29


def use_npu() -> bool:
    """If USE_NPU is on, moves CUDA calls to the NPU and selects math attention.

    It is off when unset, empty, no, No, false or False. Returns whether it is on.
    """
    if os.environ.get("USE_NPU", "") in _OFF:
        return False
    importlib.import_module("torch_npu.contrib.transfer_to_npu")
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_math_sdp(True)
    return True


def apply_attention_fallback(model: nn.Module) -> None:
    """Keeps every MultiheadAttention off `_native_multi_head_attention`, which older stacks lack.

    Train mode avoids that fast path, and dropout 0 keeps the results of eval mode. Call it after
    `model.eval()`.
    """
    for module in model.modules():
        if isinstance(module, nn.MultiheadAttention):
            vars(module).setdefault(_SAVED, (module.training, module.dropout))
            module.training, module.dropout = True, 0.0


def restore_attention_fallback(model: nn.Module) -> None:
    """Gives back the mode and dropout from before `apply_attention_fallback`."""
    for module in model.modules():
        if _SAVED in vars(module):
            module.training, module.dropout = vars(module).pop(_SAVED)


@contextlib.contextmanager
def attention_fallback(model: nn.Module, enable: bool = True) -> Iterator[nn.Module]:
    """The fallback for a `with` block. Modules that already have it keep it afterwards."""
    changed = [module for module in model.modules() if enable and _SAVED not in vars(module)]
    if enable:
        apply_attention_fallback(model)
    try:
        yield model
    finally:
        for module in changed:
            if isinstance(module, nn.MultiheadAttention):
                restore_attention_fallback(module)


def prepare_for_inference(model: nn.Module, dtype: torch.dtype = torch.float16) -> nn.Module:
    """Readies a model that is on an NPU: JIT off, `dtype`, and weights in the cube unit's formats.

    Linear weights become FRACTAL_NZ, and Conv1d and ConvTranspose1d weights with one group become
    FRACTAL_Z. For that it turns `torch.npu.config.allow_internal_format` on, and leaves it on. A
    second call changes nothing.
    """
    import torch_npu

    if any(weight.device.type != "npu" for weight in model.parameters()):
        raise ValueError(
            'prepare_for_inference needs a model on the NPU: call model.to("npu") first'
        )
    torch_npu.npu.set_compile_mode(jit_compile=False)
    torch_npu.npu.config.allow_internal_format = True
    model.to(dtype)
    for module in model.modules():
        if isinstance(module, nn.Linear):
            target = _FRACTAL_NZ
        elif isinstance(module, nn.Conv1d | nn.ConvTranspose1d) and module.groups == 1:
            target = _FRACTAL_Z
        else:
            continue
        # A parametrised weight is recomputed at each use, so a cast of it would not last.
        if isinstance(module.weight, nn.Parameter):
            module.weight.data = torch_npu.npu_format_cast(module.weight.data, target)
    return model
