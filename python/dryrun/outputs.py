"""Where a report goes: standard error, and the files that the user asked for."""

import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path

from dryrun import _core
from dryrun.errors import SetupError


def check_writable(path: Path | None, inputs: Sequence[str]) -> None:
    """Fails now, rather than after a long run, and leaves the file as it is."""
    if path is None:
        return
    try:
        existed = path.exists()
        if existed and any(Path(other).exists() and path.samefile(other) for other in inputs):
            raise SetupError(f"cannot write {path}: it is also an input")
        if not path.is_fifo():
            path.open("ab").close()
        if not existed:
            path.resolve().unlink()
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from error


@dataclasses.dataclass(frozen=True)
class Outputs:
    json: Path | None = None
    snapshot: Path | None = None
    events: Path | None = None

    @classmethod
    def checked(cls, *paths: Path | None, inputs: Sequence[str]) -> "Outputs":
        for path in paths:
            check_writable(path, inputs)
        # The program may change the working directory.
        absolute = [path and path.absolute() for path in paths]
        if len(set(filter(None, absolute))) < sum(map(bool, absolute)):
            raise SetupError("two outputs name the same file")
        return cls(*absolute)

    def deliver(self, report: bytes) -> int:
        """Returns the exit status."""
        if not sys.stdout.closed:
            sys.stdout.flush()
        # Programs often point sys.stderr at a log of their own.
        with open(2, "w", encoding="utf-8", closefd=False) as standard_error:
            standard_error.write(_core.render_text(report))
        if self.json is not None:
            try:
                self.json.write_text(_core.render_json(report), encoding="utf-8")
            except OSError as error:
                raise SetupError(f"cannot write {self.json}: {error.strerror}") from error
        return _core.exit_status(report)
