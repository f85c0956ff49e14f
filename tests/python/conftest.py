"""Most tests share one process, each on a fresh virtual NPU. The rest run the command."""

import os

import pytest
from support import ROOT, Shell

import dryrun

# The default stack follows the installed PyTorch, and the tests run on several.
os.environ["DRYRUN_STACK"] = "cann-9.2"


@pytest.fixture
def card(tmp_path, monkeypatch):
    """A dry run on a 910B3, in an empty folder. Read `card.report`."""
    monkeypatch.chdir(tmp_path)
    with dryrun.simulate("910b3") as run:
        yield run


@pytest.fixture
def computing(tmp_path, monkeypatch):
    """As `card`, with real values."""
    monkeypatch.chdir(tmp_path)
    with dryrun.simulate("910b3", compute=True) as run:
        yield run


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def ground_truth():
    folder = ROOT.parent / "shared/ground-truth"
    if not folder.is_dir():
        pytest.skip("the measurements from real cards, ../shared/ground-truth, are missing")
    return folder


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path)
