"""Operator compilation, torch.compile and graph capture."""

import pytest
import torch
from torch import nn

import dryrun

MIB = 2**20


def train_encoder(lengths, device="910a", **options):
    with dryrun.simulate(device, **options) as run:
        model = nn.TransformerEncoderLayer(96, 4, 160, batch_first=True).npu()
        optimizer = torch.optim.SGD(model.parameters())
        for length in lengths:
            model(torch.randn(2, length, 96, device="npu")).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    return run.report


def test_varying_lengths_are_a_storm():
    compilations = train_encoder(range(33, 53)).compilations
    storm = compilations.storms[0]
    assert (storm.dimension, storm.distinct_sizes, storm.smallest_size, storm.largest_size) == (
        1,
        20,
        33,
        52,
    )
    assert storm.location.startswith(__file__)
    assert len(compilations.by_step) == 20
    # All twenty lengths pad to 64.
    assert compilations.count_with_buckets == train_encoder([64] * 20).compilations.count


def test_one_length_compiles_in_the_first_step_only():
    compilations = train_encoder([64] * 5).compilations
    assert not compilations.storms
    assert [step.name for step in compilations.by_step] == ["1"]
    assert compilations.cache_hits > compilations.count


def test_a_limit_on_compilations():
    assert train_encoder([40, 41], max_compilations=10).violations
    assert not train_encoder([40, 41], "910b3", max_compilations=0).violations


def test_each_shape_dtype_and_attribute_compiles_once(card):
    import torch_npu

    x, longer, half = (
        torch.empty(4, n, dtype=t, device="npu") for n, t in [(4, None), (5, None), (4, torch.half)]
    )
    x.softmax(0)
    assert card.report.compilations.count == 0
    torch_npu.npu_mish(x)
    assert card.report.compilations.count == 1
    torch.npu.set_compile_mode(jit_compile=True)
    for _ in range(3):
        x.softmax(0), x.softmax(1), longer.softmax(0), half.softmax(0)
    assert (card.report.compilations.count, card.report.compilations.cache_hits) == (5, 8)


@pytest.mark.parametrize("backend", ["inductor", "torchair"])
def test_dynamo_records_graphs_breaks_and_recompiles(card, backend):
    import torchair

    def function(x, weight):
        x = nn.functional.scaled_dot_product_attention(x @ weight, x, x, is_causal=True)
        torch._dynamo.graph_break()
        return x.sum()

    torch._dynamo.reset()
    config = torchair.CompilerConfig()
    config.experimental_config.frozen_parameter = True
    chosen = torchair.get_npu_backend(compiler_config=config) if backend == "torchair" else backend
    compiled = torch.compile(function, backend=chosen, dynamic=False)
    weight = torch.randn(8, 8, device="npu", requires_grad=True)
    for length in (4, 4, 6):
        compiled(torch.randn(1, 2, length, 8, device="npu"), weight).backward()
    events = card.report.compilations.graphs
    assert (
        sorted(event.kind for event in events)
        == ["graph"] * 2 + ["graph break"] * 2 + ["recompile"] * 2
    )
    assert all(event.location.startswith(__file__) for event in events)
    assert all("size mismatch" in event.reason for event in events if event.kind == "recompile")
    assert card.report.compilations.count == 4
    assert any("unfused" in note for note in card.report.notes)


def capture(work, **options):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph, **options):
        work()
    return graph


def temporary():
    torch.empty(32 * MIB, dtype=torch.uint8, device="npu").zero_()


def test_graphs_have_private_pools_unless_they_share(card):
    first = capture(temporary)
    shared = capture(temporary, pool=first.pool())
    assert torch.npu.memory_reserved() == 34 * MIB
    private = capture(temporary)
    temporary()
    private.replay()
    assert torch.npu.memory_reserved() == 3 * 34 * MIB
    del first, private
    torch.npu.empty_cache()
    assert torch.npu.memory_reserved() == 34 * MIB
    shared.reset()
    torch.npu.empty_cache()
    assert torch.npu.memory_reserved() == 0


def test_what_a_replay_writes_is_not_called_exact(card):
    counter = torch.zeros(1, device="npu")
    graph = capture(lambda: counter.add_(1))
    counter.zero_()
    graph.replay()
    counter.item()
    assert card.report.host_reads[0].guessed


def test_illegal_captures(card, monkeypatch):
    import torch_npu

    x = torch.ones(1, device="npu")
    with pytest.raises(RuntimeError, match="non-default stream"):
        torch.npu.NPUGraph().capture_begin()
    with pytest.raises(RuntimeError, match="captur"):
        capture(x.item)
    with pytest.raises(RuntimeError, match="aclop"):
        capture(lambda: torch_npu.npu_mish(x))
    with pytest.raises(RuntimeError, match="already owns"), torch.npu.graph(capture(temporary)):
        pass
    monkeypatch.setenv("TASK_QUEUE_ENABLE", "2")
    with dryrun.simulate(), pytest.raises(RuntimeError, match="TASK_QUEUE_ENABLE"):
        capture(temporary)


def test_a_graphed_module_trains_without_allocating_activations(card):
    x = torch.randn(4096, 256, device="npu")
    model = torch.npu.make_graphed_callables(
        nn.Sequential(nn.Linear(256, 256), nn.Tanh()).npu(), (x,)
    )
    before = torch.npu.memory_allocated()
    output = model(x)
    assert torch.npu.memory_allocated() == before
    output.sum().backward()
    assert model[0].weight.grad.shape == (256, 256)


def test_a_memory_pool_keeps_its_blocks_apart(card):
    pool = torch.npu.MemPool()
    with torch.npu.use_mem_pool(pool):
        temporary()
    temporary()
    assert torch.npu.memory_reserved() == 2 * 34 * MIB
    assert [segment["total_size"] for segment in pool.snapshot()] == [34 * MIB]


def test_a_released_torch_npu_refuses_flex_attention():
    from torch.nn.attention.flex_attention import flex_attention

    with dryrun.simulate(stack="cann-9.0"):
        query = torch.empty(1, 2, 128, 64, device="npu")
        with pytest.raises(ValueError, match="Found input tensors on npu"):
            flex_attention(query, query, query)
