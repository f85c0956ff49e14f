"""The job that `dryrun plan` runs, in this process. test_planner_docs.py runs the command."""

import json
import sys

import pytest

import dryrun
from dryrun.commands import plan
from dryrun.errors import SetupError

LLAMA = {
    "model_type": "llama",
    "vocab_size": 32768,
    "hidden_size": 4096,
    "intermediate_size": 8192,
    "num_hidden_layers": 2,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
}
EMBEDDING = 32768 * 4096
# Query and output, key and value, and the three of the MLP.
LAYERS = 2 * 4096 * (2 * 4096 + 2 * 512 + 3 * 8192)
PARAMETERS = 2 * EMBEDDING + LAYERS


@pytest.fixture
def planned(tmp_path, monkeypatch):
    def run(config, *options, cards=1):
        path = tmp_path / "config.json"
        path.write_bytes(config if isinstance(config, bytes) else json.dumps(config).encode())
        recipe = plan.plan.make_context("plan", [str(tmp_path), "--length", "64", *options]).params
        plan._complete(recipe)
        monkeypatch.setattr(sys, "argv", ["plan", json.dumps(recipe)])
        with dryrun.simulate(cards=cards) as dry_run:
            from dryrun.commands import planned_program

            planned_program.main()
        return dry_run.report

    return run


def close_to(size):
    return pytest.approx(size, rel=0.01)


@pytest.mark.parametrize(
    ("options", "cards", "bytes_each"),
    [([], 1, 2), (["--mixed-precision", "--checkpointing"], 1, 4), (["--dtype", "fp32"], 4, 1)],
)
def test_training_holds_weights_and_two_moments(planned, options, cards, bytes_each):
    report = planned(LLAMA, *options, cards=cards)
    assert report.steps == 3
    assert report.ranks[0].peak.parameter_bytes == close_to(bytes_each * PARAMETERS)
    assert report.ranks[0].peak.optimizer_state_bytes == close_to(2 * bytes_each * PARAMETERS)


@pytest.mark.parametrize("cards", [1, 2])
def test_lora_trains_only_fp32_adapters(planned, cards):
    report = planned(LLAMA, "--mode", "lora", "--lora-rank", "8", cards=cards)
    adapters = 2 * 8 * (2 * (4096 + 4096) + 2 * (4096 + 512) + 3 * (4096 + 8192))
    state = report.ranks[0].peak.optimizer_state_bytes
    assert state == pytest.approx(2 * 4 * adapters / cards, rel=0.05)


def test_tied_weights_count_once(planned):
    report = planned(LLAMA | {"tie_word_embeddings": True}, "--mode", "inference")
    assert report.ranks[0].peak.parameter_bytes == close_to(2 * (EMBEDDING + LAYERS))


def test_tensor_parallelism_splits_the_layers_over_counts_that_divide_the_heads(planned):
    report = planned(LLAMA, "--mode", "inference", cards=4)
    assert report.ranks[0].peak.parameter_bytes == close_to(2 * (2 * EMBEDDING + LAYERS / 4))
    with pytest.raises(ValueError, match="8 cards do not divide the 4 key-value heads"):
        planned(LLAMA, "--mode", "inference", cards=8)


def test_what_is_left_out_is_said_and_a_windows_file_reads(planned):
    config = LLAMA | {"max_position_embeddings": 32, "quantization_config": {"bits": 4}}
    notes = "\n".join(planned(json.dumps(config).encode("utf-8-sig"), "--mode", "inference").notes)
    assert "at most 32 tokens" in notes
    assert "quantization is left out" in notes


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (b'{"model_type": ', "cannot read the configuration of"),
        ({"model_type": "novel"}, "knows no model_type 'novel'"),
        ({"model_type": "vit"}, "plan takes language models"),
        (LLAMA | {"num_hidden_layers": 10**4}, "over 1000 layers"),
    ],
)
def test_a_bad_configuration_gets_one_line(planned, config, message):
    with pytest.raises(SetupError, match=message):
        planned(config)
