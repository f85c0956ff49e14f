"""`dryrun plan --cards`."""

import importlib.util
import math
import re
import sys
from typing import Any

import click

from dryrun import _core, session
from dryrun.errors import SetupError
from dryrun.planning import model
from dryrun.planning.layouts import Job
from dryrun.planning.search import Search
from dryrun.reports import columns, layouts
from dryrun.reports.outputs import Outputs

_USUAL_LENGTH = 2048
_SEQUENCES_PER_CARD = 4
_FITS_SHOWN = 10
_MISSES_SHOWN = 3
_UNITS = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}


def parse_tokens(_context: object, _option: object, text: str | None) -> float | None:
    if text is None:
        return None
    found = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d+)?) ?([kmbgt]?)", re.sub("[,_]", "", text.lower()))
    count = float(found[1]) * _UNITS[found[2]] if found else 0
    if not 0 < count < math.inf:
        raise click.BadParameter(f"{text!r} is no count such as 300B, 1.5T or 2e12")
    return count


def plan(
    name: str,
    cards: int,
    global_batch: int | None,
    length: int | None,
    tokens: float | None,
    options: session.Options,
    outputs: Outputs,
) -> int:
    if importlib.util.find_spec("torch") is None:
        raise SetupError("plan needs the torch package; install it")
    sizes = model.read(name)
    length = length or min(_USUAL_LENGTH, sizes.longest)
    job = Job(sizes, cards, global_batch or _SEQUENCES_PER_CARD * cards, length)
    search = Search(job, options)
    click.echo(
        f"{sizes.parameters / 1e9:.2f} billion parameters on {cards} x {search.profile.name}: "
        f"{job.global_batch} sequences of {length} tokens a step, in bfloat16 with AdamW."
    )
    if length > sizes.longest:
        click.echo(f"Warning: the model is configured for at most {sizes.longest} tokens.")
    # The patches are made once, by the outer run.
    with (
        session.simulate(options),
        click.progressbar(search, label="Trying layouts", show_pos=True, file=sys.stderr) as bar,
    ):
        trials = list(bar)
    report = search.report(trials, tokens)
    click.echo(_render(report, search, len(trials)))
    outputs.write_files(report.SerializeToString())
    return 0 if report.fits else 3


def _render(report: Any, search: Search, runs: int) -> str:
    headings, *rows = layouts.rows(report)
    fitting = sum(row.fits for row in report.layouts)
    rows = [headings, *rows[:fitting][:_FITS_SHOWN], *rows[fitting:][:_MISSES_SHOWN]]
    lines = ["", *columns.align(rows), "", layouts.LEGEND]
    lines.append(
        f"Of {len(search.layouts)} layouts, arithmetic left {runs} to dry-run. A fit leaves "
        f"{_core.format_bytes(search.margin)} of the card's "
        f"{_core.format_bytes(report.ranks[0].capacity_bytes)} free."
    )
    if search.is_cut_short:
        lines.append("The search stopped at its limit, and an untried layout may be faster.")
    lines.append(f"Times are estimates. {search.profile.performance.error}")
    if search.layouts[0].job.model.experts:
        lines.append(
            "All experts are taken to get the same load. A real router needs more of both."
        )
    if not fitting:
        return "\n".join([*lines, "", "No layout fits. Use more cards or shorter sequences."])
    best = report.layouts[0]
    lines += ["", "Megatron's flags for the first:", f"  {best.flags}"]
    needs = "unset " if best.zero_stage > 1 else "export "
    needs += "CUDA_DEVICE_MAX_CONNECTIONS" + ("" if best.zero_stage > 1 else "=1")
    return "\n".join([*lines, f"They need `{needs}`."])
