"""Where a report goes: standard error, and the files that the user asked for."""

import contextlib
import dataclasses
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

    @classmethod
    def checked(cls, *paths: Path | None, inputs: Sequence[str]) -> "Outputs":
        """`paths` are in the order of the fields."""
        for path in paths:
            check_writable(path, inputs)
        if len({path.resolve() for path in paths if path}) < sum(map(bool, paths)):
            raise SetupError("two outputs name the same file")
        names = (field.name for field in dataclasses.fields(cls))
        absolute = {name: path.absolute() for name, path in zip(names, paths, strict=False) if path}
        return cls(**absolute)

    def begin(self, simulator: _core.Simulator) -> None:
        """For a run in this process. A job's processes start their own records."""
        if self.html:
            simulator.keep_history()
        if self.trace:
            simulator.start_kernel_trace(str(self.trace))

    def end(self, simulator: _core.Simulator) -> None:
        try:
            simulator.stop_kernel_trace()
        except RuntimeError as error:
            simulator.warn("incomplete_trace", f"the trace is incomplete: {error}.")

    def deliver(self, report: bytes, errors: Sequence[str] = ()) -> int:
        """Returns the exit status. Each output is tried, whatever became of the others.

        Raises SetupError for `errors`, which are those of earlier outputs, and for its own.
        """
        with contextlib.suppress(OSError), open(2, "wb", buffering=0, closefd=False) as stream:
            stream.write(_core.render_text(report).encode())
        self.write_files(report, errors)
        return _core.exit_status(report)

    def write_files(self, report: bytes, errors: Sequence[str] = ()) -> None:
        errors = list(errors)
        for path, render in ((self.json, _render_json), (self.html, _render_page)):
            try:
                if path is not None:
                    path.write_text(render(report), encoding="utf-8")
            except OSError as error:
                errors.append(f"cannot write {path}: {error.strerror}")
        if errors:
            raise SetupError("; ".join(errors))


def _render_json(report: bytes) -> str:
    brief = messages.Report.FromString(report)
    for rank in brief.ranks:
        rank.ClearField("history")
    return _core.render_json(brief.SerializeToString())


def _render_page(report: bytes) -> str:
    from dryrun.reports import page

    return page.render(report)
