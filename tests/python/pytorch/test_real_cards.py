"""Figures and traces that were recorded on real cards."""

import csv
import json
import struct

import pytest

import dryrun
from dryrun import _core, messages
from dryrun.reports import snapshots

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


def figures(folder, grade):
    with (folder / "figures.csv").open() as file:
        return [row for row in csv.DictReader(file) if row["grade"] == grade]


def as_recorded(size):
    """Their source kept MiB in float32, which above 16 GiB moves in steps of 2,048 bytes."""
    return int(struct.unpack("f", struct.pack("f", size / 2**20))[0] * 2**20)


def test_exact_figures(ground_truth, shell):
    rows = figures(ground_truth, "exact")
    runs = [
        (str(ground_truth / "programs" / r["program"]), r["arguments"], r["device"]) for r in rows
    ]
    # The recordings are from releases that keep cuBLAS's workspace.
    result = shell.python(shell.write(RUN_EACH), json.dumps(runs), TORCH_CUBLAS_WORKSPACE_CACHE="1")
    assert result.status == 0, result.stderr
    assert [as_recorded(peak) for peak in json.loads(result.stdout)] == [
        int(r["bytes"]) for r in rows
    ]


def test_resnet_on_an_npu(ground_truth):
    import runpy

    with dryrun.simulate("910b3") as run:
        runpy.run_path(str(ground_truth / "programs/resnet50_npu.py"))
    rows = figures(ground_truth, "close")
    assert rows
    for row in rows:
        assert getattr(run.report.ranks[0], row["counter"]) == pytest.approx(
            int(row["bytes"]), rel=0.005
        )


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
