"""Seeded mutations of valid files are read or refused. `make fuzz` runs many more rounds."""

import contextlib
import copy
import json
import os
import pickle
import random

import pytest

from dryrun import _core
from dryrun.errors import SetupError
from dryrun.reports import report_file, snapshots

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "200"))
ODD = [None, True, -1, 0, 1, 9, 2**31, 2**63, 1e308, float("nan"), "", "oom", "\udc80", [], {}]


def mutated(value, chance):
    """A copy in which a few fields are missing, or hold something else."""
    value = copy.deepcopy(value)
    for _ in range(chance.randint(1, 3)):
        holder, key, inner = None, None, value
        while isinstance(inner, dict | list) and inner and (key is None or chance.random() < 0.9):
            keys = list(inner) if isinstance(inner, dict) else range(len(inner))
            holder, key = inner, chance.choice(keys)
            inner = holder[key]
        if holder is not None and chance.random() < 0.2:
            del holder[key]
        elif holder is not None:
            holder[key] = copy.copy(chance.choice(ODD))
    return value


def files(value, encode, path):
    chance = random.Random(os.environ.get("FUZZ_SEED", "1"))
    for _ in range(ROUNDS):
        data = bytearray(encode(mutated(value, chance)))
        if chance.random() < 0.2:
            data[chance.randrange(len(data))] = chance.randrange(256)
        path.write_bytes(data)
        yield path


@pytest.fixture
def used_card(card):
    import torch

    torch.npu.memory._record_memory_history()
    kept = [torch.empty(size * 2**20, device="npu") for size in (1, 8, 3)]
    del kept[1]
    torch.npu.empty_cache()
    kept.append(torch.randn(2**35, device="npu").sum().item())
    return card


def test_snapshots(used_card, tmp_path):
    valid = snapshots.to_pytorch(used_card.simulator.snapshot(True))
    for record in (*valid["device_traces"][0], *valid["segments"]):
        record["frames"] = record["frames"][:1]
    replayed = 0
    for path in files(valid, pickle.dumps, tmp_path / "snapshot"):
        with contextlib.suppress(ValueError):
            recording, settings = snapshots.read(path)
            replayed += _core.render_text(_core.replay(recording, None, None, settings)) != ""
    assert 0 < replayed < ROUNDS


def test_reports(used_card, tmp_path):
    valid = used_card.report.SerializeToString()
    fields = json.loads(_core.render_json(valid))
    compared = 0
    for path in files(fields, lambda value: json.dumps(value).encode(), tmp_path / "report"):
        try:
            report = report_file.read(path).SerializeToString()
        except SetupError:
            continue
        assert _core.render_text(report).startswith("dryrun: ")
        with contextlib.suppress(ValueError):
            compared += _core.compare(valid, report, 0, 5.0, None)[1] in (0, 1, 3)
    assert 0 < compared < ROUNDS
