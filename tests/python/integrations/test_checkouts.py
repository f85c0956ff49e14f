"""Frameworks that are not on PyPI, against real cards. docs/megatron.md has their set-up."""

import csv
import os
import runpy
import sys
from pathlib import Path

import pytest


@pytest.fixture
def checkout(monkeypatch):
    def named_by(variable):
        if not os.environ.get(variable):
            pytest.skip(f"{variable} does not name a checkout")
        monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        return Path(os.environ[variable]).resolve()

    return named_by


def test_mindspeed_llm_prints_the_peaks_of_its_baseline(checkout, root, ground_truth, tmp_path):
    folder = checkout("MINDSPEED_LLM")
    with (ground_truth / "mindspeed-llm.csv").open() as table:
        (case,) = (row for row in csv.DictReader(table) if row["case"].endswith("noop_layer"))
    run = runpy.run_path(root / "benchmarks/mindspeed_cases.py")["run"]
    error, row = run(case, folder, tmp_path, 900)
    assert error == pytest.approx(0, abs=0.02), row


def test_torchtitan_npu_allocates_what_a_real_run_did(checkout, root):
    folder = checkout("TORCHTITAN_NPU")
    benchmark = runpy.run_path(root / "benchmarks/torchtitan_qwen3.py")
    real = benchmark["REAL"]["Peak allocated, MiB"]
    assert benchmark["measure"](folder)[0] == pytest.approx(real, rel=0.02)
