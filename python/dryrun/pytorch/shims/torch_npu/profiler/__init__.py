"""Lets a script that profiles itself run. Nothing is recorded: use `dryrun run --trace`."""

import enum
from typing import Any

import torch

from dryrun import runs
from dryrun.pytorch import unsimulated
from torch_npu.profiler import dynamic_profile as dynamic_profile

__getattr__ = unsimulated.other_names(__name__)

schedule = torch.profiler.schedule
ProfilerAction = torch.profiler.ProfilerAction
ProfilerActivity = enum.Enum("ProfilerActivity", "CPU NPU")
ProfilerLevel = enum.Enum("ProfilerLevel", "Level_none Level0 Level1 Level2")
ExportType = enum.Enum("ExportType", "Db Text")
HostSystem = enum.Enum("HostSystem", "CPU MEM DISK NETWORK OSRT NUMA")
AiCMetrics = enum.Enum(
    "AiCMetrics",
    """AiCoreNone ArithmeticUtilization L2Cache Memory MemoryAccess MemoryL0 MemoryUB
    PipeUtilization ResourceConflictRatio""",
)


def supported_activities() -> set[Any]:
    return set(ProfilerActivity)


def supported_ai_core_metrics() -> set[Any]:
    return set(AiCMetrics)


def supported_export_type() -> set[Any]:
    return set(ExportType)


def supported_profiler_level() -> set[Any]:
    return set(ProfilerLevel)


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
