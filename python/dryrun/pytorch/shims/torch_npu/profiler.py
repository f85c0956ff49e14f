"""Lets a script that profiles itself run. Nothing is recorded: use `dryrun run --trace`."""

import enum
from typing import Any

import torch

from dryrun import runs

schedule = torch.profiler.schedule
ProfilerAction = torch.profiler.ProfilerAction
ProfilerActivity = enum.Enum("ProfilerActivity", "CPU NPU")
ProfilerLevel = enum.Enum("ProfilerLevel", "Level_none Level0 Level1 Level2")
ExportType = enum.Enum("ExportType", "Db Text")
AiCMetrics = enum.Enum(
    "AiCMetrics",
    """AiCoreNone ArithmeticUtilization L2Cache Memory MemoryAccess MemoryL0 MemoryUB
    PipeUtilization ResourceConflictRatio""",
)


def _ignore(*_: Any, **__: Any) -> None:
    pass


_ExperimentalConfig = tensorboard_trace_handler = _ignore


class profile:
    def __init__(self, **_: Any) -> None:
        runs.current().record_diversion("profiler", "torch_npu.profiler")

    def __enter__(self) -> "profile":
        return self

    __exit__ = start = stop = step = _ignore
    add_metadata = add_metadata_json = _ignore
    export_chrome_trace = export_memory_timeline = export_stacks = _ignore
