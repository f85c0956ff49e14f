"""Orders the layouts by arithmetic, and dry-runs them from the top until no better one is left."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from dryrun import messages, session
from dryrun.errors import SetupError
from dryrun.planning import arithmetic
from dryrun.planning.layouts import Job, Layout, every_layout

_FITS_WANTED = 8
_MOST_RUNS = 32
# Arithmetic may overrate a layout's time by this much more than it has any other's so far.
_DOUBT = 0.97
_USUAL_MARGIN = 0.05


@dataclasses.dataclass(frozen=True)
class Trial:
    layout: Layout
    seconds: float
    # Of the stage that needs most.
    report: Any

    @property
    def need(self) -> int:
        return _need(self.report)


def _need(report: Any) -> int:
    return int(report.ranks[0].peak_reserved_bytes + report.ranks[0].outside_allocator_bytes)


def dry_run(layout: Layout, options: session.Options) -> Trial:
    """Runs the first stage and the last. Those between need less than the first."""
    times, reports = [], []
    for number in sorted({0, layout.pipeline - 1}):
        rank = str(number * layout.stage_cards)
        place = dataclasses.replace(options, cards=layout.job.cards, ranks=rank, announces=False)
        with session.simulate(place) as run:
            from dryrun.planning.stage import Stage

            # PyTorch's flight recorder would warn each time that this process is another rank.
            run.set_variable("TORCH_FR_BUFFER_SIZE", "0")
            times.append(Stage(layout, number).step())
        report = run.report
        report.ranks[0].stands_for = f"{rank}-{(number + 1) * layout.stage_cards - 1}"
        reports.append(report)
    seconds = layout.step_seconds(times[0][0], times[-1][0], max(update for _, update in times))
    return Trial(layout, seconds, max(reports, key=lambda each: (not each.fits, _need(each))))


class Search:
    """Iterate for the trials as they run."""

    def __init__(self, job: Job, options: session.Options) -> None:
        idle = self._idle = session.Run(options)
        self.profile = idle.profile
        if not (self.profile.bfloat16 and self.profile.fused_attention):
            raise SetupError(f"--cards plans for bfloat16, which the {self.profile.name} lacks")
        capacity = idle.report.ranks[0].capacity_bytes
        if options.margin is None:
            options = dataclasses.replace(options, margin=int(_USUAL_MARGIN * capacity))
        self.options = options
        self.margin = session.Run(options).report.margin_bytes
        self._room = capacity - self.margin
        self.layouts = list(every_layout(job, max(self.profile.interconnect.cards_per_node, 1)))
        if not self.layouts:
            raise SetupError(
                f"no layout on {job.cards} cards divides a global batch of {job.global_batch}; "
                f"any multiple of {job.cards} will do"
            )
        # Set if the limit on runs ended the search.
        self.is_cut_short = False

    def __iter__(self) -> Iterator[Trial]:
        estimates = {
            layout: arithmetic.step_seconds(layout, self._idle)
            for layout in self.layouts
            if arithmetic.least_bytes(layout) <= self._room
        }
        trials: list[Trial] = []
        waiting = sorted(estimates, key=estimates.__getitem__)
        while layout := self._next_to_try(waiting, trials):
            fitting = [trial.seconds for trial in trials if trial.report.fits]
            ratio = min((trial.seconds / estimates[trial.layout] for trial in trials), default=0)
            may_win = _DOUBT * ratio * estimates[layout] < min(fitting, default=math.inf)
            if len(trials) == _MOST_RUNS or (len(fitting) >= _FITS_WANTED and not may_win):
                self.is_cut_short = may_win
                break
            trials.append(dry_run(layout, self.options))
            yield trials[-1]
        if not any(trial.report.fits for trial in trials):
            smallest = min(self.layouts, key=arithmetic.least_bytes)
            if smallest not in (trial.layout for trial in trials):
                yield dry_run(smallest, self.options)

    def _next_to_try(self, waiting: list[Layout], trials: list[Trial]) -> Layout | None:
        """One that is passed over may come up later, when a run has needed less beyond its sum."""
        excess = min((t.need - arithmetic.least_bytes(t.layout) for t in trials), default=0)
        for index, layout in enumerate(waiting):
            if arithmetic.least_bytes(layout) + excess / 2 <= self._room:
                return waiting.pop(index)
        return None

    def report(self, trials: list[Trial], tokens: float | None) -> Any:
        """That of the best trial's worst stage, with all trials as its layouts."""
        ranked = sorted(
            trials, key=lambda t: (0, t.seconds, t.need) if t.report.fits else (1, 0, t.need)
        )
        report = messages.Report()
        report.CopyFrom(ranked[0].report)
        # One step is enough here, because the optimizer has its state from the start.
        for note in [note for note in report.typed_notes if note.code == "few_steps"]:
            report.notes[:] = [line for line in report.notes if not line.endswith(note.text)]
            report.typed_notes.remove(note)
        for trial in ranked:
            self._describe(trial, tokens, report.layouts.add())
        report.throughput.CopyFrom(report.layouts[0].throughput)
        return report

    def _describe(self, trial: Trial, tokens: float | None, row: Any) -> None:
        layout, job = trial.layout, trial.layout.job
        row.data_parallel, row.tensor_parallel = layout.data, layout.tensor
        row.pipeline_parallel, row.expert_parallel = layout.pipeline, layout.expert
        row.zero_stage, row.micro_batch = layout.zero_stage, layout.micro_batch
        row.recomputes, row.fits, row.need_bytes = layout.recomputes, trial.report.fits, trial.need
        row.flags = layout.flags(self.profile.device_type == "npu")
        speed = row.throughput
        speed.step_seconds, speed.tokens_per_step = trial.seconds, job.global_batch * job.length
        speed.tokens_per_second = speed.tokens_per_step / trial.seconds
        peak = job.cards * self.profile.performance.half_tflops * 1e12
        speed.mfu = speed.tokens_per_second * job.model.flops_per_token(job.length) / peak
        row.days = (tokens or 0) / speed.tokens_per_second / 86400
