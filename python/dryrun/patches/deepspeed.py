"""Lets DeepSpeed run on its own NPU and CUDA accelerators, with no toolkit and no compiler."""

import importlib
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from dryrun import session
from dryrun.patches.patcher import Patcher
from dryrun.pytorch import deepspeed_ops, native, steps

_Function = Callable[..., Any]

# Where its optimizers keep flat buffers, whose lifetimes say nothing of what they hold.
_BUFFERS = {
    "PARAMETER": """bf16_groups_flat bit16_groups_flat fp16_groups_flat
        fp16_partitioned_groups_flat""",
    "GRADIENT": """averaged_gradients fp32_groups_gradients_flat grad_partitions_flat_buffer
        grad_partitions_flat_buffers grads_in_partition""",
    "OPTIMIZER_STATE": """fp32_groups_flat fp32_groups_flat_partition fp32_partitioned_groups_flat
        single_partition_of_fp32_groups""",
    "TEMPORARY": "ipg_buckets temp_grad_buffer_for_gpu_offload",
}


def apply(patcher: Patcher) -> None:
    @patcher.when_imported("deepspeed.accelerator")
    def _(_module: ModuleType) -> None:
        # Even with no offload, it stages whole partitions on the host while it starts.
        native.module.start_offloading()
        if patcher.run.profile.device_type == "npu" and "ASCEND_HOME_PATH" not in os.environ:
            # Its op builders fail without the variable, and search the whole folder.
            toolkit = patcher.run.scratch / "ascend"
            toolkit.mkdir(exist_ok=True)
            patcher.run.set_variable("ASCEND_HOME_PATH", str(toolkit))

    # Imported before the run, these found no torch_npu.
    for name in ("builder", "fused_adam", "inference"):
        module = sys.modules.get(f"deepspeed.ops.op_builder.npu.{name}")
        if module is not None and patcher.run.profile.device_type == "npu":
            patcher.set(module, "torch_npu", importlib.import_module("torch_npu"))
    patcher.wrap_on_import("deepspeed.ops.op_builder.builder:OpBuilder.load", _load_operator)
    patcher.wrap_on_import("deepspeed.runtime.engine:DeepSpeedEngine.__init__", _start_engine)
    patcher.wrap_on_import("deepspeed.runtime.engine:DeepSpeedEngine._take_model_step", _step)
    for method in ("setup_buckets", "independent_gradient_partition_epilogue"):
        path = f"deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer.{method}"
        patcher.wrap_on_import(path, _make_buffers)


def _load_operator(_original: _Function, builder: Any, /, *_args: Any, **_kwargs: Any) -> Any:
    return deepspeed_ops.load(builder.name)


def _start_engine(original: _Function, engine: Any, /, *args: Any, **kwargs: Any) -> None:
    import deepspeed

    if deepspeed.get_accelerator().device_name() == "cpu":
        session.current().simulator.add_note(
            "Warning: DeepSpeed chose the CPU, so its memory is not counted. Import it after the "
            "dry run starts."
        )
    original(engine, *args, **kwargs)
    _tag_state(engine)


def _step(original: _Function, engine: Any, /, *args: Any, **kwargs: Any) -> None:
    """ZeRO steps the optimizer beneath it once for each of its sub-groups."""
    with steps.one_step(engine):
        original(engine, *args, **kwargs)
        _tag_state(engine)


def _make_buffers(original: _Function, optimizer: Any) -> None:
    original(optimizer)
    _tag_buffers(optimizer)


def _tag_buffers(optimizer: Any) -> None:
    for category, names in _BUFFERS.items():
        for name in names.split():
            for tensor in _tensors_in(getattr(optimizer, name, None)):
                native.module.tag(tensor, getattr(native.module.Category, category))


def _tag_state(engine: Any) -> None:
    _tag_buffers(engine.optimizer)
    # Frozen parameters, and all of them in inference, are in no flat buffer.
    for parameter in engine.module.parameters():
        native.module.tag(
            getattr(parameter, "ds_tensor", parameter), native.module.Category.PARAMETER
        )


def _tensors_in(value: Any) -> list[torch.Tensor]:
    value = getattr(value, "buffer", value)
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []
