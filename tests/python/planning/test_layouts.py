"""`dryrun plan --cards`: the space of layouts, the stage that it runs, and the search."""

import dataclasses
import json

import pytest

import dryrun
from dryrun import session
from dryrun.errors import SetupError
from dryrun.planning import arithmetic, model, search
from dryrun.planning.layouts import Job, Layout, every_layout

DENSE = model.Model(
    layers=4, hidden=4096, heads=32, key_heads=2, head_size=128, vocabulary=32768, width=16384
)
SPARSE = dataclasses.replace(DENSE, width=0, experts=4, chosen_experts=2, expert_width=4096)
# Qwen3-30B-A3B's configuration. Its makers give 30.5 billion parameters.
QWEN = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151936,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}


@pytest.fixture
def patched():
    """Runs inside another one start at once."""
    with dryrun.simulate():
        yield


def test_a_configuration_gives_the_published_size(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN), encoding="utf-8-sig")
    assert model.read(str(tmp_path)).parameters == pytest.approx(30.5e9, rel=0.002)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "deepseek_v3"}, "takes the model types llama"),
        ({"hidden_size": "2048"}, "hidden_size must be a whole number"),
        ({"num_hidden_layers": 10**6}, "from 1 to 1,000"),
        ({"mlp_only_layers": [0]}, "only some of its layers"),
        ({"num_key_value_heads": 5}, "32 heads do not suit"),
    ],
)
def test_a_model_that_cannot_be_planned_is_named(tmp_path, change, message):
    (tmp_path / "config.json").write_text(json.dumps(QWEN | change))
    with pytest.raises(SetupError, match=message):
        model.read(str(tmp_path))


def test_every_layout_uses_all_cards_and_the_whole_batch():
    layouts = list(every_layout(Job(SPARSE, 12, 24, 1024), 8))
    assert {(each.tensor, each.pipeline) for each in layouts} == {
        (1, 1),
        (1, 2),
        (1, 4),
        (2, 1),
        (2, 2),
    }
    for each in layouts:
        assert each.data * each.tensor * each.pipeline == 12
        assert each.data * each.micro_batch * each.micro_batches == 24
        assert each.stage_cards % each.expert == 0


@pytest.mark.parametrize(("stage", "whole"), [(1, 6), (2, 2), (3, 0)])
def test_state_follows_the_zero_formulas(patched, stage, whole):
    layout = Layout(Job(dataclasses.replace(DENSE, layers=32), 8, 8, 64), zero_stage=stage)
    peak = search.dry_run(layout, session.Options()).report.ranks[0].peak
    held = peak.parameter_bytes + peak.gradient_bytes + peak.optimizer_state_bytes
    expected = layout.job.model.parameters * (whole + (18 - whole) / 8)
    # Two layers may also be whole, in 2 + 4 bytes.
    assert 0 <= held - expected <= 12 * DENSE.dense_per_layer + 1e7


def test_a_pipeline_pays_for_its_bubble(patched):
    wide = dataclasses.replace(DENSE, vocabulary=128)
    alone = search.dry_run(Layout(Job(wide, 1, 64, 4096), zero_stage=0), session.Options())
    staged = search.dry_run(Layout(Job(wide, 4, 64, 4096), pipeline=4), session.Options())
    # Beside the bubble, each micro-batch's 32 MiB cross a link twice, at about 19 GB/s.
    expected = (alone.seconds / 4 + 64 * 2 * 2**25 / 19e9) * (1 + 3 / 64)
    assert staged.seconds == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize(("sizes", "memory"), [(DENSE, "13GiB"), (SPARSE, "20GiB")])
def test_the_search_picks_what_trying_everything_picks(patched, tmp_path, sizes, memory):
    (card := tmp_path / "small.textproto").write_text(f'base: "910b3" memory: "{memory}"')
    found = search.Search(Job(sizes, 4, 8, 4096), session.Options(device=str(card)))
    trials = list(found)
    everything = [search.dry_run(layout, found.options) for layout in found.layouts]
    assert all(arithmetic.least_bytes(each.layout) <= each.need for each in everything)
    assert len(trials) < len(everything) / 2
    assert not all(each.report.fits for each in everything)
    best = min(each.seconds for each in everything if each.report.fits)
    assert found.report(trials, None).throughput.step_seconds == best


def test_the_command_writes_its_table_and_files(shell):
    shell.write(json.dumps(QWEN | {"num_hidden_layers": 2}), "qwen.json")
    options = "--cards 2 --device h100 --tokens 1.5B --json plan.json --html plan.html"
    result = shell.dryrun("plan", "qwen.json", *options.split())
    assert result.status == 0, result.stderr
    best = json.loads((shell.folder / "plan.json").read_text())["layouts"][0]
    assert best["days"] * 86400 * best["throughput"]["tokens_per_second"] == pytest.approx(1.5e9)
    assert best["flags"] in result.stdout
    assert best["flags"] in (shell.folder / "plan.html").read_text()


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ("--cards 2", 3, "No layout fits"),
        ("--cards 7 --global-batch 8", 2, "any multiple of 7"),
        ("--cards 8 --mode lora", 2, "--mode does not go with --cards"),
        ("--cards 8 --tokens lots", 2, "no count such as 300B"),
        ("--cards 8 --device 310p", 2, "bfloat16"),
        ("--tokens 1T", 2, "need --cards"),
    ],
)
def test_what_cannot_be_planned_says_why(shell, options, status, message):
    result = shell.dryrun("plan", shell.write(json.dumps(QWEN), "qwen.json"), *options.split())
    assert result.status == status
    assert message in result.stdout + result.stderr
