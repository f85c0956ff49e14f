"""Where a report goes: standard error, and the files that the user asked for."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from dryrun import _core, messages
from dryrun.errors import SetupError


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from error


def check_writable(path: Path | None, inputs: Sequence[str]) -> None:
    """Fails now, rather than after a long run, and leaves the file as it is."""
    if path is None:
        return
    with _writing(path):
        existed = path.exists()
        if existed and any(Path(other).exists() and path.samefile(other) for other in inputs):
            raise SetupError(f"cannot write {path}: it is also an input")
        if not path.is_fifo():
            path.open("ab").close()
        if not existed:
            path.resolve().unlink()


@dataclasses.dataclass(frozen=True)
class Outputs:
    json: Path | None = None
    snapshot: Path | None = None
    events: Path | None = None
    html: Path | None = None
    trace: Path | None = None
    # Leaves the history in the report, for a page that another process writes.
    history: bool = False

    @classmethod
    def checked(cls, *paths: Path | None, inputs: Sequence[str]) -> "Outputs":
        """`paths` are in the order of the fields."""
        for path in paths:
            check_writable(path, inputs)
        if len({path.resolve() for path in paths if path}) < sum(map(bool, paths)):
            raise SetupError("two outputs name the same file")
        # The program may change the working directory.
        names = (field.name for field in dataclasses.fields(cls))
        absolute = {name: path.absolute() for name, path in zip(names, paths, strict=False) if path}
        return cls(**absolute, history=False)

    def begin(self, simulator: _core.Simulator) -> None:
        if self.html or self.history:
            simulator.keep_history()
        if self.trace:
            simulator.start_kernel_trace(str(self.trace))

    def end(self, simulator: _core.Simulator) -> None:
        try:
            simulator.stop_kernel_trace()
        except RuntimeError as error:
            simulator.add_note(f"Warning: the trace is incomplete: {error}.")

    def deliver(self, report: bytes) -> int:
        """Returns the exit status."""
        if not sys.stdout.closed:
            sys.stdout.flush()
        # Programs often point sys.stderr at a log of their own.
        with open(2, "w", encoding="utf-8", closefd=False) as standard_error:
            standard_error.write(_core.render_text(report))
        self.write_files(report)
        return _core.exit_status(report)

    def write_files(self, report: bytes) -> None:
        if self.json is not None:
            brief = messages.Report.FromString(report)
            for rank in () if self.history else brief.ranks:
                rank.ClearField("history")
            with _writing(self.json):
                self.json.write_text(_core.render_json(brief.SerializeToString()), encoding="utf-8")
        if self.html is not None:
            from dryrun.reports import page

            with _writing(self.html):
                self.html.write_text(page.render(report), encoding="utf-8")
