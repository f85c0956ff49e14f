"""`dryrun run`."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import click

from dryrun import LEVEL_VARIABLE, REAL_CARD_LEVELS, _core, session
from dryrun.errors import SetupError
from dryrun.job import forks, keeper, supervisor
from dryrun.job.program import Program
from dryrun.reports.outputs import Outputs
from dryrun.serving import load

json_option = click.option(
    "--json", "json_path", metavar="FILE", type=Path, help="Also write the report as JSON."
)


stack_option = click.option(
    "--stack",
    metavar="NAME",
    help="The releases of CANN and torch_npu, such as cann-8.5. Default: those of your PyTorch.",
)
overlay_option = click.option(
    "--overlay",
    "overlays",
    multiple=True,
    metavar="FILE",
    help="A profile file to lay over the card, as from `dryrun calibrate`. It can be repeated.",
)


def parse_steps(context: click.Context, option: click.Parameter, text: str | None) -> Any:
    if text is None or text.strip().lower() == "auto":
        return text and "auto"
    return click.IntRange(min=1)(text, option, context)


def _check_load(_context: object, _option: object, text: str | None) -> str | None:
    try:
        load.parse(text or "")
    except ValueError as error:
        raise click.BadParameter(str(error)) from error
    return text


load_option = click.option(
    "--load",
    callback=_check_load,
    metavar="LIST",
    help=f"Requests for a serving engine, as in {load.EXAMPLE} or concurrency=32.",
)


class _RunCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # As with `python -m`, everything after the module's name is the module's.
        takes_value = {
            name
            for option in self.params
            if isinstance(option, click.Option) and not option.is_flag
            for name in option.opts
        }
        index = 0
        while index < len(args) and args[index][:1] == "-" and args[index] not in ("-m", "--"):
            index += 2 if args[index] in takes_value else 1
        if args[index : index + 1] == ["-m"] and len(args) > index + 1:
            args = [*args[: index + 2], "--", *args[index + 2 :]]
        return super().parse_args(ctx, args)


@click.command(cls=_RunCommand, context_settings={"allow_interspersed_args": False})
@click.option(
    "--device",
    default=session.Options.device,
    envvar=session.DEVICE_VARIABLE,
    show_default=True,
    metavar="NAME|FILE",
    help="A card from `dryrun devices`, or a profile file.",
)
@stack_option
@overlay_option
@click.option("--cards", type=int, metavar="N", help="Run as torchrun would on N cards.")
@click.option(
    "--ranks",
    metavar="LIST",
    help="Ranks to simulate: 0,8-11. Default: one of each group that does the same work.",
)
@click.option(
    "--steps",
    callback=parse_steps,
    metavar="N|auto",
    help="Stop after N steps, or once memory has settled.",
)
@load_option
@click.option(
    "--oom",
    type=click.Choice(["report", "raise"]),
    default="report",
    show_default=True,
    help="Note the first failure and go on to show the full need, or raise where the card would.",
)
@click.option(
    "--unsupported",
    type=click.Choice(["raise", "report"]),
    default="raise",
    show_default=True,
    help="Raise where the card refuses an operator, or go on and list every refusal.",
)
@click.option("--fail-on-findings", is_flag=True, help="Fail on any portability finding.")
@click.option("--budget", metavar="SIZE", help="Fail when peak reserved memory is above SIZE.")
@click.option("--margin", metavar="SIZE", help="Fail when less than SIZE of the card is left.")
@click.option("--strict", is_flag=True, help="Fail on any guessed value.")
@click.option(
    "--max-compilations",
    type=click.IntRange(0, 2**62),
    metavar="N",
    help="Fail above N compilations.",
)
@click.option("--compute", is_flag=True, help="Give every tensor real values, from the CPU.")
@click.option(
    "--compute-limit",
    metavar="SIZE",
    help="Host memory for each process's values. Default: the ranks share half the host's.",
)
@click.option("--transfer", is_flag=True, help="Move a CUDA script to the NPU.")
@click.option("--allow-uploads", is_flag=True, help="Leave Hub pushes and experiment trackers on.")
@click.option(
    "--allow-writes",
    multiple=True,
    metavar="PATH",
    help="Let the job really change the existing files there. It can be repeated.",
)
@json_option
@click.option(
    "--snapshot", metavar="FILE", type=Path, help="Write a file for PyTorch's memory viewer."
)
@click.option(
    "--events", metavar="FILE", type=Path, help="Stream allocator events to a protobuf trace."
)
@click.option("--html", metavar="FILE", type=Path, help="Write the report as one offline page.")
@click.option(
    "--trace", metavar="FILE", type=Path, help="Write estimated kernel times for Perfetto."
)
@click.option("-m", "module", metavar="MODULE", help="Run a module in place of a script.")
@click.argument(
    "arguments", nargs=-1, type=click.UNPROCESSED, metavar="[--] (SCRIPT | COMMAND) [ARGS]..."
)
def run(
    module: str | None,
    arguments: tuple[str, ...],
    json_path: Path | None,
    snapshot: Path | None,
    events: Path | None,
    html: Path | None,
    trace: Path | None,
    **options: Any,
) -> int:
    """Run a Python script, or any command and every process that it starts, on virtual cards."""
    program = Program.find(module, arguments)
    chosen = _checked_options(options, program)
    outputs = Outputs.checked(
        json_path,
        snapshot,
        events,
        html,
        trace,
        inputs=[*program.files, chosen.device, *options["overlays"]],
    )
    # Should the job's keeper be killed, its processes become this one's.
    forks.adopt_orphans()
    try:
        result = supervisor.run(supervisor.Job(program, chosen, outputs))
    finally:
        keeper.kill_descendants()
    report = result.report
    if (level := os.environ.get(LEVEL_VARIABLE)) in REAL_CARD_LEVELS:
        note = f"{LEVEL_VARIABLE}={level} means a run on a real card; it is treated as level 1."
        report = _core.with_note(report, "simulation_level", note, warning=False)
    return outputs.deliver(report, result.errors)


def _checked_options(given: dict[str, Any], program: Program) -> session.Options:
    options = session.Options(level=0 if os.environ.get(LEVEL_VARIABLE) == "0" else 1, **given)
    if options.compute_limit is not None and not options.compute:
        raise SetupError("--compute-limit needs --compute")
    # A launcher will say how many cards there are.
    is_script = program.python_arguments[:1] not in ((), ["-m"])
    cards = _core.MAX_CARDS if options.cards is None and not is_script else options.cards
    try:
        session.Run(dataclasses.replace(options, cards=cards)).simulator.check_allocator_settings()
    except ValueError as error:
        raise SetupError(str(error)) from error
    return options
