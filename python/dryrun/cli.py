"""The `dryrun` command."""

import contextlib
import sys
from pathlib import Path
from typing import Any

import click

from dryrun import _core, messages, session
from dryrun.commands import calibrate, diff, doctor, fit, plan, run
from dryrun.errors import SetupError
from dryrun.job import environment
from dryrun.reports import snapshots
from dryrun.reports.outputs import Outputs, check_writable

_BAD_USAGE = 2


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="npu-dryrun")
def dryrun() -> None:
    """Learn a job's memory, compilations and failures on a virtual card.

    Exit status: 0 fits; 1 the program failed; 2 bad usage or input; 3 out of memory, or a limit
    was exceeded.
    """


@dryrun.command()
@click.argument("snapshot", type=Path)
@click.option("--device", metavar="NAME|FILE", help="Default: a card of the recorded kind.")
@click.option(
    "--alloc-conf", metavar="CONF", help="Allocator settings. Default: the recorded ones."
)
@run.json_option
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
@run.stack_option
@run.overlay_option
def devices(name: str | None, **layers: Any) -> None:
    """List the built-in cards, or print one card's whole profile."""
    if name is not None:
        try:
            click.echo(session.Run(session.Options(device=name, **layers)).profile, nl=False)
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


dryrun.add_command(run.run)
dryrun.add_command(fit.command(run.run))
dryrun.add_command(plan.plan)
dryrun.add_command(diff.diff)
dryrun.add_command(calibrate.calibrate)
dryrun.add_command(doctor.doctor)


def main() -> None:
    # A program that calls this function must not be started again.
    if sys.argv[1:2] == ["fit"] and sys.orig_argv[1 - len(sys.argv) :] == sys.argv[1:]:
        environment.restart_preloaded()
    try:
        sys.exit(dryrun.main(prog_name="dryrun", standalone_mode=False))
    except click.ClickException as error:
        message = error.format_message()
    except SetupError as error:
        message = str(error)
    except click.Abort:
        sys.exit(1)
    with contextlib.suppress(OSError):
        click.echo(message if message.startswith("Usage:") else f"dryrun: {message}", err=True)
    sys.exit(_BAD_USAGE)
