"""What counts as a step, where --steps stops, and what the report then says."""

import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import dryrun
from dryrun import _core


def text_of(run):
    return _core.render_text(run.report.SerializeToString())


def codes(run):
    return {note.code for note in run.report.typed_notes}


def layer():
    return nn.Linear(64, 64, device="npu")


def rows(count):
    return torch.randn(count, 64, device="npu")


def update(model, optimizer, count=8):
    model(rows(count)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def test_a_run_that_was_cut_short_says_so_and_shows_what_it_could_miss():
    with dryrun.simulate(steps=3) as run:
        generator, critic, kept = layer(), layer(), []
        first = torch.optim.Adam(generator.parameters())
        second = torch.optim.Adam(critic.parameters())
        for index in range(10):
            update(generator, first, 8 + index)
            kept.append(torch.empty(2**30 - 32, dtype=torch.uint8, device="npu"))
        update(critic, second)
    assert text_of(run).startswith("dryrun: FITS on 910b3 in the first 3 steps: ")
    (growth,) = run.report.ranks[0].growth
    assert growth.bytes_per_step == 2**30
    (idle,) = (note for note in run.report.typed_notes if note.code == "idle_optimizer")
    assert __file__ in idle.text
    assert "Linear, 3 calls: from [8, 64] to [10, 64]" in text_of(run)
    assert "inputs_varied" in codes(run)


def test_calls_of_a_model_are_steps_when_nothing_trains():
    with dryrun.simulate(steps=4) as run, torch.no_grad():
        encoder, head, kept = nn.Sequential(layer(), nn.ReLU(), layer()), layer(), []
        for _ in range(50):
            kept.append(head(encoder(rows(4096))))
    assert (run.report.steps, len(kept)) == (4, 4)
    assert run.report.step_kind == run.report.FORWARD_CALL
    assert [each.module for each in run.report.inputs] == ["Linear", "Sequential"]
    assert run.report.ranks[0].growth and run.report.ranks[0].estimated_step_seconds > 0
    assert "optimizer" not in text_of(run) and "inputs_varied" not in codes(run)


@pytest.mark.parametrize("optimizer_first", [True, False])
def test_evaluation_and_accumulation_do_not_use_up_the_steps(optimizer_first):
    updates = 0
    with dryrun.simulate(steps=2) as run:
        model = nn.Sequential(layer(), layer())
        optimizer = torch.optim.Adam(model.parameters()) if optimizer_first else None
        with torch.no_grad():
            for _ in range(5):
                model(rows(8))
        optimizer = optimizer or torch.optim.Adam(model.parameters())
        for _ in range(10):
            for _ in range(4):
                model(rows(8)).sum().backward()
            updates += 1
            optimizer.step()
    assert updates == run.report.steps == 2
    assert run.report.step_kind == run.report.OPTIMIZER_STEP and run.report.ranks[0].peak.step <= 2


def test_a_loop_with_backward_and_no_optimizer_is_not_inference(card):
    model = layer()
    for _ in range(3):
        checkpoint(model, rows(8), use_reentrant=False).sum().backward()
    assert card.report.steps == 0 and "few_steps" in codes(card)
    assert card.report.inputs[0].calls == 3


def test_marks_replace_every_other_count():
    dryrun.step()
    updates = 0
    with dryrun.simulate(steps=3) as run:
        model = layer()
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(10):
            for _ in range(2):
                update(model, optimizer)
                updates += 1
            dryrun.step()
    assert (run.report.steps, run.report.step_kind, updates) == (3, run.report.MARKED_STEP, 6)


def generate(tokens):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        hidden_size=256,
        intermediate_size=256,
        num_hidden_layers=4,
        num_attention_heads=4,
        vocab_size=128,
    )
    model = LlamaForCausalLM(config).npu()
    prompt = torch.ones(8, 64, dtype=torch.int64, device="npu")
    model.generate(prompt, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False)


def test_generation_counts_tokens_and_has_a_kv_cache(card):
    generate(6)
    report = card.report
    assert (report.steps, report.step_kind) == (6, report.GENERATED_TOKEN)
    # Keys and values of four layers for the prompt, in floats.
    assert report.ranks[0].peak.kv_cache_bytes == pytest.approx(2 * 4 * 8 * 64 * 256 * 4, rel=0.01)
    assert "KV cache" in text_of(card) and "optimizer" not in text_of(card)
    assert "input_ids [8, 64]" in report.inputs[0].largest
    assert "Memory grows" not in text_of(card) and "inputs_varied" not in codes(card)


def test_stopping_a_generation_is_warned_of():
    with dryrun.simulate(steps=3) as run:
        generate(6)
    assert run.report.steps == 3 and "generation_cut_short" in codes(run)


def test_a_cache_that_a_model_keeps_is_not_a_parameter(card):
    class Decoder(nn.Linear):
        def __init__(self):
            super().__init__(64, 64)
            self.register_buffer("k_cache", torch.zeros(2**18 - 8))

    with torch.no_grad():
        Decoder().npu()(rows(1))
    assert card.report.ranks[0].peak.kv_cache_bytes == 2**20


def test_watching_leaves_no_trace_on_a_model(card):
    model = layer()
    with pytest.raises(RuntimeError, match=r"must have same reduction dim|shapes cannot"):
        model(torch.randn(3, 5, device="npu"))
    compiled = torch.compile(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*global hooks")
        for _ in range(3):
            compiled(rows(8))
    assert not model._forward_hooks and not compiled._forward_hooks
    assert (card.report.steps, card.report.compilations.count) == (3, 1)
    function = torch.compile(lambda x: model(x) + 1, fullgraph=True)
    for _ in range(3):
        function(rows(8))
    assert card.report.compilations.count == 2


def train_until_settled(count_at, kept=None):
    with dryrun.simulate(steps="auto") as run:
        model = layer()
        optimizer = torch.optim.Adam(model.parameters())
        for index in range(40):
            update(model, optimizer, count_at(index))
            if kept is not None:
                kept.append(rows(1))
    return run


def test_auto_stops_once_memory_has_settled_with_the_whole_runs_peak():
    run = train_until_settled(lambda _: 4096)
    assert run.report.steps < 8 and "settled" in codes(run)
    with dryrun.simulate() as whole:
        model = layer()
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(40):
            update(model, optimizer, 4096)
    early, late = (each.report.ranks[0] for each in (run, whole))
    assert early.peak_reserved_bytes == late.peak_reserved_bytes
    assert early.peak_allocated_bytes == late.peak_allocated_bytes


@pytest.mark.parametrize(("steps", "expected_turns"), [("auto", 2), (8, 1)])
def test_an_optimizer_that_seldom_runs_is_waited_for_or_warned_of(steps, expected_turns):
    turns = 0
    with dryrun.simulate(steps=steps) as run:
        critic, generator = layer(), layer()
        often, seldom = (torch.optim.Adam(each.parameters()) for each in (critic, generator))
        for index in range(40):
            update(critic, often)
            if index % 10 == 0:
                turns += 1
                update(generator, seldom)
    assert turns == expected_turns
    assert ("new_optimizer" in codes(run)) == (turns == 1)


def test_auto_warns_when_it_ends_inference():
    with dryrun.simulate(steps="auto") as run, torch.no_grad():
        model = torch.nn.Linear(8, 8).npu()
        for _ in range(40):
            model(torch.empty(8, 8, device="npu"))
    assert {"settled", "inference_cut_short"} <= set(codes(run))


@pytest.mark.parametrize(
    ("count_at", "kept"), [(lambda index: 8 + (index == 1), None), (lambda _: 8, [])]
)
def test_auto_goes_on_if_shapes_have_varied_or_memory_leaks(count_at, kept):
    run = train_until_settled(count_at, kept)
    assert run.report.steps == 40 and "settled" not in codes(run)
