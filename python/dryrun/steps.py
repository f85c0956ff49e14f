"""Counts training steps, and ends the program after --steps of them."""

import weakref

from dryrun import runs
from dryrun.errors import StepLimitReached

# For each run, the training step in which each optimizer last ran.
_last_steps: "weakref.WeakKeyDictionary[runs.Run, dict[int, int]]" = weakref.WeakKeyDictionary()


def count_step(optimizer: object) -> None:
    """A training step begins whenever an optimizer runs again, so several can share one."""
    run = runs.current()
    last_steps = _last_steps.setdefault(run, {})
    step = run.simulator.progress()[0]
    if step == 0 or last_steps.get(id(optimizer)) == step:
        _stop_if_done(run, step)
        run.simulator.complete_step()
        step += 1
    last_steps[id(optimizer)] = step
    if step - 1 not in last_steps.values():
        _stop_if_done(run, step)


def _stop_if_done(run: runs.Run, steps: int) -> None:
    if run.options.steps is not None and steps >= run.options.steps:
        run.on_step_limit()
        raise StepLimitReached
