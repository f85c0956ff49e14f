"""Runs another project's tests, unchanged, under `pytest --dryrun-compute`, and lists each failure.

    python benchmarks/other_suites.py torch_npu CHECKOUT

Each file runs in a fork of this process, so that none can spoil the next.
"""

import argparse
import collections
import contextlib
import inspect
import json
import os
import re
import resource
import signal
import sys
import tempfile
import time
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pages
import psutil
import pytest
import torch

import dryrun
from dryrun import files

FILES = {
    "torch_npu": ["test/npu/test_*.py"],
    "op-plugin": ["test/test_base_ops/test_*.py", "test/test_custom_ops/test_*.py"],
    "accelerate": ["tests/test_big_modeling.py", "tests/test_hooks.py"],
}
PRIVATE = re.compile(r"\b(torch_npu|torch\.npu)(\.\w+)*\._[A-Za-z]")
SET_UP = ("setUp", "setUpClass")
MISSING_OPERATOR = re.compile(
    r"does not simulate torch_npu\.|'_OpNamespace' '(npu|atb)' object has no"
)
PASSED, FAILED = "passed", "failed"
SKIPPED = "skipped by the suite itself"
SLOW = "over the time limit"
MOST_PROCESSES = 12
CROWDED = f"starting over {MOST_PROCESSES} processes"

# By a test's name in its file: its outcome, the cause, and whether it uses a private name.
Results = dict[str, list[Any]]


class LeftOut(BaseException):
    """Not an Exception, which a test may catch."""


def leave_out(number: int, _frame: object) -> None:
    raise LeftOut(CROWDED if number == signal.SIGUSR1 else SLOW)


def wait_for(child: int) -> int:
    """Returns its status. One test starts a hundred interpreters, too many for a small machine."""
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        if len(crowd := psutil.Process(child).children(recursive=True)) > MOST_PROCESSES:
            os.kill(child, signal.SIGUSR1)
            while crowd:
                for process in crowd:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
                crowd = [each for each in psutil.process_iter() if is_running_under(each, child)]
        time.sleep(0.05)
    return ended[1]


def is_running_under(process: psutil.Process, leader: int) -> bool:
    with contextlib.suppress(ProcessLookupError, psutil.NoSuchProcess):
        is_member = process.pid != leader and os.getsid(process.pid) == leader
        return is_member and process.status() != psutil.STATUS_ZOMBIE
    return False


class Recorder:
    """Writes a line for each test as it goes, since its process may be killed."""

    def __init__(self, log: Path, seconds: float, settled: set[str]) -> None:
        self._log, self._seconds, self._settled = log, seconds, settled

    def write(self, test: str, outcome: str, cause: str = "", is_private: bool = False) -> None:
        with self._log.open("a") as file:
            print(json.dumps([test, outcome, " ".join(cause.split())[:300], is_private]), file=file)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            # Each test of a file that cannot be imported counts as a failure.
            source = Path(report.fspath).read_text(encoding="utf-8")
            cause = report.longreprtext.strip().splitlines()[-1]
            for name in re.findall(r"def (test\w*)\(", source):
                self.write(f"{report.nodeid}::{name}", FAILED, cause, bool(PRIVATE.search(source)))

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if item.nodeid.partition("::")[2] not in self._settled]

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        for item in session.items:
            self.write(item.nodeid, FAILED, "its process ended first", is_private(item))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        # The second is for a test that waits, or whose work is in other processes.
        timers = {signal.ITIMER_PROF: self._seconds, signal.ITIMER_REAL: 5 * self._seconds}
        for timer, seconds in timers.items():
            signal.setitimer(timer, seconds, seconds)
        try:
            return (yield)
        finally:
            for timer in timers:
                signal.setitimer(timer, 0)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: Any, call: Any) -> Generator[None, Any, Any]:
        report = yield
        if getattr(item, "is_settled", False) or (report.passed and call.when != "call"):
            return report
        cause = ""
        if call.excinfo:
            own = [each.lineno + 1 for each in call.excinfo.traceback if each.path == item.path]
            cause = (f"line {own[-1]}: " if own else "") + call.excinfo.exconly()
        if guess := getattr(report, "dryrun_guesses", None):
            outcome, cause = FAILED, guess
        elif call.excinfo and call.excinfo.errisinstance(LeftOut):
            outcome = str(call.excinfo.value)
        else:
            outcome = SKIPPED if report.skipped else PASSED if report.passed else FAILED
        # One failed subtest fails the test.
        item.is_settled = outcome != PASSED
        self.write(item.nodeid, outcome, cause, is_private(item))
        return report


def is_private(item: Any) -> bool:
    """Whether the test, or the set-up that its class gives it, names something private."""
    for function in (item.function, *(getattr(item.cls, name, None) for name in SET_UP)):
        with contextlib.suppress(OSError, TypeError):
            if PRIVATE.search(inspect.getsource(function)):
                return True
    return False


def run_file(path: Path, args: argparse.Namespace, folder: Path, settled: set[str]) -> Results:
    (log := folder / "log").write_text("")
    if (child := os.fork()) == 0:
        os.setsid()
        # Remakes PyTorch's thread pool, which autograd's threads would race to do after a fork.
        torch.set_num_threads(1)
        os.chdir(folder)
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        resource.setrlimit(resource.RLIMIT_CPU, (args.file_seconds, args.file_seconds + 1))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for number in (signal.SIGPROF, signal.SIGALRM, signal.SIGUSR1):
            signal.signal(number, leave_out)
        options = f"-c {os.devnull} --rootdir . --noconftest --assert plain --tb short"
        card = [
            "-pno:cacheprovider",
            "-ppytest_dryrun",
            "--dryrun-compute",
            "--dryrun-device",
            args.device,
        ]
        recorder = Recorder(log, args.seconds, settled)
        try:
            pytest.main([*options.split(), *card, str(path)], [recorder])
        finally:
            os._exit(0)
    status = wait_for(child)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child, signal.SIGKILL)
    lines = map(json.loads, log.read_text().splitlines())
    results = {test.partition("::")[2]: rest for test, *rest in lines}
    for result in results.values():
        if result[1] == "its process ended first":
            result[0] = SLOW if os.WTERMSIG(status) == signal.SIGXCPU else FAILED
            result[1] += f", with status {os.waitstatus_to_exitcode(status)}"
    return results


def judge(suite: str, outcome: str, cause: str, is_private: bool) -> str:
    if suite == "torch_npu" and (is_private or PRIVATE.search(cause)) and outcome != SKIPPED:
        return "using a private name"
    if suite == "op-plugin" and MISSING_OPERATOR.search(cause):
        return "needing an operator that is not simulated"
    return outcome


def results_of(path: Path, args: argparse.Namespace, folder: Path) -> Results:
    kept = (args.keep or folder) / f"{path.parent.name}.{path.stem}.json"
    results: Results = json.loads(kept.read_text()) if kept.exists() else {}
    settled = {
        test
        for test, result in results.items()
        if not re.search(
            args.again, f"{path.name}::{test}: {judge(args.suite, *result)}: {result[1]}"
        )
    }
    if not kept.exists() or len(settled) < len(results):
        results = {test: results[test] for test in settled} | run_file(path, args, folder, settled)
        with files.bypassed():
            kept.write_text(json.dumps(results))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=FILES)
    parser.add_argument("checkout", type=lambda text: Path(text).resolve())
    parser.add_argument("--device", default="910b3")
    parser.add_argument("--match", default="", help="a pattern that the files' names must contain")
    parser.add_argument("--every", type=int, default=1, help="take only every Nth file")
    parser.add_argument("--seconds", type=float, default=30, help="of CPU time, for a test")
    parser.add_argument("--file-seconds", type=int, default=300, help="the same for a file")
    parser.add_argument("--keep", type=Path, help="a folder of results, to add to and go on from")
    parser.add_argument("--again", default="$^", help="a pattern: kept results to run again")
    args = parser.parse_args()
    if args.keep:
        args.keep.mkdir(parents=True, exist_ok=True)
    paths = sorted(path for pattern in FILES[args.suite] for path in args.checkout.glob(pattern))
    paths = [path for path in paths if re.search(args.match, path.name)][:: args.every]
    if not paths:
        parser.error(f"{args.checkout} has no such tests of {args.suite}")
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    sys.dont_write_bytecode = True
    torch.set_num_threads(1)
    counts: collections.Counter[str] = collections.Counter()
    with dryrun.simulate(args.device), tempfile.TemporaryDirectory() as folder:
        with dryrun.simulate(args.device, compute=True):
            # Loads what the first operator would load in every fork.
            torch.ones(2, 2).npu().softmax(0).sum()
        for path in paths:
            for test, result in sorted(results_of(path, args, Path(folder)).items()):
                counts[outcome := judge(args.suite, *result)] += 1
                if outcome not in (PASSED, SKIPPED):
                    print(f"{path.name}::{test}: {outcome}: {result[1]}", flush=True)
    passed, total = counts[PASSED], counts.pop(PASSED, 0) + counts.pop(FAILED, 0)
    left_out = ", ".join(f"{count} {reason}" for reason, count in counts.most_common()) or "none"
    print(f"{passed} of {total} tests in {len(paths)} files pass; left out: {left_out}")
    if not args.match and args.device == parser.get_default("device"):
        label = args.suite + f", one file in {args.every}" * (args.every > 1)
        pages.write_rate("suites", label, passed, total, left_out)


if __name__ == "__main__":
    main()
