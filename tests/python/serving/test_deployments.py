"""Loads, their latencies, and `dryrun plan --mode serve`. None of this needs vLLM."""

import json

import pytest
from support import ROOT

from dryrun import messages
from dryrun.serving import load
from dryrun.serving.meter import Meter

LLAMA = ROOT / "examples/llama-3-8b.json"


def served_in_turn(text):
    """By an engine that takes one second for each token of its oldest request."""
    wanted, meter, queue = load.parse(text), Meter(), []

    def step():
        meter.now += 1
        name = queue.pop(0)
        meter.produce(name, 1)
        if name not in queue:
            meter.end(name)

    load.offer(wanted, meter, lambda name: queue.extend([name] * wanted.output), step)
    meter.describe(serving := messages.Serving(), from_clients=False)
    return serving.load


def test_requests_that_come_at_once_wait_for_each_other():
    served = served_in_turn("requests=3,output=4")
    assert (served.seconds, served.output_tokens_per_second, served.concurrency) == (12, 1, 3)
    assert (served.first_token.p50, served.first_token.mean) == (5, (1 + 5 + 9) / 3)
    assert (served.each_later_token.p99, served.whole_request.p50) == (1, 8)


def test_a_request_that_is_held_back_counts_from_when_it_is_sent():
    served = served_in_turn(" Requests = 5, output=4 concurrency=1,")
    assert (served.seconds, served.first_token.p99, served.concurrency) == (20, 1, 1)


def test_random_arrivals_wait_as_queueing_theory_says():
    served = served_in_turn("requests=20000,output=1,rate=0.5")
    # In an M/D/1 queue the mean wait is load / (2 * (1 - load)) service times.
    assert served.first_token.mean == pytest.approx(1 + 0.5, rel=0.03)
    assert served.requests_per_second == pytest.approx(0.5, rel=0.03)


@pytest.mark.parametrize(
    "text", ["rate=0", "rate=nan", "input=1.5", "qps=3", "requests", "output=-1"]
)
def test_a_bad_load_is_named(shell, text):
    result = shell.dryrun("run", "--load", text, "true")
    assert result.status == 2 and text.partition("=")[0] in result.stderr


def plan(shell, model, *options, status=0):
    result = shell.dryrun("plan", model, "--mode", "serve", "--json", "plan.json", *options)
    assert result.status == status, result.stderr
    return json.loads((shell.folder / "plan.json").read_text())["serving"]


def test_the_cache_is_that_of_a_real_start_up(shell):
    """Qwen3-0.6B on an A3 die, from vllm-ascend's Quickstart."""
    config = {"model_type": "qwen3", "vocab_size": 151936, "hidden_size": 1024, "head_dim": 128}
    config |= {"intermediate_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 16}
    config |= {"num_key_value_heads": 8, "tie_word_embeddings": True}
    config |= {"max_position_embeddings": 40960}
    options = "--device 910c --cards 1 --batched-tokens 8192 --load requests=1,concurrency=1"
    (card,) = plan(shell, shell.write(json.dumps(config), "config.json"), *options.split())
    assert int(card["weight_bytes"]) / 2**30 == pytest.approx(1.1397, rel=0.001)
    assert int(card["kv_cache_tokens"]) == pytest.approx(514_688, rel=0.005)


def test_a_token_takes_the_time_of_reading_the_weights_and_the_cache(shell):
    options = "--cards 1 --load requests=32,concurrency=32,input=1024,output=2048"
    (card,) = plan(shell, LLAMA, *options.split())
    # All weights but the input table, and on average 2,048 tokens of 128 KiB for each request.
    moved = 2 * (8.03e9 - 128256 * 4096) + 32 * 2048 * 2**17
    # Real products of a few rows read 1.25 TB a second.
    assert 1 < card["load"]["each_later_token"]["p50"] / (moved / 1.25e12) < 1.25


def test_a_target_limits_the_concurrency_and_then_needs_more_cards(shell):
    lengths = ("--load", "input=256,output=16")
    best = plan(shell, LLAMA, *lengths, "--cards", "1", "--tpot", "40")[0]["load"]
    assert best["each_later_token"]["p50"] <= 0.04 and 1 < int(best["concurrency"]) < 256
    # One card cannot read 15 GB in 10 ms.
    tried = {
        each["cards"]: each["shortfall"] for each in plan(shell, LLAMA, *lengths, "--tpot", "10")
    }
    assert (next(iter(tried)), tried[2], tried[1]) == (2, "", "tokens too slow")


def test_a_full_cache_preempts_and_every_request_still_ends(shell):
    options = "--cards 1 --utilization 0.28 --load requests=16,concurrency=16,input=128,output=1900"
    (card,) = plan(shell, LLAMA, *options.split())
    assert int(card["kv_cache_tokens"]) < 16 * 2028 and int(card["load"]["preemptions"]) > 0
    assert int(card["load"]["output_tokens"]) == 16 * 1900


def test_weights_that_leave_no_cache_will_not_do(shell):
    tried = plan(shell, ROOT / "examples/qwen2.5-72b.json", "--cards", "2", status=3)
    assert [each["shortfall"] for each in tried] == ["no room for one request"] * 2


@pytest.mark.parametrize(
    "options", ["--tpot 5", "--dtype w8a8", "--mode serve --checkpointing", "--load rate=1"]
)
def test_an_option_of_another_mode_is_refused(shell, options):
    result = shell.dryrun("plan", LLAMA, *options.split())
    assert result.status == 2 and "--mode serve" in result.stderr


def test_copies_share_a_rate_and_a_queue_that_grows_will_not_do(shell):
    # A prompt is 1,024 * 2 * 7e9 operations, which a card of 313 TFLOPS does 22 times a second.
    options = ("--load", "rate=40,input=1024,output=4", "--batch", "8", "--cards")
    (alone,) = plan(shell, LLAMA, *options, "1", status=3)
    assert alone["shortfall"] == "cannot keep up"
    copy = next(each for each in plan(shell, LLAMA, *options, "8") if each["cards"] == 1)
    assert not copy["shortfall"]
    assert (
        copy["load"]
        == plan(shell, LLAMA, options[0], options[1].replace("=40", "=5"), *options[2:], "1")[0][
            "load"
        ]
    )


def test_a_number_of_requests_alone_comes_at_once(shell):
    (card,) = plan(shell, LLAMA, "--cards", "1", "--load", "requests=7,output=2")
    assert (int(card["load"]["requests"]), int(card["load"]["concurrency"])) == (7, 7)


def test_settings_that_vllm_refuses_will_not_do(shell):
    (card,) = plan(shell, LLAMA, "--cards", "1", "--utilization", "1", status=3)
    assert "--utilization" in card["shortfall"]
    result = shell.dryrun("plan", LLAMA, "--mode", "serve", "--batched-tokens", "100")
    assert result.status == 2 and "--batch" in result.stderr
