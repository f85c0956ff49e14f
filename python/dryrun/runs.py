"""The state of one dry run, and the run that is in force. dryrun.session starts them."""

import contextlib
import dataclasses
import functools
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from dryrun import _core, messages
from dryrun.cluster.membership import Membership
from dryrun.errors import RunAborted, SetupError, StepLimitReached

_runs: list["Run"] = []


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    device: str = "910b3"
    # None is one card, with none of torchrun's variables set.
    cards: int | None = None
    ranks: str | None = None
    oom: str = "report"
    budget: int | str | None = None
    steps: int | None = None
    strict: bool = False
    max_compilations: int | None = None
    transfer: bool = False
    allow_uploads: bool = False
    # Existing files and folders that may really change.
    allow_writes: Sequence[str | os.PathLike[str]] = ()
    level: int = 1


class Run:
    """`report` is the protobuf report: live while the run lasts, and fixed once it has ended."""

    def __init__(self, options: Options) -> None:
        if options.oom not in ("report", "raise"):
            raise ValueError(f"oom must be 'report' or 'raise', not {options.oom!r}")
        budget = options.budget
        self.options = options
        self.simulator = _core.Simulator(
            options.device,
            options.level,
            options.oom == "raise",
            _core.parse_bytes(budget) if isinstance(budget, str) else budget,
            options.strict,
            options.max_compilations,
        )
        self.profile = messages.Profile.FromString(self.simulator.profile())
        if options.transfer and self.profile.device_type != "npu":
            raise ValueError(f"--transfer moves a script to an NPU, and {options.device} is none")
        self.cluster = Membership(options.cards, options.ranks)
        # Each says whether an exception is a framework's out-of-memory error.
        self.out_of_memory_tests: list[Callable[[BaseException], bool]] = (
            _runs[0].out_of_memory_tests if _runs else []
        )
        # Each waits for work that a framework does in the background.
        self.before_report: list[Callable[[], None]] = []
        # Each adds to the final report what is known only then.
        self.amend_report: list[Callable[[Any], None]] = []
        # Whether the whole run is being traced for an output file.
        self.traced = False
        # Undoes, when the run ends, whatever was changed for it.
        self.cleanup = contextlib.ExitStack()
        # Stops a program that must not go on, with the reason.
        self.abort: Callable[[str], None] = _raise_aborted
        self._process = os.getpid()
        self._final_report: bytes | None = None

    @property
    def report(self) -> Any:
        return messages.Report.FromString(self._final_report or self._make_report(None))

    @functools.cached_property
    def scratch(self) -> Path:
        """A folder that goes away with the run."""
        return Path(tempfile.mkdtemp(prefix="dryrun-")).resolve()

    def begin(self) -> bool:
        """Makes this the run in force. Returns whether it is inside no other."""
        self._process = os.getpid()
        self.cleanup.callback(_core.detach, _core.attach(self.simulator))
        _runs.append(self)
        self.cleanup.callback(_runs.remove, self)
        # Ranks share their supervisor's folder, and so see each other's diverted files.
        if not self.cluster.is_supervised:
            self.cleanup.callback(shutil.rmtree, self.scratch, ignore_errors=True)
        return len(_runs) == 1

    def finish(self, error: BaseException | None = None) -> bytes:
        """Ends the run and returns its serialised report."""
        if self._final_report is None:
            self._final_report = self._make_report(error)
            # A forked child shares the scratch folder, which is its parent's to remove.
            if self.in_own_process:
                with self.cleanup:
                    report = messages.Report.FromString(self._final_report)
                    for amend in self.amend_report:
                        amend(report)
                    self._final_report = report.SerializeToString()
        return self._final_report

    def _make_report(self, error: BaseException | None) -> bytes:
        for wait in self.before_report:
            wait()
        return self.cluster.describe(self.simulator.report(*_outcome(error, self)))

    @property
    def in_own_process(self) -> bool:
        return os.getpid() == self._process

    def set_variable(self, name: str, value: str) -> None:
        before = os.environ.get(name)
        os.environ[name] = value
        if before is None:
            self.cleanup.callback(os.environ.pop, name, None)
        else:
            self.cleanup.callback(os.environ.__setitem__, name, before)

    def note(self, code: str, text: str) -> None:
        """Tells the report's reader what the figures assume or leave out."""
        self.simulator.add_note(text)

    def warn(self, code: str, text: str) -> None:
        """A note of something that may make the verdict wrong."""
        self.simulator.add_note(f"Warning: {text}")

    def record_diversion(self, action: str, target: object) -> None:
        self.simulator.add_diversion(action, printable(str(target)))


def on_npu(run: Run) -> bool:
    return bool(run.profile.device_type == "npu")


def on_cuda(run: Run) -> bool:
    return not on_npu(run)


def blocks_uploads(run: Run) -> bool:
    return not run.options.allow_uploads


def active() -> Run | None:
    return _runs[-1] if _runs else None


def outermost() -> Run:
    """The run whose patches and scratch folder last longest."""
    current()
    return _runs[0]


def current() -> Run:
    if not _runs:
        raise SetupError("the virtual device cannot be used after its dry run has ended")
    return _runs[-1]


def _raise_aborted(message: str) -> NoReturn:
    raise RunAborted(message)


def printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _outcome(error: BaseException | None, run: Run) -> tuple[int, str]:
    if error is None or (isinstance(error, SystemExit) and error.code in (None, 0)):
        return messages.Report.FINISHED, ""
    if isinstance(error, StepLimitReached):
        return messages.Report.STOPPED_AT_STEP_LIMIT, ""
    if isinstance(error, KeyboardInterrupt):
        return messages.Report.INTERRUPTED, "it was interrupted"
    summary = printable(f"{type(error).__name__}: {error}".partition("\n")[0])
    torch = sys.modules.get("torch")
    cause: BaseException | None = error
    while cause is not None:
        if torch is not None and isinstance(cause, torch.OutOfMemoryError):
            return messages.Report.DIED_OF_OUT_OF_MEMORY, summary
        if any(test(cause) for test in run.out_of_memory_tests):
            return messages.Report.DIED_OF_OUT_OF_MEMORY, summary
        cause = cause.__cause__
    return messages.Report.FAILED, summary
