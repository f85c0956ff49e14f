"""torchrun, deepspeed and msrun: each reads its own options, and then we start its ranks.

accelerate, LLaMA-Factory and ms-swift launch through the first two.
"""

import dataclasses
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from dryrun.errors import SetupError
from dryrun.job.program import Program
from dryrun.patching import SAFETY, Wrap, Wrapper


def _launch(
    cards: int, per_node: int, node: object, program_of: Callable[[Mapping[str, str]], Program]
) -> None:
    from dryrun.job import ranks

    if status := ranks.launch_for_launcher(cards, per_node, node, program_of):
        sys.exit(status)


def _torchrun(original: Wrapper, config: Any, entry: Any, arguments: Any, /, **more: Any) -> Any:
    if callable(entry):
        if config.max_nodes > 1:
            raise SetupError("a dry run cannot launch a function on several nodes; use a script")
        local = {"rdzv_backend": "c10d", "rdzv_endpoint": "127.0.0.1:0", "local_addr": "127.0.0.1"}
        return original(dataclasses.replace(config, **local), entry, arguments, **more)

    def program_of(variables: Mapping[str, str]) -> Program:
        words = (str(word).replace("${local_rank}", variables["LOCAL_RANK"]) for word in arguments)
        return Program([entry, *words], {"TORCHELASTIC_RUN_ID": config.run_id or "none"})

    # An elastic job may be left with its fewest nodes, where each card holds the most.
    cards = config.min_nodes * config.nproc_per_node
    _launch(cards, config.nproc_per_node, config.rdzv_configs.get("rank"), program_of)
    return {}


def _deepspeed(_original: Wrapper, args: Sequence[str] | None = None) -> None:
    from deepspeed.accelerator import get_accelerator
    from deepspeed.launcher import runner

    given = runner.parse_args(args)
    if given.autotuning:
        raise SetupError("DeepSpeed's autotuning cannot be simulated; `dryrun fit` searches too")
    accelerator = get_accelerator()
    hosts = runner.fetch_hostfile(given.hostfile)
    if not hosts and given.num_nodes > 1:
        raise SetupError("deepspeed --num_nodes needs a hostfile that lists the nodes")
    visible = accelerator.device_count()
    # A real node has the cards that --include names.
    slots = runner.parse_inclusion_exclusion(
        hosts or {"localhost": 16 if given.include else visible}, given.include, given.exclude
    )
    nodes = list(slots.values())[: given.num_nodes if given.num_nodes > 0 else None]
    counts = [given.num_gpus if given.num_gpus > 0 else len(node) for node in nodes]
    os.environ.pop(accelerator.visible_devices_envs()[0], None)
    exported: dict[str, str] = {}
    for folder in runner.DEEPSPEED_ENVIRONMENT_PATHS if len(nodes) > 1 else ():
        if (file := Path(folder, runner.DEEPSPEED_ENVIRONMENT_NAME)).is_file():
            lines = (line.strip().partition("=") for line in file.read_text().splitlines())
            exported |= {name: value for name, equals, value in lines if equals}

    def program_of(variables: Mapping[str, str]) -> Program:
        python = [] if given.no_python else [sys.executable, "-u", *["-m"] * given.module]
        rank = [] if given.no_local_rank else [f"--local_rank={variables['LOCAL_RANK']}"]
        own = {
            "CROSS_RANK": variables["GROUP_RANK"],
            "CROSS_SIZE": variables["GROUP_WORLD_SIZE"],
            "LOCAL_SIZE": variables["LOCAL_WORLD_SIZE"],
        }
        return Program([*python, given.user_script, *rank, *given.user_args], exported | own)

    _launch(sum(counts), counts[0], given.node_rank, program_of)


def _msrun(_original: Wrapper, given: Any) -> None:
    python = [] if given.task_script in ("python", "python3", "pytest") else ["python"]

    def program_of(variables: Mapping[str, str]) -> Program:
        return Program(
            [*python, given.task_script, *given.task_script_args],
            {
                "RANK_ID": variables["RANK"],
                "RANK_SIZE": variables["WORLD_SIZE"],
                "DEVICE_ID": variables["LOCAL_RANK"],
            },
        )

    per_node = min(given.local_worker_num, given.worker_num)
    _launch(given.worker_num, per_node, given.node_rank, program_of)


PATCHES = [
    Wrap(SAFETY, "torch.distributed.launcher.api:launch_agent", _torchrun),
    Wrap(SAFETY, "deepspeed.launcher.runner:main", _deepspeed),
    Wrap(SAFETY, "mindspore.parallel.cluster.run:run", _msrun),
]
