"""A virtual Ascend NPU: learn a job's memory, compilations and failures with no card.

`mock` stays in production code, so importing this package loads no framework and nothing native
unless MS_SIMULATION_LEVEL asks for a dry run.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # `typing` alone would take most of the import's time
if TYPE_CHECKING:
    from contextlib import AbstractContextManager
    from typing import Any

    from dryrun.migration import (
        apply_attention_fallback,
        attention_fallback,
        prepare_for_inference,
        restore_attention_fallback,
        use_npu,
    )
    from dryrun.runs import Run

__all__ = [
    "apply_attention_fallback",
    "attention_fallback",
    "mock",
    "prepare_for_inference",
    "restore_attention_fallback",
    "set_simulation",
    "simulate",
    "step",
    "use_npu",
]

LEVEL_VARIABLE = "MS_SIMULATION_LEVEL"
# Names the folder of the job that this process belongs to.
JOB_VARIABLE = "DRYRUN_JOB"
# MindSpore runs these levels on a real card.
REAL_CARD_LEVELS = ("2", "3")


# Modules that have moved since the first release keep their names here.
__path__.append(f"{__file__.rpartition(os.sep)[0]}{os.sep}_released")


def mock(value: Any, *args: Any) -> Any:
    """Returns `value` in a dry run, and otherwise what `args` give.

    `mock(True, (a > 0.5).any)` calls a lone callable, `mock(True, a[0, 0] > 0.5)` returns a lone
    value, and `mock(3, f, x, y)` returns `f(x, y)`. In a dry run nothing is called.
    """
    if os.environ.get(LEVEL_VARIABLE):
        return value
    if not args:
        raise TypeError(
            "mock needs the real value, or a callable that gives it, after the mock one"
        )
    first, *rest = args
    return first(*rest) if rest or callable(first) else first


def step() -> None:
    """Marks the end of a step, for --steps, the step time and the check for growth.

    From the first mark on, only marks count. Outside a dry run it does nothing.
    """
    runs = sys.modules.get("dryrun.runs")
    if runs is not None and runs.active():
        from dryrun import steps

        steps.mark_step()


def set_simulation() -> None:
    """Starts a dry run that lasts, and reports, until the process ends.

    DRYRUN_DEVICE chooses the card. Calling it again changes nothing.
    """
    from dryrun import session

    session.run_until_exit(level=1)
    os.environ[LEVEL_VARIABLE] = "1"


def simulate(
    device: str | os.PathLike[str] = "910b3", **options: Any
) -> AbstractContextManager[Run]:
    """A dry run on a fresh card for the length of a `with` block. Then read `run.report`.

    The options are those of `dryrun run`: oom, budget, margin, steps, strict, max_compilations,
    transfer, stack, unsupported, fail_on_findings, compute, compute_limit, allow_uploads, and
    overlays and allow_writes, which are lists of paths.
    """
    from dryrun import session

    return session.simulate(session.Options(device=os.fspath(device), **options))


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'dryrun' has no attribute '{name}'")
    from dryrun import migration

    return getattr(migration, name)


def _is_command() -> bool:
    """The command starts its own runs, with the options it was given."""
    is_module = sys.argv[0] == "-m" and sys.orig_argv[-len(sys.argv) :][0] == "dryrun"
    return is_module or sys.argv[0].endswith(f"{os.sep}dryrun")


def _attach_if_asked() -> None:
    level = os.environ.get(LEVEL_VARIABLE)
    if _is_command():
        return
    if os.environ.get(JOB_VARIABLE):
        from dryrun.job import process

        process.attach()
    elif level and level not in REAL_CARD_LEVELS:
        from dryrun import session

        session.run_until_exit(level=0 if level == "0" else 1)


_attach_if_asked()
