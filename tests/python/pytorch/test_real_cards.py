"""Figures and traces that were recorded on real cards."""

import csv
import json
import runpy
import struct
import sys

import pytest
from support import ROOT

import dryrun
from dryrun import _core, messages
from dryrun.reports import snapshots

PROGRAMS = ROOT / "benchmarks/programs"
with (PROGRAMS / "figures.csv").open() as file:
    FIGURES = list(csv.DictReader(file))

# One process runs them all: a card of each kind costs a process, and that is most of the time.
RUN_EACH = """
    import json, runpy, sys, dryrun
    peaks = []
    for program, arguments, device in json.loads(sys.argv[1]):
        sys.argv = [program, *arguments.split()]
        with dryrun.simulate(device) as run:
            runpy.run_path(program)
        peaks.append(run.report.ranks[0].peak_allocated_bytes)
    print(json.dumps(peaks))
"""


def as_recorded(size):
    """Their source kept MiB in float32, which above 16 GiB moves in steps of 2,048 bytes."""
    return int(struct.unpack("f", struct.pack("f", size / 2**20))[0] * 2**20)


def test_exact_figures(shell):
    rows = [row for row in FIGURES if row["grade"] == "exact"]
    runs = [(str(PROGRAMS / row["program"]), row["arguments"], row["device"]) for row in rows]
    # The recordings are from releases that keep cuBLAS's workspace.
    result = shell.python(shell.write(RUN_EACH), json.dumps(runs), TORCH_CUBLAS_WORKSPACE_CACHE="1")
    assert result.status == 0, result.stderr
    peaks = [as_recorded(peak) for peak in json.loads(result.stdout)]
    assert peaks == [int(row["bytes"]) for row in rows]


@pytest.mark.parametrize(
    ("program", "tolerances"),
    [
        ("layer.py", {"peak_allocated_bytes": 0.001}),
        # Rules were fitted to these two, so they guard those rules and are no check of them.
        ("resnet50.py", {"peak_allocated_bytes": 0, "peak_reserved_bytes": 0.004}),
        ("alexnet_ddp.py", {"peak_allocated_bytes": 0.005, "peak_reserved_bytes": 0.02}),
    ],
)
def test_peaks_on_an_npu(program, tolerances, monkeypatch):
    import torch

    rows = [row for row in FIGURES if row["program"] == program and row["device"][:3] == "910"]
    first = rows[0]
    monkeypatch.setattr(sys, "argv", [program, *first["arguments"].split()])
    cards = int(first["cards"]) if first["cards"] else None
    with dryrun.simulate(first["device"], stack=first["stack"], cards=cards) as run:
        runpy.run_path(str(PROGRAMS / program))
        if cards:
            torch.distributed.destroy_process_group()
    real = {row["counter"]: int(row["bytes"]) for row in rows}
    for counter, tolerance in tolerances.items():
        assert getattr(run.report.ranks[0], counter) == pytest.approx(real[counter], rel=tolerance)


def test_every_request_of_a_profiled_language_model(ground_truth):
    benchmark = runpy.run_path(str(ROOT / "benchmarks/profile_requests.py"))
    recording = benchmark["folder"].read(ground_truth / "ascend-profiles/llm-rank2")
    step = benchmark["last_step"](benchmark["REBUILT"]["llm-rank2"])
    blocks = benchmark["compare"](recording, step).blocks
    assert len(blocks) == 3226
    assert [block for block, _, predicted in blocks if not predicted] == []


def test_every_trace_replays_to_its_recorded_addresses(ground_truth):
    replays = {}
    for path in ground_truth.glob("snapshots/*.pickle"):
        recording, settings = snapshots.read(path)
        report = messages.Report.FromString(_core.replay(recording, None, None, settings))
        replay = replays[path.stem] = report.ranks[0].replay
        assert not replay.first_divergence, path.name
        assert replay.matching_addresses == replay.requests
        assert replay.matching_segment_events == replay.segment_events
    resnet = replays["npu-resnet50-train-empty"]
    assert (resnet.requests, resnet.segment_events) == (3216, 52)


def test_what_capture_records_can_be_compared(shell, root):
    shell.write("import torch; torch.empty(2**25, dtype=torch.uint8, device='npu')", "job.py")
    assert shell.dryrun("run", root / "benchmarks/capture.py", "mine.csv", "job.py").status == 0
    compared = shell.python(root / "benchmarks/accuracy.py", "--figures", "mine.csv").stdout
    assert "| 33,554,944 | 33,554,944 | none |" in compared
    assert len(list(shell.folder.glob("mine-job-*.pickle"))) == 1
