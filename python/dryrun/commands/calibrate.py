"""`dryrun calibrate`."""

from pathlib import Path
from typing import Any

import click
from google.protobuf import text_format

from dryrun import _core, messages, session
from dryrun.errors import SetupError
from dryrun.recordings import folder, overlay
from dryrun.reports.outputs import check_writable

_HEADER = "# Written by `dryrun calibrate`. Give it to --overlay, or to --device.\n"


def _recorded_stack(recordings: list[folder.Recording]) -> str | None:
    """The newest stack that is no newer than the recorded CANN, if the recordings name that."""
    releases = sorted({each.cann for each in recordings if each.cann})
    if len(releases) > 1:
        raise SetupError(
            f"the recordings are from CANN {releases[0]} and {releases[-1]}; "
            "calibrate each release by itself"
        )
    stacks = [each.software for each in messages.Catalogue.FromString(_core.built_in_cards()).stack]
    older = [each for each in stacks if releases and each.cann <= releases[0]]
    return (older or stacks[:1])[-1].name if releases else None


def _card(device: str, stack: str | None) -> Any:
    try:
        card = session.Run(session.Options(device=device, stack=stack)).profile
    except ValueError as error:
        raise SetupError(str(error)) from error
    if card.device_type != "npu":
        raise SetupError(f"calibrate reads Ascend's profiler, and {device} is no Ascend card")
    return card


def _check_shapes(recording: folder.Recording) -> None:
    table = recording.folder / folder.KERNELS
    if not recording.kernels:
        raise SetupError(f"{table} has no kernels other than collectives")
    if not any(kernel.outputs for kernel in recording.kernels):
        raise SetupError(f"{table} has no shapes; record with profiler_level=ProfilerLevel.Level1")


@click.command()
@click.argument("paths", nargs=-1, required=True, type=Path, metavar="RECORDING...")
@click.option("--output", required=True, type=Path, metavar="FILE", help="The overlay to write.")
@click.option(
    "--device",
    default=session.Options.device,
    show_default=True,
    metavar="NAME|FILE",
    help="The card that was recorded.",
)
@click.option("--stack", metavar="NAME", help="The recorded stack. Default: as the folder says.")
def calibrate(paths: tuple[Path, ...], output: Path, device: str, stack: str | None) -> int:
    """Turn folders from Ascend's profiler into an overlay of workspaces, times and overhead."""
    folders = {each.resolve(): each for path in paths for each in folder.find(path)}.values()
    inputs = [path for each in folders for path in folder.files(each)]
    if output.resolve() in map(Path.resolve, inputs):
        raise SetupError(f"cannot write {output}: it is also an input")
    check_writable(output, [device, *map(str, inputs)])
    recordings = [folder.read(each) for each in folders]
    for recording in recordings:
        _check_shapes(recording)
    stack = stack or _recorded_stack(recordings)
    card = _card(device, stack)
    calibration = overlay.Calibration(recordings, card.software.cann if stack else None, card.cores)
    profile = calibration.profile
    try:
        profile.base = session.Options(device=device).with_whole_paths().device
        if stack:
            profile.stack = card.software.name
        # Every string is in double quotes, so single ones read better without their escapes.
        text = text_format.MessageToString(profile).replace("\\'", "'")
        output.write_text(_HEADER + text, encoding="utf-8")
    except UnicodeError as error:
        raise SetupError(f"the path of {device!a} is not UTF-8 text") from error
    except OSError as error:
        raise SetupError(f"cannot write {output}: {error.strerror}") from error
    under = f"under {profile.stack}" if stack else "under a stack that is unknown: give --stack"
    lines = [*calibration.summary, f"Wrote {output}, for a {card.name} {under}."]
    click.echo("\n".join(lines).encode(errors="backslashreplace").decode(), err=True)
    return 0
