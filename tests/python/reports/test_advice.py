"""Advice and growth, for real PyTorch programs."""

import sys

import torch

import dryrun
from dryrun import _core


def train(lengths, kept=None):
    model = torch.nn.Sequential(
        torch.nn.Linear(1024, 8192),
        torch.nn.GELU(),
        torch.nn.Dropout(),
        torch.nn.Linear(8192, 1024),
    ).npu()
    optimizer = torch.optim.AdamW(model.parameters())
    for length in lengths:
        output, line = model(torch.empty(length, 1024, device="npu")), sys._getframe().f_lineno
        output.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        if kept is not None:
            kept.append(output.detach())
    return f"{__file__}:{line}"


def test_each_advised_setting_does_what_the_advice_says(monkeypatch):
    def run_with(settings):
        monkeypatch.setenv("PYTORCH_NPU_ALLOC_CONF", settings)
        with dryrun.simulate("910b3", budget="20GiB") as run:
            train(range(60_000, 120_001, 10_000))
        return run.report

    report = run_with("")
    rank = report.ranks[0]
    assert not report.fits
    best = rank.advice.alternatives[0]
    assert (best.alloc_conf, best.fits) == ("expandable_segments:True", True)
    assert "PYTORCH_NPU_ALLOC_CONF=expandable_segments:True saves" in _core.render_text(
        report.SerializeToString()
    )
    for advised in rank.advice.alternatives:
        rerun = run_with(advised.alloc_conf)
        assert rerun.fits == advised.fits
        assert rank.peak_reserved_bytes - rerun.ranks[0].peak_reserved_bytes == advised.saved_bytes


def test_kept_outputs_are_flagged_at_their_line():
    # Python respecialises its bytecode over the first dozens of passes.
    for steps in (3, 10, 40):
        with dryrun.simulate() as run:
            line = train([64] * steps, kept=[])
        (growth,) = run.report.ranks[0].growth
        # 64 by 1024 floats, and the allocator's pad.
        assert (growth.location, growth.bytes_per_step) == (line, 2**18 + 512)


def test_a_healthy_run_with_longer_and_longer_batches_has_no_growth(card):
    train([64, 128, 256, 512])
    assert not card.report.ranks[0].growth
