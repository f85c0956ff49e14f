"""`dryrun fit`."""

import re
from pathlib import Path
from typing import Any

import click

from dryrun import _core, messages, session
from dryrun.commands.run import parse_steps
from dryrun.errors import SetupError
from dryrun.job import environment
from dryrun.job.program import Program
from dryrun.reports.outputs import Outputs
from dryrun.search import limit, table

_LARGEST_VALUE = 2**31 - 1
_MOST_STEPS = 8
_OWN_OPTIONS = [
    click.Option(
        ["--vary"],
        required=True,
        metavar="NAME=LOW..HIGH",
        help="Each value replaces {NAME} in ARGS and variables. The name `cards` sets --cards.",
    ),
    click.Option(
        ["--device", "devices"],
        multiple=True,
        envvar=session.DEVICE_VARIABLE,
        default=[session.Options.device],
        show_default=True,
        metavar="NAME|FILE",
        help="Repeat it to compare cards. Output files describe the first.",
    ),
    click.Option(
        ["--steps"],
        callback=parse_steps,
        metavar="N|auto",
        help=f"Stop each probe after N steps. Default: auto, up to {_MOST_STEPS}. Inference runs "
        "to its end.",
    ),
    click.Option(["--fresh"], is_flag=True, help="Let each probe do its own imports. Slower."),
]


def command(run: click.Command) -> click.Command:
    """Takes the rest of its options, and the way to parse them, from `run`."""
    return type(run)(
        "fit",
        params=[*_OWN_OPTIONS, *(p for p in run.params if p.name not in ("device", "steps"))],
        context_settings=run.context_settings,
        callback=_fit,
        help="""Find the largest value, or the fewest cards, that fits.

        Example: dryrun fit --vary batch=1..512 train.py --batch {batch}
        """,
    )


def _parse_range(text: str) -> tuple[str, range]:
    match = re.fullmatch(r"\s*([\w-]+)\s*=\s*([0-9]{1,20})\s*\.\.\s*([0-9]{1,20})\s*", text)
    if match is None:
        raise SetupError(f"--vary takes NAME=LOW..HIGH, such as batch=1..512, not '{text}'")
    low, high = int(match[2]), int(match[3])
    if not 1 <= low <= high <= _LARGEST_VALUE:
        raise SetupError(f"--vary needs 1 <= LOW <= HIGH <= {_LARGEST_VALUE}, not {low}..{high}")
    return match[1], range(low, high + 1)


def _fit(
    vary: str,
    devices: tuple[str, ...],
    fresh: bool,
    module: str | None,
    arguments: tuple[str, ...],
    **options: Any,
) -> int:
    name, values = _parse_range(vary)
    program = Program.find(module, arguments)
    if name != limit.CARDS and not program.mentions(f"{{{name}}}"):
        raise SetupError(f"put {{{name}}} among the program's arguments, or in a variable")
    if name == limit.CARDS and options["cards"] is not None:
        raise SetupError("--cards cannot be both given and varied")
    if options["steps"] is None:
        options |= {"steps": "auto", "most_steps": _MOST_STEPS, "stops_inference": False}
    paths: list[Path | None] = [
        options.pop(output) for output in ("json_path", "snapshot", "events", "html", "trace")
    ]
    outputs = Outputs.checked(*paths, inputs=[*program.files, *devices])
    # Libraries may read a variable as they load, and forks need the library that keeps them in.
    shares = not (fresh or program.with_value(f"{{{name}}}", "").variables)
    shares &= bool(program.python_arguments) and environment.is_preloaded()
    work = limit.Question(program, session.Options(**options), name, values, share_imports=shares)
    answers = limit.search(work, devices, outputs)
    status = limit.exit_status(answers)
    shown = _core.render_text(answers[0].report).rstrip()
    if status == 1 and messages.Report.FromString(answers[0].report).error:
        shown = answers[0].output
    click.echo(f"\n{shown}\n\n{table.render(answers)}", err=True)
    return status
