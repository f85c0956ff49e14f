"""Starts dry runs: attaches the simulator, the frameworks and the integrations to the process."""

import atexit
import contextlib
import os
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from dryrun import LEVEL_VARIABLE, _core, files, integrations, patching, runs
from dryrun.cluster.membership import torchrun_variables
from dryrun.errors import RunAborted, SetupError, StepLimitReached
from dryrun.mindspore import attach as mindspore
from dryrun.pytorch import shimming
from dryrun.runs import Options, active, current

__all__ = ["Options", "Run", "active", "current", "run_until_exit", "simulate", "start"]

DEVICE_VARIABLE = "DRYRUN_DEVICE"
# Carries --compute to child processes: the limit on their values, as a size.
_COMPUTE_VARIABLE = "DRYRUN_COMPUTE_LIMIT"
# Set for child processes, which stay quiet unless they use a card themselves.
_PARENT_VARIABLE = "DRYRUN_PARENT"

_core.set_standard_library(sysconfig.get_path("stdlib"))
_core.add_framework_folder(f"{Path(__file__).parent}{os.sep}")
_core.add_framework_folder("<frozen ")


class Run(runs.Run):
    def start(self) -> None:
        start(self)


def start(run: runs.Run) -> None:
    outermost = run.begin()

    def attach_to_pytorch(_run: runs.Run, _torch: ModuleType) -> None:
        from dryrun.pytorch import attach, patches

        attach.attach(run, outermost)
        patches.apply(run, outermost)
        if outermost:
            integrations.start(run, integrations.over_pytorch())

    try:
        _set_variables(run)
        shimming.shim_torch_npu(run)
        # A run inside another keeps the outer one's protection.
        if outermost:
            files.protect(run)
            integrations.start(run, integrations.at_start())
            mindspore.attach(run)
        patching.apply(run, [patching.Hook(patching.SAFETY, "torch", attach_to_pytorch)])
    except BaseException:
        run.cleanup.close()
        raise


def _set_variables(run: runs.Run) -> None:
    if run.options.cards is not None and not run.cluster.is_supervised:
        per_node = max(run.profile.interconnect.cards_per_node, 1)
        variables = torchrun_variables(run.cluster.peers.rank, run.cluster.cards, per_node)
        for name, value in variables.items():
            run.set_variable(name, value)
    run.set_variable(LEVEL_VARIABLE, str(run.options.level))
    run.set_variable(DEVICE_VARIABLE, run.options.with_whole_paths().device)
    run.set_variable(_COMPUTE_VARIABLE, str(run.compute_limit or ""))
    run.set_variable(_PARENT_VARIABLE, str(os.getpid()))


@contextlib.contextmanager
def simulate(options: Options) -> Iterator[Run]:
    run = Run(options)
    if len(run.cluster.chosen) > 1:
        raise ValueError("one process simulates one rank; use `dryrun run` for several")
    try:
        start(run)
        yield run
    except BaseException as error:
        run.finish(error)
        if isinstance(error, RunAborted):
            raise SetupError(str(error)) from None
        if not isinstance(error, StepLimitReached):
            raise
    run.finish()


def run_until_exit(level: int) -> None:
    if active():
        return
    is_child = _PARENT_VARIABLE in os.environ
    device = os.environ.get(DEVICE_VARIABLE) or Options.device
    limit = os.environ.get(_COMPUTE_VARIABLE) or None
    run = Run(Options(device=device, level=level, compute=bool(limit), compute_limit=limit))
    start(run)

    def report() -> None:
        used = run.simulator.progress()[2] > 0
        # An interactive session keeps the last error that it survived.
        error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        final = run.finish(error)
        if run.in_own_process and (used or not is_child):
            # Judged as a job, a process that used no card does not fit.
            verdict = final if used else _core.merge_processes([(final, "python", 0, 0)], "")
            sys.stderr.write(_core.render_text(verdict))

    atexit.register(report)
