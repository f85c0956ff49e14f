"""`dryrun diff`."""

from pathlib import Path

import click

from dryrun import _core
from dryrun.errors import SetupError
from dryrun.reports import report_file

_LARGEST_PERCENT = 10_000


def _parse_threshold(text: str) -> tuple[int, float]:
    """Bytes and percent."""
    number = text.strip().removesuffix("%")
    try:
        if number != text.strip() and 0 <= float(number) <= _LARGEST_PERCENT:
            return 0, float(number)
        # A bare 5 might mean bytes or percent.
        if number[-1:].isalpha() or float(number) == 0:
            return _core.parse_bytes(text), 0
    except ValueError:
        pass
    raise SetupError(f"'{text}' is not a threshold; write it like 5% or 512MiB")


@click.command()
@click.argument("old", type=Path, metavar="OLD.json")
@click.argument("new", type=Path, metavar="NEW.json")
@click.option(
    "--threshold",
    default="5%",
    show_default=True,
    metavar="PERCENT|SIZE",
    help="How much peak allocated or reserved memory may grow.",
)
@click.option(
    "--max-new-compilations",
    type=click.IntRange(0, 2**62),
    metavar="N",
    help="How many more compilations there may be. Default: any number.",
)
def diff(old: Path, new: Path, threshold: str, max_new_compilations: int | None) -> int:
    """Compare two reports, as Markdown for a pull request.

    Exits 3 past a threshold or when the job no longer fits, and 1 if the new run ended early
    or would be refused, or either put nothing on a card.
    """
    size, percent = _parse_threshold(threshold)
    before, after = (report_file.read(path).SerializeToString() for path in (old, new))
    try:
        markdown, status = _core.compare(before, after, size, percent, max_new_compilations)
    except ValueError as error:
        raise SetupError(str(error)) from error
    click.echo(markdown, nl=False)
    return status
