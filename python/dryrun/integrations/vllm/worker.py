"""vLLM's workers: which of them run, what they load, and how long each step takes on the card."""

import os
import weakref
from typing import Any

import torch

from dryrun import runs, steps
from dryrun.patching import ACCURACY, SAFETY, Add, Hook, Wrap, Wrapper
from dryrun.pytorch import native
from dryrun.pytorch.api import devices

_WORKER = "vllm_ascend.worker.worker:NPUWorker"
_LOADER = "vllm.model_executor.model_loader.default_loader:DefaultModelLoader"

# On its card's clock: when a worker's last step that the engine knows of ended, and each since.
_step_ends: "weakref.WeakKeyDictionary[Any, list[float]]" = weakref.WeakKeyDictionary()


def _set_variables(run: runs.Run, _vllm: Any) -> None:
    # A real run would load the graphs, and the statistics would tell of cards that do not exist.
    run.set_variable("VLLM_DISABLE_COMPILE_CACHE", "1")
    run.set_variable("VLLM_NO_USAGE_STATS", "1")


def _check_cards(run: runs.Run, parallel: Any) -> None:
    """The ranks that would fail for want of a card may be among those that do not run."""
    variable, needed = runs.VISIBLE_CARDS["npu"], parallel.local_world_size
    if parallel.distributed_executor_backend != "mp":
        return
    if (visible := os.environ.get(variable)) and len(visible.split(",")) < needed:
        raise RuntimeError(f"vLLM needs {needed} cards on this host, and {variable} is {visible}")
    if needed > (usual := run.profile.interconnect.cards_per_node):
        run.warn("cards_on_host", f"vLLM needs {needed} cards on one host, and most have {usual}.")


def _choose_executor(original: Wrapper, vllm_config: Any) -> Any:
    """Tensor-parallel ranks all do the same, so the first runs alone, in the engine's process."""
    run, parallel = runs.current(), vllm_config.parallel_config
    _check_cards(run, parallel)
    # The engines of a dense model are not told that there are others.
    if parallel.data_parallel_size > 1 and run.options.load is not None:
        run.abort("--load is for one engine; leave out data parallelism, and divide the load")
    if parallel.pipeline_parallel_size * parallel.data_parallel_size > 1:
        run.warn("serving_stages", "times with pipeline or data parallelism have not been checked.")
    is_only_split = parallel.world_size_across_dp == parallel.tensor_parallel_size > 1
    if not (is_only_split and parallel.distributed_executor_backend in ("mp", "ray")):
        return original(vllm_config)
    from vllm.v1.executor.uniproc_executor import UniProcExecutor

    return UniProcExecutor


def _start_alone(original: Wrapper, executor: Any) -> None:
    # Under a launcher each rank has an executor of a subclass.
    if type(executor).__name__ == "UniProcExecutor":
        runs.current().cluster.stands_for_all = executor.parallel_config.world_size > 1
    original(executor)


def _start_worker(original: Wrapper, worker: Any) -> None:
    # vllm-ascend sets these for its workers after their parent has asked about its first card.
    if worker.local_rank == 0 and (settings := os.environ.get("PYTORCH_NPU_ALLOC_CONF")):
        runs.current().simulator.configure_allocator(0, settings)
    steps.count_only_marked()
    original(worker)


def _make_queue(original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    """It would wait for its readers. With none, vLLM broadcasts through the group."""
    return None if runs.current().cluster.stands_for_all else original(*args, **kwargs)


def _share_a_node(original: Wrapper, group: Any, /, *args: Any, **kwargs: Any) -> Any:
    """It would ask each rank to open shared memory."""
    if runs.current().cluster.stands_for_all:
        return [True] * group.size()
    return original(group, *args, **kwargs)


def _skip_weights(_original: Wrapper, /, *_: Any, **__: Any) -> None:
    runs.current().note(
        "weights_not_read",
        "vLLM's weights were neither downloaded nor read, so a checkpoint that is missing or does "
        "not match its config goes unseen.",
    )


def _skip_binding(_original: Wrapper, /, *_: Any, **__: Any) -> None:
    """It pins processes, moves their pages and reroutes the host's interrupts."""
    runs.current().record_diversion("CPU binding", "vllm-ascend")


def _tag_cache(original: Wrapper, worker: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = original(worker, *args, **kwargs)
    for tensor in torch.utils._pytree.tree_leaves(list(worker.model_runner.kv_caches)):
        if isinstance(tensor, torch.Tensor):
            native.module.tag(tensor, native.module.Category.KV_CACHE)
    return result


def _clock() -> float:
    return runs.current().simulator.busy_until(devices.current_device())


def _warm_up(original: Wrapper, worker: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = original(worker, *args, **kwargs)
    devices.synchronize()
    _step_ends[worker] = [_clock()]
    runs.current().on_serving(False)
    return result


def _execute(original: Wrapper, worker: Any, scheduler_output: Any) -> Any:
    is_step = scheduler_output.total_num_scheduled_tokens > 0 and worker in _step_ends
    output = original(worker, scheduler_output)
    if is_step:
        _step_ends[worker].append(_clock())
        steps.mark_step()
    return output


def _sample(original: Wrapper, worker: Any, /, *args: Any, **kwargs: Any) -> Any:
    output = original(worker, *args, **kwargs)
    if worker in _step_ends:
        _step_ends[worker][-1] = _clock()
    return output


def _take_step_seconds(worker: Any) -> float:
    ends = _step_ends[worker]
    began = ends.pop(0)
    return ends[0] - began


def _memory(worker: Any) -> dict[str, int]:
    """By their names in the report. A worker that is given its cache's size measures only two."""
    figures = {
        "weight_bytes": worker.model_runner.model_memory_usage,
        "peak_activation_bytes": getattr(worker, "peak_activation_memory", 0),
        "outside_pytorch_bytes": getattr(worker, "non_torch_memory", 0),
        "graph_bytes": worker.npugraph_memory_bytes,
    }
    return {name: max(int(size), 0) for name, size in figures.items()}


_EXECUTOR = "vllm.v1.executor.uniproc_executor:UniProcExecutor"
_QUEUE = "vllm.distributed.device_communicators.shm_broadcast:MessageQueue"
_ON_NPU: dict[str, Any] = {"when": runs.on_npu}

PATCHES = [
    Hook(SAFETY, "vllm", _set_variables),
    Wrap(ACCURACY, "vllm.v1.executor.abstract:Executor.get_class", _choose_executor, **_ON_NPU),
    Wrap(ACCURACY, f"{_EXECUTOR}._init_executor", _start_alone, **_ON_NPU),
    Wrap(ACCURACY, f"{_QUEUE}.create_from_process_group", _make_queue, **_ON_NPU),
    Wrap(ACCURACY, "vllm.distributed.parallel_state:in_the_same_node_as", _share_a_node, **_ON_NPU),
    Wrap(ACCURACY, f"{_LOADER}.load_weights", _skip_weights, **_ON_NPU),
    Wrap(ACCURACY, f"{_LOADER}.download_model", _skip_weights, **_ON_NPU),
    Wrap(SAFETY, "vllm_ascend.cpu_binding:bind_cpus", _skip_binding),
    # The engine calls these two.
    Add(ACCURACY, f"{_WORKER}.dryrun_memory", _memory),
    Add(ACCURACY, f"{_WORKER}.dryrun_step_seconds", _take_step_seconds),
    Wrap(ACCURACY, f"{_WORKER}.init_device", _start_worker),
    Wrap(ACCURACY, f"{_WORKER}.initialize_from_config", _tag_cache),
    Wrap(ACCURACY, f"{_WORKER}.compile_or_warm_up_model", _warm_up),
    Wrap(ACCURACY, f"{_WORKER}.execute_model", _execute),
    Wrap(ACCURACY, f"{_WORKER}.sample_tokens", _sample),
]
