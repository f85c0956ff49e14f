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
from dryrun.reports import notebook

VISIBLE_CARDS = {"npu": "ASCEND_RT_VISIBLE_DEVICES", "cuda": "CUDA_VISIBLE_DEVICES"}

STACK_VARIABLE = "DRYRUN_STACK"

_runs: list["Run"] = []


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    device: str = "910b3"
    # None is one card, with none of torchrun's variables set.
    cards: int | None = None
    ranks: str | None = None
    oom: str = "report"
    budget: int | str | None = None
    margin: int | str | None = None
    # "auto" ends the program once its memory has settled, or else after `most_steps`.
    steps: int | str | None = None
    most_steps: int | None = None
    # Whether `steps` also ends inference, whose peak may come in a later token or stage.
    stops_inference: bool = True
    strict: bool = False
    max_compilations: int | None = None
    transfer: bool = False
    allow_uploads: bool = False
    # Existing files and folders that may really change.
    allow_writes: Sequence[str | os.PathLike[str]] = ()
    level: int = 1
    # None is DRYRUN_STACK's, or else the one that goes with the installed packages.
    stack: str | None = None
    overlays: Sequence[str | os.PathLike[str]] = ()
    unsupported: str = "raise"
    fail_on_findings: bool = False
    compute: bool = False
    # The host memory that each process may take for values. None is a share of half the host's.
    compute_limit: int | str | None = None
    # Requests for a serving engine, in the words of --load.
    load: str | None = None
    # Whether it says that it has begun even when it is inside another run.
    announces: bool = True

    def with_whole_paths(self) -> "Options":
        """For a process that may work in another folder."""
        device = str(Path(self.device).resolve()) if Path(self.device).is_file() else self.device
        overlays = [str(Path(overlay).resolve()) for overlay in self.overlays]
        return dataclasses.replace(self, device=device, overlays=overlays)


class Run:
    """`report` is the protobuf report: live while the run lasts, and fixed once it has ended."""

    def __init__(self, options: Options, job_folder: Path | None = None) -> None:
        """The processes of a job share its folder as their scratch."""
        for name, choice in (("oom", options.oom), ("unsupported", options.unsupported)):
            if choice not in ("report", "raise"):
                raise ValueError(f"{name} must be 'report' or 'raise', not {choice!r}")
        if (limit := size_of(options.compute_limit)) is not None and limit <= 0:
            raise ValueError(f"the compute limit must be above zero, not {options.compute_limit}")
        if isinstance(options.steps, str) and options.steps != "auto":
            raise ValueError(f"steps must be a number or 'auto', not {options.steps!r}")
        self.options = options
        self.simulator = _core.Simulator(
            options.device,
            options.level,
            options.oom == "raise",
            size_of(options.budget),
            options.strict,
            options.max_compilations,
            margin=size_of(options.margin),
            transfer=options.transfer,
            stack=options.stack or os.environ.get(STACK_VARIABLE, ""),
            overlays=list(options.overlays),
            torch_npu=_installed("torch_npu"),
            pytorch=_installed("torch"),
            report_refusals=options.unsupported == "report",
            fail_on_findings=options.fail_on_findings,
        )
        if notebook.is_in_notebook():
            self.simulator.keep_history()
        self.profile = messages.Profile.FromString(self.simulator.profile())
        if options.transfer and self.profile.device_type != "npu":
            raise ValueError(f"--transfer moves a script to an NPU, and {options.device} is none")
        self.cluster: Membership = Membership(options.cards, options.ranks)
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
        self.cleanup: contextlib.ExitStack = contextlib.ExitStack()
        # Stops a program that must not go on, with the reason.
        self.abort: Callable[[str], None] = _raise_aborted
        # Called just before --steps ends the program.
        self.on_step_limit: Callable[[], None] = lambda: None
        # Called now and then by a started engine or, with True, by a server that listens.
        self.on_serving: Callable[[bool], None] = lambda _listens: None
        # Called when an engine has served --load.
        self.on_load_served: Callable[[], None] = lambda: None
        # The first ending of a thread, or interrupt, that the program may have outlived.
        self.failure: tuple[int, str] | None = None
        # By their text, the codes of the warnings that hold for the runs inside it too.
        self.lasting_warnings: dict[str, str] = {}
        self._job_folder = job_folder
        self._process = os.getpid()
        self._final_report: bytes | None = None

    @property
    def report(self) -> Any:
        return messages.Report.FromString(self._final_report or self._make_report(None))

    @property
    def compute_limit(self) -> int:
        """The bytes of the host that real values may take in this process. Zero without any."""
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        share = memory // 2 // len(self.cluster.peers.simulated)
        return (size_of(self.options.compute_limit) or share) if self.options.compute else 0

    @functools.cached_property
    def scratch(self) -> Path:
        """A folder that goes away with the run."""
        # Anywhere else, an outer run would protect what native code writes there from removal.
        within = _runs[0].scratch if _runs and _runs[0] is not self else None
        return self._job_folder or Path(tempfile.mkdtemp(prefix="dryrun-", dir=within)).resolve()

    def begin(self) -> bool:
        """Makes this the run in force. Returns whether it is inside no other."""
        self._process = os.getpid()
        for earlier in _runs:
            for text, code in earlier.lasting_warnings.items():
                self.warn(code, text)
        _runs.append(self)
        self.cleanup.callback(_runs.remove, self)
        if self._job_folder is None:
            outer = around(self)
            self.cleanup.callback(_core.detach, outer.simulator if outer else None)
            # A process always says once that its card is virtual.
            if outer and not self.options.announces:
                _core.detach(self.simulator)
            else:
                self.announce()
            self.cleanup.callback(shutil.rmtree, self.scratch, ignore_errors=True)
        else:
            # Makes it current in silence. Most Python processes of a job never load a framework.
            _core.detach(self.simulator)
        return len(_runs) == 1

    def announce(self) -> None:
        """Makes its simulator the current one, and says so."""
        if not self.options.compute:
            _core.attach(self.simulator)
            return
        _core.detach(self.simulator)
        line = f"dryrun: simulating a virtual {self.profile.name}; the CPU computes its values\n"
        with contextlib.suppress(OSError):
            os.write(2, line.encode())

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
        return self.cluster.describe(self.own_report(*self.ending(error)))

    def own_report(self, outcome: int, error: str) -> bytes:
        """Of this process alone, without its place in a cluster."""
        for wait in self.before_report:
            wait()
        return self.simulator.report(outcome, error)

    def fail(self, error: BaseException, where: str = "") -> None:
        """Keeps the run from counting as finished, even if the program carries on."""
        outcome, summary = _outcome(error, self)
        if self.failure is None and outcome >= messages.Report.INTERRUPTED:
            self.failure = outcome, where + summary

    def ending(self, error: BaseException | None) -> tuple[int, str]:
        """The report's outcome and error, if the program ends with `error`."""
        own = _outcome(error, self)
        return self.failure if self.failure and self.failure[0] >= own[0] else own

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
        self.simulator.note(code, text)

    def warn(self, code: str, text: str) -> None:
        """A note of something that may make the verdict wrong."""
        self.simulator.warn(code, text)

    def warn_throughout(self, code: str, text: str) -> None:
        """Also warns in every run inside this one."""
        self.lasting_warnings[text] = code
        for run in _runs[_runs.index(self) :]:
            run.warn(code, text)

    def record_diversion(self, action: str, target: object) -> None:
        self.simulator.add_diversion(action, printable(str(target)))


@functools.cache
def _installed(package: str) -> str:
    """Its release, or nothing. Importing importlib.metadata would slow every process."""
    for folder in sys.path:
        with contextlib.suppress(OSError):
            for found in Path(folder).glob(f"{package}-*.dist-info"):
                return found.stem.partition("-")[2]
    return ""


def size_of(size: int | str | None) -> int | None:
    """In bytes. Raises ValueError for what is not a size."""
    return _core.parse_bytes(size) if isinstance(size, str) else size


def on_npu(run: Run) -> bool:
    return bool(run.profile.device_type == "npu")


def on_cuda(run: Run) -> bool:
    return not on_npu(run)


def blocks_uploads(run: Run) -> bool:
    return not run.options.allow_uploads


def active() -> Run | None:
    return _runs[-1] if _runs else None


def around(run: Run) -> Run | None:
    """The run that `run` is inside."""
    return next(reversed(_runs[: _runs.index(run)]), None)


def is_computing() -> bool:
    """Whether the run in force wants real values."""
    return bool(_runs) and _runs[-1].options.compute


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
    if isinstance(error, StepLimitReached):
        return messages.Report.STOPPED_AT_STEP_LIMIT, ""
    if error is None or (isinstance(error, SystemExit) and error.code in (None, 0)):
        return messages.Report.FINISHED, ""
    if isinstance(error, KeyboardInterrupt):
        return messages.Report.INTERRUPTED, "it was interrupted"
    summary = printable(f"{type(error).__name__}: {error}".partition("\n")[0])
    torch = sys.modules.get("torch")
    cause: BaseException | None = error
    seen = set()
    while cause is not None and id(cause) not in seen:
        seen.add(id(cause))
        if torch is not None and isinstance(cause, torch.OutOfMemoryError):
            return messages.Report.DIED_OF_OUT_OF_MEMORY, summary
        if any(test(cause) for test in run.out_of_memory_tests):
            return messages.Report.DIED_OF_OUT_OF_MEMORY, summary
        cause = cause.__cause__ or cause.__context__
    return messages.Report.FAILED, summary
