"""Counts steps, and ends the program after --steps of them or once its memory has settled.

A step ends at `dryrun.step()` if the program calls it, and otherwise at an optimizer's step. In a
program that does not train, each call of the model is a step.
"""

import dataclasses
import re
import sys
import weakref
from types import CodeType, FrameType
from typing import NoReturn

from dryrun import _core, messages, runs
from dryrun.errors import StepLimitReached

_TRAINING_WORDS = {"backward", "optim", "optimizer", "optimizers", "train", "trainer", "fit"}


@dataclasses.dataclass
class _Count:
    # By id, the step in which each optimizer, or else each model, last ran.
    last_steps: dict[int, int] = dataclasses.field(default_factory=dict)
    marked: bool = False
    # Whether calls of a model still count.
    infers: bool = True
    # Where each optimizer that has yet to step was made.
    idle_optimizers: "weakref.WeakKeyDictionary[object, str]" = dataclasses.field(
        default_factory=weakref.WeakKeyDictionary
    )
    # The same, and the step, of each that has stepped once. Its passes have yet to meet its state.
    new_optimizers: "weakref.WeakKeyDictionary[object, tuple[str, int]]" = dataclasses.field(
        default_factory=weakref.WeakKeyDictionary
    )
    # Whether the last call of a model continued a KV cache.
    generates: bool = False
    may_train_later: bool = False


_counts: "weakref.WeakKeyDictionary[runs.Run, _Count]" = weakref.WeakKeyDictionary()


def count_only_marked() -> None:
    run, count = _current()
    if not count.marked:
        count.marked, count.infers = True, False
        run.simulator.restart_steps()


def mark_step() -> None:
    count_only_marked()
    run, count = _current()
    run.simulator.complete_step(messages.Report.MARKED_STEP)
    if _is_done(run):
        _stop(run, count)


def optimizer_made(optimizer: object) -> None:
    run, count = _current()
    _stop_inferring(run, count)
    if type(optimizer).__hash__ is object.__hash__:
        count.idle_optimizers[optimizer] = _core.current_location()


def optimizer_used(optimizer: object) -> None:
    """One training step may call this several times, as for each group of parameters."""
    if type(optimizer).__hash__ is not object.__hash__:
        return
    run, count = _current()
    step = run.simulator.progress()[0]
    if optimizer in count.idle_optimizers:
        count.new_optimizers[optimizer] = count.idle_optimizers.pop(optimizer), step
    elif count.new_optimizers.get(optimizer, ("", step))[1] != step:
        del count.new_optimizers[optimizer]


def count_step(optimizer: object) -> None:
    """A training step begins whenever an optimizer runs again, so several can share one.

    With optimizers A and B, the order A B A B is two steps, and --steps 2 stops after the last B.
    """
    run, count = _current()
    _stop_inferring(run, count)
    if count.marked:
        return
    if _begins_step(run, count, optimizer):
        if _is_done(run):
            _stop(run, count)
        run.simulator.complete_step()
    step = count.last_steps[id(optimizer)] = run.simulator.progress()[0]
    if step - 1 not in count.last_steps.values() and _is_done(run):
        _stop(run, count)


def before_call(model: object) -> None:
    """Inference stops only when it is about to begin one step too many."""
    run, count = _current()
    if not (count.infers and _is_done(run) and _begins_step(run, count, model)):
        return
    if count.may_train_later or not run.options.stops_inference:
        return
    count.may_train_later = _speaks_of_training(sys._getframe())
    if count.may_train_later:
        return
    if count.generates:
        run.warn(
            "generation_cut_short",
            "--steps stopped generation while its KV cache was still growing, so the whole "
            "sequence needs more. Run without --steps to see how much.",
        )
    _stop(run, count)


def after_call(model: object, generates: bool) -> None:
    run, count = _current()
    if not count.infers:
        return
    count.generates = generates
    # The simulator itself takes these steps back, and counts no more, once backward has run.
    if _begins_step(run, count, model):
        kind = messages.Report.GENERATED_TOKEN if generates else messages.Report.FORWARD_CALL
        run.simulator.complete_step(kind)
    count.last_steps[id(model)] = run.simulator.progress()[0]


def _current() -> tuple[runs.Run, _Count]:
    run = runs.current()
    if run not in _counts:
        _counts[run] = _Count()
    return run, _counts[run]


def _stop_inferring(run: runs.Run, count: _Count) -> None:
    if count.infers and count.last_steps:
        count.last_steps.clear()
        run.simulator.restart_steps()
    count.infers = False


def _begins_step(run: runs.Run, count: _Count, owner: object) -> bool:
    return run.simulator.progress()[0] in (0, count.last_steps.get(id(owner)))


def _is_done(run: runs.Run) -> bool:
    limit = run.options.steps
    if isinstance(limit, str):
        if _has_settled(run):
            return True
        limit = run.options.most_steps
    return limit is not None and run.simulator.progress()[0] >= limit


def _rank_has_settled(run: runs.Run) -> bool:
    # An optimizer that has not stepped twice shows that other kinds of step are to come.
    count = _counts[run]
    return run.simulator.has_settled() and not (count.idle_optimizers or count.new_optimizers)


def _has_settled(run: runs.Run) -> bool:
    has_settled = _rank_has_settled(run)
    peers, step = run.cluster.peers, run.simulator.progress()[0]
    if len(peers.simulated) == 1:
        return has_settled
    # Ranks must stop together, so they go by the step before, which all of them have ended.
    stem = f"settled-{run.cluster.name}"
    if has_settled:
        (run.scratch / f"{stem}-{peers.rank}-{step}").touch()
    return all((run.scratch / f"{stem}-{rank}-{step - 1}").exists() for rank in peers.simulated)


def _stop(run: runs.Run, count: _Count) -> NoReturn:
    if run.options.steps == "auto" and _has_settled(run):
        _explain_settling(run, count)
    for location in count.idle_optimizers.values():
        run.warn(
            "idle_optimizer",
            f"the optimizer made at {location} had not stepped when --steps ended the run, so its "
            "state and its passes are not counted.",
        )
    for location, step in count.new_optimizers.values():
        if run.simulator.progress()[0] > max(step, 1):
            run.warn(
                "new_optimizer",
                f"the optimizer made at {location} had stepped only once when --steps ended the "
                "run, so its passes are not counted beside its state.",
            )
    run.on_step_limit()
    raise StepLimitReached


def _explain_settling(run: runs.Run, count: _Count) -> None:
    if not _rank_has_settled(run):
        run.warn(
            "unsettled",
            "the ranks had agreed that memory had settled, and then their last step differed. "
            "Later steps may need more; give --steps a number.",
        )
        return
    run.note(
        "settled",
        "Memory had settled: the last steps made the same requests, and the allocator was "
        "back in an earlier state. More such steps need no more, but a later phase may.",
    )
    if count.infers:
        run.warn(
            "inference_cut_short",
            "--steps auto ended inference at a repeated call of a model. A later stage, such as "
            "a decoder, did not run. Run without --steps to count it.",
        )


def _speaks_of_training(frame: FrameType | None) -> bool:
    """Evaluation before an optimizer exists looks like inference. Only the code around it tells.

    A wrong yes is harmless: the program runs to its end.
    """
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in ("dryrun", "torch") and _TRAINING_WORDS & _words_in(frame.f_code):
            return True
        frame = frame.f_back
    return False


def _words_in(code: CodeType) -> set[str]:
    """Of the names that it, or any function inside it, uses."""
    names = " ".join(code.co_names)
    words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+", names)}
    return words.union(*(_words_in(each) for each in code.co_consts if isinstance(each, CodeType)))
