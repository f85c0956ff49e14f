"""Follows Megatron: its mesh, its flat buffers and master weights, its batch and its saves."""

import sys
from collections.abc import Iterable
from typing import Any

import torch

from dryrun import files, runs
from dryrun.patching import ACCURACY, SAFETY, Wrap, Wrapper
from dryrun.pytorch import native
from dryrun.pytorch.api import devices

# Lists of lists of float32 copies, in the plain optimizer and the distributed one.
_MASTER_WEIGHTS = ("fp32_from_float16_groups", "shard_fp32_from_float16_groups")


def _make_mesh(original: Wrapper, /, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    groups = sys.modules["megatron.core.parallel_state"].get_pipeline_model_parallel_group()
    # With an encoder of its own, a rank can be in several pipelines.
    for group in groups if isinstance(groups, list) else [groups]:
        runs.current().cluster.peers.declare_mesh(torch.distributed.get_process_group_ranks(group))


def _tag(tensors: Iterable[Any], category: str) -> None:
    for tensor in tensors:
        if isinstance(tensor, torch.Tensor):
            native.module.tag(tensor, getattr(native.module.Category, category))


def _make_optimizer(
    original: Wrapper, /, config: Any, model_chunks: Any, *args: Any, **kwargs: Any
) -> Any:
    optimizer = original(config, model_chunks, *args, **kwargs)
    for part in getattr(optimizer, "chained_optimizers", [optimizer]):
        for name in _MASTER_WEIGHTS:
            _tag((each for group in getattr(part, name, ()) for each in group), "OPTIMIZER_STATE")
    for chunk in model_chunks:
        _tag((getattr(each, "main_grad", None) for each in chunk.parameters()), "GRADIENT")
        _tag(chunk.parameters(), "PARAMETER")
    _state_tokens()
    return optimizer


def _state_tokens() -> None:
    """Prediction heads look tokens up again, so the embeddings alone would count too many."""
    options = getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_ARGS", None)
    if options is None or options.rampup_batch_size or options.variable_seq_lengths:
        return
    tokens = options.global_batch_size * (options.seq_length or 0)
    runs.current().simulator.set_job_tokens(devices.current_device(), tokens)


PATCHES = [
    Wrap(ACCURACY, "megatron.core.parallel_state:initialize_model_parallel", _make_mesh),
    Wrap(ACCURACY, "megatron.core.optimizer:get_megatron_optimizer", _make_optimizer),
    Wrap(SAFETY, "megatron.training.checkpointing:save_checkpoint", files.save_privately),
]
