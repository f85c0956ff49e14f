"""The `dryrun` command."""

import os
import sys
from pathlib import Path
from typing import Any

import click

from dryrun import LEVEL_VARIABLE, REAL_CARD_LEVELS, _core, messages, session
from dryrun.commands import diff, doctor, fit, plan
from dryrun.errors import SetupError
from dryrun.job import runner
from dryrun.reports import snapshots
from dryrun.reports.outputs import Outputs, check_writable

_BAD_USAGE = 2

_json_option = click.option(
    "--json", "json_path", metavar="FILE", type=Path, help="Also write the report as JSON."
)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="npu-dryrun")
def dryrun() -> None:
    """Learn a job's memory, compilations and failures on a virtual card.

    Exit status: 0 fits; 1 the program failed; 2 bad usage or input; 3 out of memory, or a limit
    was passed.
    """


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
        while index < len(args) and args[index].startswith("-") and args[index] != "-m":
            index += 2 if args[index] in takes_value else 1
        if args[index : index + 1] == ["-m"] and len(args) > index + 1:
            args = [*args[: index + 2], "--", *args[index + 2 :]]
        return super().parse_args(ctx, args)


@dryrun.command(cls=_RunCommand, context_settings={"allow_interspersed_args": False})
@click.option(
    "--device",
    default=session.Options.device,
    envvar=session.DEVICE_VARIABLE,
    show_default=True,
    metavar="NAME|FILE",
    help="A card from `dryrun devices`, or a profile file.",
)
@click.option("--cards", type=int, metavar="N", help="Run as torchrun would on N cards.")
@click.option(
    "--ranks", metavar="LIST", help="Ranks to simulate: 0,8-11. Default: those that differ."
)
@click.option(
    "--steps", type=click.IntRange(min=1), metavar="N", help="Stop after N optimizer steps."
)
@click.option(
    "--oom",
    type=click.Choice(["report", "raise"]),
    default="report",
    show_default=True,
    help="Note the first failure and go on to show the full need, or raise where the card would.",
)
@click.option("--budget", metavar="SIZE", help="Fail when peak reserved memory is above SIZE.")
@click.option("--strict", is_flag=True, help="Fail on any guessed value.")
@click.option(
    "--max-compilations",
    type=click.IntRange(0, 2**62),
    metavar="N",
    help="Fail above N compilations.",
)
@click.option("--transfer", is_flag=True, help="Move a CUDA script to the NPU.")
@click.option("--allow-uploads", is_flag=True, help="Leave Hub pushes and experiment trackers on.")
@_json_option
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
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="SCRIPT [ARGS]...")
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
    """Run a Python program on a virtual card."""
    level = os.environ.get(LEVEL_VARIABLE)
    try:
        program = runner.Program.find(module, arguments)
        dry_run = session.Run(session.Options(level=0 if level == "0" else 1, **options))
        dry_run.simulator.check_allocator_settings()
    except ValueError as error:
        raise SetupError(str(error)) from error
    outputs = Outputs.checked(
        json_path, snapshot, events, html, trace, inputs=[program.target, options["device"]]
    )
    if level in REAL_CARD_LEVELS:
        note = f"{LEVEL_VARIABLE}={level} means a run on a real card; it is treated as level 1."
        dry_run.note("simulation_level", note)
    return runner.execute(program, dry_run, outputs)


@dryrun.command()
@click.argument("snapshot", type=Path)
@click.option("--device", metavar="NAME|FILE", help="Default: a card of the recorded kind.")
@click.option(
    "--alloc-conf", metavar="CONF", help="Allocator settings. Default: the recorded ones."
)
@_json_option
def replay(
    snapshot: Path, device: str | None, alloc_conf: str | None, json_path: Path | None
) -> int:
    """Replay a real card's memory snapshot under other settings."""
    check_writable(json_path, inputs=[str(snapshot)])
    try:
        recording, recorded_settings = snapshots.read(snapshot)
        report = _core.replay(recording, device, alloc_conf, recorded_settings)
    except ValueError as error:
        raise SetupError(str(error)) from error
    return Outputs(json=json_path).deliver(report)


@dryrun.command()
@click.argument("name", required=False)
def devices(name: str | None) -> None:
    """List the built-in cards, or print one card's whole profile."""
    if name is not None:
        try:
            click.echo(session.Run(session.Options(device=name)).profile, nl=False)
        except ValueError as error:
            raise SetupError(str(error)) from error
        return
    row = "{:<17}{:<26}{:>11}  {:<6}{:<17}{}".format
    click.echo(row("NAME", "PRODUCT", "MEMORY", "BF16", "FUSED ATTENTION", "JIT COMPILE"))
    for card in map(messages.Profile.FromString, _core.built_in_profiles()):
        traits = (
            "yes" if has else "no"
            for has in (card.bfloat16, card.fused_attention, card.jit_compile)
        )
        memory = _core.format_bytes(_core.parse_bytes(card.memory))
        click.echo(row(card.name, card.product_name, memory, *traits))


dryrun.add_command(fit.command(run))
dryrun.add_command(plan.plan)
dryrun.add_command(diff.diff)
dryrun.add_command(doctor.doctor)


def main() -> None:
    try:
        sys.exit(dryrun.main(prog_name="dryrun", standalone_mode=False))
    except click.ClickException as error:
        message = error.format_message()
    except SetupError as error:
        message = str(error)
    except click.Abort:
        sys.exit(1)
    click.echo(message if message.startswith("Usage:") else f"dryrun: {message}", err=True)
    sys.exit(_BAD_USAGE)
