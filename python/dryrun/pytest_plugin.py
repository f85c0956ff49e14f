"""What `pytest --dryrun` does. The options are declared in pytest_dryrun.

One dry run lasts for the session, and holds what imports and shared fixtures make. Inside it each
test has a run of its own.
"""

import contextlib
import dataclasses
import os
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from dryrun import _core, files, patching, session
from dryrun.errors import SetupError

_LIMITS = ("budget", "max_compilations", "strict")
_CARD_OPTIONS = ("device", "compute")
# The notes that say why a run that computes has guessed all the same.
_UNCOMPUTED = ("compute_limit", "no_reference", "uncomputed")
_GUESSES = "dryrun_guesses"
_OUTPUT_OPTIONS = ("xmlpath", "log_file", "htmlpath", "report_log")


def _expanded(path: str | Path) -> Path:
    return Path(os.path.expandvars(path)).expanduser()


def _on_real_files(original: patching.Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    with files.bypassed():
        return original(*args, **kwargs)


def _make_temporary_root(original: patching.Wrapper, factory: Any) -> Any:
    files.exempt(root := _on_real_files(original, factory))
    return root


# Without these, pytest's removal of its old temporary folders is diverted.
_PATCHES = [
    patching.Wrap(
        patching.SPEED, "_pytest.tmpdir:TempPathFactory.getbasetemp", _make_temporary_root
    ),
    patching.Wrap(patching.SPEED, "_pytest.pathlib:try_cleanup", _on_real_files, copies=False),
]


class Card:
    """The `dry_run` fixture."""

    def __init__(self, run: session.Run) -> None:
        self._run = run

    @property
    def report(self) -> Any:
        """The report of the test so far."""
        return self._run.report

    def check(
        self,
        budget: int | str | None = None,
        max_compilations: int | None = None,
        strict: bool = False,
    ) -> None:
        """Fails the test if what it has done so far exceeds a limit."""
        __tracebackhide__ = True
        size = _core.parse_bytes(budget) if isinstance(budget, str) else budget
        report = self.report
        reserved = max(rank.peak_reserved_bytes for rank in report.ranks)
        compilations = report.compilations.count
        if size is not None and reserved > size:
            peak, allowed = map(_core.format_bytes, (reserved, size))
            problem = f"peak reserved memory is {peak}, and the budget is {allowed}"
        elif max_compilations is not None and compilations > max_compilations:
            problem = f"{compilations} compilations, and the limit is {max_compilations}"
        elif strict and _guesses(report):
            problem = "strict mode allows no guessed value"
        else:
            return
        details = _core.render_text(report.SerializeToString()).partition("\n")[2]
        pytest.fail(f"dryrun: {problem}\n{details}", pytrace=False)


_CARD = pytest.StashKey[Card]()


def _guesses(report: Any) -> list[Any]:
    """Without those that only printed a tensor or initialised a parameter."""
    return [read for read in report.host_reads if read.guessed and not read.quiet]


class CardPlugin:
    def __init__(self, config: pytest.Config, flags: Any) -> None:
        # Tests expect the card's own error.
        self._options = session.Options(
            device=flags.dryrun_device,
            stack=flags.dryrun_stack,
            oom="raise",
            compute=flags.dryrun_compute,
            compute_limit=flags.dryrun_compute_limit,
        ).with_whole_paths()
        stack = contextlib.ExitStack()
        config.add_cleanup(stack.close)
        try:
            self._shared = stack.enter_context(session.simulate(self._options))
        except (ValueError, SetupError) as error:
            raise pytest.UsageError(f"--dryrun: {error}") from error
        # What was guessed outside any test: by a fixture's definition, or by a collector's id.
        self._earlier_guesses: dict[Any, list[Any]] = {}
        patching.apply(self._shared, _PATCHES)
        files.exempt(".coverage")

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        """The files of pytest and its plugins are theirs to replace."""
        paths = [config.getoption(name, None) for name in _OUTPUT_OPTIONS]
        with contextlib.suppress(ValueError):
            paths.append(config.getini("log_file"))
        with contextlib.suppress(ValueError):
            paths.append(config.rootpath / _expanded(config.getini("cache_dir")))
        for path in filter(None, paths):
            files.exempt(_expanded(path))

    def pytest_report_header(self) -> str:
        values = (
            "the CPU computes its values" if self._options.compute else "nothing is really computed"
        )
        return f"dryrun: on a virtual {self._shared.profile.name}; {values}"

    @pytest.fixture(autouse=True)
    def _clean_card(self, request: pytest.FixtureRequest) -> Iterator[Card]:
        own = {key: value for key, value in _settings(request.node).items() if key in _CARD_OPTIONS}
        with session.simulate(dataclasses.replace(self._options, **own)) as run:
            request.node.stash[_CARD] = Card(run)
            yield request.node.stash[_CARD]
        del request.node.stash[_CARD]

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, Any, Any]:
        if fixturedef.scope == "function":
            return (yield)
        with self._guessing_for(fixturedef):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        with self._guessing_for(collector.nodeid):
            return (yield)

    @contextlib.contextmanager
    def _guessing_for(self, owner: object) -> Iterator[None]:
        before = {read.SerializeToString() for read in _guesses(self._shared.report)}
        yield
        self._earlier_guesses.setdefault(owner, []).extend(
            read for read in _guesses(self._shared.report) if read.SerializeToString() not in before
        )

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        yield
        limits = {name: value for name, value in _settings(item).items() if name in _LIMITS}
        if limits:
            item.stash[_CARD].check(**limits)

    # Innermost, so that xfail is applied to the outcome that this leaves.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if call.when != "call" or report.skipped or _CARD not in item.stash:
            return report
        card_report = item.stash[_CARD].report
        guesses = _guesses(card_report)
        fixtures = getattr(getattr(item, "_request", None), "_fixture_defs", {}).values()
        for owner in (*fixtures, *(node.nodeid for node in item.listchain())):
            guesses += self._earlier_guesses.get(owner, [])
        if not guesses:
            return report
        lines = [f"{read.location}: {read.operation} gave {read.value}" for read in guesses]
        lines[:0] = [note.text for note in card_report.typed_notes if note.code in _UNCOMPUTED]
        report.sections.append(("dryrun guessed these values", "\n".join(lines)))
        # A value can travel far from the line that read it, so any assertion may rest on it.
        asserted = call.excinfo is not None and call.excinfo.errisinstance(AssertionError)
        if _settings(item).get("strict"):
            report.longrepr = report.longrepr or "dryrun: strict mode allows no guessed value"
            report.outcome = "failed"
        elif report.passed or asserted:
            report.outcome = "skipped"
            reason = f"GUESSED: {lines[0]}"
            report.longrepr = (str(item.path), (item.location[1] or 0) + 1, reason)
            setattr(report, _GUESSES, reason)
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> Any:
        if hasattr(report, _GUESSES) and not hasattr(report, "wasxfail"):
            return "guessed", "g", ("GUESSED", {"yellow": True})
        return None

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if guessed := terminalreporter.stats.get("guessed"):
            terminalreporter.section("tests that read guessed values, and so prove nothing")
            for report in guessed:
                terminalreporter.line(f"{report.nodeid} {getattr(report, _GUESSES)}")
            if not self._options.compute:
                terminalreporter.line(
                    "dryrun: --dryrun-compute, or the marker dryrun(compute=True), gives them real "
                    "values, so that they pass or fail"
                )
        for warning in self._shared.lasting_warnings:
            terminalreporter.line(f"dryrun: warning: {warning}")
        if held := self._shared.simulator.progress()[2]:
            terminalreporter.line(
                f"dryrun: imports and shared fixtures reserved {_core.format_bytes(held)}, "
                "which no test's budget counts"
            )


def _settings(item: pytest.Item) -> dict[str, Any]:
    """The closest marker wins, setting by setting."""
    settings: dict[str, Any] = {}
    for marker in item.iter_markers("dryrun"):
        if marker.args or set(marker.kwargs) - {*_LIMITS, *_CARD_OPTIONS}:
            pytest.fail(
                "the dryrun marker takes only budget=, max_compilations=, strict=, device= and "
                "compute=",
                pytrace=False,
            )
        settings = {**marker.kwargs, **settings}
    return settings
