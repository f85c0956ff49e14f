"""Follows DeepSpeed's engine: its steps, its buffers and its saves."""

import importlib
import os
import sys
from types import ModuleType
from typing import Any

import torch

from dryrun import files, patching, runs
from dryrun.integrations.deepspeed import operators
from dryrun.patching import (
    ACCURACY,
    SAFETY,
    SPEED,
    Add,
    Hook,
    Wrap,
    Wrapper,
)
from dryrun.pytorch import native, steps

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


def start(run: runs.Run) -> None:
    # Imported before the run, these found no torch_npu.
    builders = (
        f"deepspeed.ops.op_builder.npu.{name}" for name in ("builder", "fused_adam", "inference")
    )
    loaded = [name for name in builders if name in sys.modules and runs.on_npu(run)]
    patching.apply(
        run,
        [
            Add(ACCURACY, f"{name}:torch_npu", importlib.import_module("torch_npu"))
            for name in loaded
        ],
    )


def _prepare(run: runs.Run, _accelerator: ModuleType) -> None:
    # Even with no offload, it stages whole partitions on the host while it starts.
    native.module.start_offloading()
    if runs.on_npu(run) and "ASCEND_HOME_PATH" not in os.environ:
        # Its op builders fail without the variable, and search the whole folder.
        toolkit = run.scratch / "ascend"
        toolkit.mkdir(exist_ok=True)
        run.set_variable("ASCEND_HOME_PATH", str(toolkit))


def _load_operator(_original: Wrapper, builder: Any, /, *_args: Any, **_kwargs: Any) -> Any:
    return operators.load(builder.name)


def _start_engine(original: Wrapper, engine: Any, /, *args: Any, **kwargs: Any) -> None:
    import deepspeed

    if deepspeed.get_accelerator().device_name() == "cpu":
        runs.current().warn(
            "deepspeed_on_cpu",
            "DeepSpeed chose the CPU, so its memory is not counted. Import it after the "
            "dry run starts.",
        )
    original(engine, *args, **kwargs)
    _tag_state(engine)


def _step(original: Wrapper, engine: Any, /, *args: Any, **kwargs: Any) -> None:
    """ZeRO steps the optimizer beneath it once for each of its sub-groups."""
    with steps.one_step(engine):
        original(engine, *args, **kwargs)
        _tag_state(engine)


def _make_buffers(original: Wrapper, optimizer: Any) -> None:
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


def _reduce_bucket(original: Wrapper, tensors: list[Any], group: Any = None) -> Any:
    """ZeRO-3 interleaves gradients through a view for every rank. Even shards need only one."""
    from deepspeed import comm

    ranks = comm.get_world_size(group)
    if any(tensor.numel() % ranks or not tensor.numel() for tensor in tensors):
        return original(tensors, group)
    with torch.no_grad():
        rows = [tensor.view(ranks, -1) for tensor in tensors]
        whole = (rows[0] if len(rows) == 1 else torch.cat(rows, dim=1)).div_(ranks)
        own = whole[comm.get_rank(group)]
        comm.reduce_scatter_fn(own, whole.view(-1), group=group, async_op=False)
        return list(own.split([row.size(1) for row in rows]))


_ENGINE = "deepspeed.runtime.engine:DeepSpeedEngine"
_ZERO = "deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer"

PATCHES = [
    Hook(ACCURACY, "deepspeed.accelerator", _prepare),
    Wrap(ACCURACY, "deepspeed.ops.op_builder.builder:OpBuilder.load", _load_operator),
    Wrap(ACCURACY, f"{_ENGINE}.__init__", _start_engine),
    Wrap(ACCURACY, f"{_ENGINE}._take_model_step", _step),
    Wrap(SAFETY, f"{_ENGINE}.save_16bit_model", files.save_privately),
    Wrap(SAFETY, f"{_ENGINE}.save_checkpoint", files.save_privately),
    Wrap(ACCURACY, f"{_ZERO}.setup_buckets", _make_buffers, releases=">=0.17.3"),
    Wrap(ACCURACY, f"{_ZERO}.independent_gradient_partition_epilogue", _make_buffers),
    Wrap(
        SPEED,
        "deepspeed.runtime.comm.coalesced_collectives:reduce_scatter_coalesced",
        _reduce_bucket,
    ),
]
