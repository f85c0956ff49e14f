"""Declared patches: when they are made, and what happens when a library has moved a name."""

import gc
import importlib
import sys

import pytest

import dryrun
from dryrun import patching
from dryrun.errors import RunAborted, SetupError
from dryrun.patching import ACCURACY, SAFETY, SPEED, Replace, Wrap


@pytest.fixture
def library(tmp_path, monkeypatch):
    """An importable package `toy`, release 2.0."""
    (tmp_path / "toy").mkdir()
    (tmp_path / "toy/__init__.py").write_text("__version__ = '2.0+cpu'")
    (tmp_path / "toy/saving.py").write_text("def save(): return 'real'")
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda: importlib.import_module("toy.saving")
    for name in ("toy", "toy.saving"):
        sys.modules.pop(name, None)


def divert(original):
    return f"not {original()}"


def warnings(run):
    return [note for note in run.report.notes if "toy" in note]


def test_a_patch_waits_for_the_import_and_ends_with_the_run(library):
    with dryrun.simulate() as run:
        patching.apply(run, [Wrap(SAFETY, "toy.saving:save", divert)])
        assert "toy" not in sys.modules
        kept = library().save
        assert kept() == "not real"
    assert kept() == library().save() == "real" and not warnings(run)


MOVED = ["toy.saving:store", "toy.saving:Saver.save", "toy.storing:save"]


@pytest.mark.parametrize("target", MOVED)
def test_a_missing_safety_patch_stops_a_program_that_catches_errors(library, target):
    with pytest.raises(SetupError, match=f"toy 2.0.cpu has no {target}"), dryrun.simulate() as run:
        patching.apply(run, [Wrap(SAFETY, target, divert)])
        try:
            library()
        except Exception:
            pytest.fail("the program could go on")


@pytest.mark.parametrize("target", MOVED)
def test_a_missing_accuracy_patch_warns_and_a_missing_speed_patch_does_not(library, target):
    with dryrun.simulate() as run:
        patching.apply(run, [Replace(ACCURACY, target, 1), Replace(SPEED, "toy:fast", 1)])
        library()
    [warning] = warnings(run)
    assert warning.startswith("Warning:") and target in warning


@pytest.mark.parametrize("target", MOVED)
def test_a_missing_safety_patch_stops_every_import(library, target):
    with dryrun.simulate() as run:
        patching.apply(run, [Wrap(SAFETY, target, divert)])
        for _ in range(2):
            with pytest.raises(RunAborted, match=target):
                library()
    assert library().save() == "real"


def test_a_missing_patch_warns_in_the_runs_inside_too(library):
    with dryrun.simulate() as outer:
        patching.apply(outer, [Replace(ACCURACY, MOVED[0], 1)])
        for _ in range(2):
            with dryrun.simulate() as inner:
                library()
            assert len(warnings(inner)) == 1


def test_a_patch_is_only_for_its_releases(library):
    with dryrun.simulate() as run:
        patching.apply(
            run,
            [
                Wrap(SAFETY, "toy.storing:save", divert, releases="<2"),
                Wrap(SAFETY, "toy.saving:save", divert, releases="<2"),
                Wrap(SAFETY, "toy.saving:save", divert, releases="==2.0"),
            ],
        )
        assert library().save() == "not real"


def install_integration(folder, source):
    (folder / "toy_dryrun.py").write_text(source)
    (info := folder / "toy_dryrun-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: toy-dryrun\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[dryrun.integrations]\ntoy = toy_dryrun\n")
    sys.modules.pop("toy_dryrun", None)
    importlib.invalidate_caches()


def test_another_package_adds_an_integration(library, tmp_path):
    install_integration(
        tmp_path,
        "from dryrun.patching import SAFETY, Wrap\n"
        "PATCHES = [Wrap(SAFETY, 'toy.saving:save', lambda original: 'diverted')]\n"
        "def start(run): run.note('toy', 'The toy is simulated.')\n",
    )
    with dryrun.simulate() as run:
        assert library().save() == "diverted"
    assert "The toy is simulated." in run.report.notes


def test_a_broken_integration_is_named(library, tmp_path):
    install_integration(tmp_path, "1 / 0")
    with pytest.raises(SetupError, match=r"integration toy .*ZeroDivision"), dryrun.simulate():
        pass


@pytest.mark.parametrize("name", ["outputs", "page", "report_file", "snapshots"])
def test_modules_that_moved_keep_their_released_names(name):
    assert importlib.import_module(f"dryrun.{name}") is sys.modules[f"dryrun.reports.{name}"]


def test_a_run_that_has_ended_leaves_few_objects_behind():
    def objects_after(runs):
        for _ in range(runs):
            with dryrun.simulate():
                pass
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(1)
    assert objects_after(3) - before < 3 * 10_000
