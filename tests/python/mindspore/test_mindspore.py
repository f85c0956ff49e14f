"""MindSpore programs in this process, each on a fresh card.

MindSpore needs NumPy 1, so these tests have an environment of their own.
"""

import importlib.util
import os
import re

import numpy as np
import pytest

import dryrun

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("mindspore") is None, reason="MindSpore is not in this environment"
)
GIB = 2**30


@pytest.fixture
def ms(card):
    import mindspore

    mindspore.set_device("Ascend")
    return mindspore


def on_card(*element_counts):
    """What float32 tensors take: 32 bytes of padding each, then whole units of 512."""
    return sum(-(-(4 * count + 32) // 512) * 512 for count in element_counts)


def train(ms, model, optimizer, inputs, steps=2):
    gradient = ms.value_and_grad(lambda x: model(x).sum(), None, optimizer.parameters)
    for _ in range(steps):
        optimizer(gradient(inputs)[1])


def mlp(ms):
    return ms.nn.SequentialCell(ms.nn.Dense(784, 256), ms.nn.ReLU(), ms.nn.Dense(256, 10))


MLP = (784 * 256, 256, 256 * 10, 10)


def test_an_mlp_has_hand_derived_bytes(ms, card):
    model = mlp(ms)
    train(ms, model, ms.mint.optim.AdamW(model.trainable_params()), ms.mint.ones((32, 784)))
    rank = card.report.ranks[0]
    assert (card.report.steps, rank.peak.phase) == (2, "optimizer")
    assert rank.peak.parameter_bytes == rank.peak.gradient_bytes == on_card(*MLP)
    # Two moments, the step counter and its increment.
    assert rank.peak.optimizer_state_bytes == on_card(*MLP, *MLP, 1, 1)
    assert rank.peak.modules[0].name == "SequentialCell.*"
    assert rank.peak.location.startswith(__file__)
    assert rank.peak_allocated_bytes == ms.runtime.max_memory_allocated()
    assert rank.peak_reserved_bytes == ms.runtime.max_memory_reserved()


def test_a_cnn_has_hand_derived_bytes(ms, card):
    nn = ms.nn
    model = nn.SequentialCell(
        nn.Conv2d(3, 16, 3),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.MaxPool2d(2, 2),
        nn.Conv2d(16, 32, 3, has_bias=True),
        nn.Flatten(),
        nn.Dense(32 * 8 * 8, 10),
    ).set_train()
    train(ms, model, ms.mint.optim.AdamW(model.trainable_params()), ms.mint.ones((4, 3, 16, 16)))
    trained = (16 * 3 * 9, 16, 16, 32 * 16 * 9, 32, 2048 * 10, 10)
    peak = card.report.ranks[0].peak
    # The running mean and variance are parameters that are not trained.
    assert peak.parameter_bytes == on_card(*trained, 16, 16)
    assert peak.gradient_bytes == on_card(*trained)
    assert peak.optimizer_state_bytes == on_card(*trained, *trained, 1, 1)


def test_a_compiled_optimizer_has_hand_derived_bytes(ms, card):
    model = mlp(ms)
    train(ms, model, ms.nn.Momentum(model.trainable_params(), 0.1, 0.9), ms.mint.ones((1, 784)))
    peak = card.report.ranks[0].peak
    assert card.report.steps == 2
    assert peak.parameter_bytes == peak.gradient_bytes == on_card(*MLP)
    # The velocity, and the step counter, learning rate and momentum.
    assert peak.optimizer_state_bytes == on_card(*MLP, 1, 1, 1)


def test_steps_inside_a_compiled_function_count_and_can_be_limited(ms):
    model = ms.nn.Dense(4, 4)
    optimizer = ms.nn.SGD(model.trainable_params())

    def loss(x):
        return model(x).sum()

    gradient = ms.grad(loss, None, optimizer.parameters)

    @ms.jit
    def step(x):
        return optimizer(gradient(x))

    started = 0
    with dryrun.simulate(steps=3) as run:
        for started in range(1, 10):  # noqa: B007
            step(ms.mint.ones((2, 4)))
    assert (started, run.report.steps) == (3, 3)
    assert any("one compiled graph" in note for note in run.report.notes)


def test_jit_compiles_once_for_each_signature(ms, card):
    @ms.jit
    def double_if_positive(x):
        if x.sum() > 0:
            return x * 2
        return x

    for rows, dtype in [(2, ms.float32), (2, ms.float32), (3, ms.float32), (2, ms.float16)] * 2:
        result = double_if_positive(ms.mint.ones((rows, 2), dtype=dtype))
    graphs = card.report.compilations.graphs
    assert [(graph.kind, graph.reason.rpartition("positive")[2]) for graph in graphs] == [
        ("graph", "(float32[2, 2])"),
        ("recompile", "(float32[3, 2])"),
        ("recompile", "(float16[2, 2])"),
    ]
    assert graphs[0].location.startswith(__file__)
    assert result.tolist() == [[2, 2], [2, 2]]


def test_the_graph_engine_is_refused_by_name(ms):
    @ms.jit(backend="GE")
    def increment(x):
        return x + 1

    with pytest.raises(RuntimeError, match="cannot use MindSpore's GE backend"):
        increment(ms.mint.ones(2))


READS = {
    "asnumpy": lambda x: x.asnumpy(),
    "item": lambda x: x.item(),
    "tolist": lambda x: x.tolist(),
    "bool": lambda x: bool(x),
    "int": lambda x: int(x),
    "float": lambda x: float(x),
    "flush_from_cache": lambda x: x.flush_from_cache(),
    "is_contiguous": lambda x: x.is_contiguous(),
}


@pytest.mark.parametrize("operation", READS)
def test_a_host_read_warns_once_for_each_stack(ms, card, capsys, operation):
    product = ms.mint.ones((1, 4)) @ ms.mint.ones((4, 1))
    for _ in range(3):
        READS[operation](product)
    READS[operation](ms.Tensor([1.0]))
    reads = card.report.host_reads
    assert [(read.operation, read.count, read.guessed) for read in reads] == [
        (operation, 3, operation != "is_contiguous"),
        (operation, 1, False),
    ]
    assert reads[0].location == f"{__file__}:{READS[operation].__code__.co_firstlineno}"
    assert capsys.readouterr().err.count("host read") == 2


def test_printing_and_parameter_initialisation_do_not_warn(ms, card, capsys):
    product = ms.mint.ones((2, 2)) @ ms.mint.ones((2, 2))
    print(product, repr(product), f"{product}", product[0, 0])
    parameter = ms.Parameter(product)
    parameter.clone()
    ms.nn.AdamWeightDecay(mlp(ms).trainable_params())
    assert "host read" not in capsys.readouterr().err
    assert all(read.quiet for read in card.report.host_reads)
    assert card.report.host_reads[0].guessed


# Each is run by NumPy too. `m` is the module, and the tensors have shapes (2, 3) and (3,).
EXPRESSIONS = [
    "x * y - 2",
    "1 - x / y",
    "x.T[1:] + 0.5",
    "x[:, ::2] ** 2",
    "2 ** y",
    "(x > 0.1) * y",
    "m.where(x < y, x, -y)",
    "m.maximum(x, y).mean()",
    "m.sqrt(m.abs(x)).sum()",
    "m.logical_or(x >= 3, m.logical_not(x != y)).any()",
    "m.arange(2, 11, 3) % 5 - m.ones(3)",
    "m.zeros((2, 2)) + m.full((2,), 7)",
    "(y * 7).astype('int32') // 2",
    "(y / 3e4).astype('float16')",
    "(y * 1e5).astype('float16')",
]


@pytest.mark.filterwarnings("ignore:overflow")
def test_small_arithmetic_is_exact(ms, card):
    arrays = {"x": np.float32([[0.1, -2, 3], [4, 5.5, -6]]), "y": np.float32([0.25, -2, 3])}
    tensors = {name: ms.Tensor(array) for name, array in arrays.items()}
    for text in EXPRESSIONS:
        result = eval(text, {"m": ms.mint, **tensors}).asnumpy()
        np.testing.assert_allclose(result, eval(text, {"m": np, **arrays}), 1e-6, err_msg=text)
        assert not card.report.host_reads[0].guessed, text


def test_a_write_through_a_view_changes_only_its_part(ms, card):
    x = ms.mint.zeros((2, 3))
    x[:, 1] = 5
    x[0].add_(1)
    assert x.tolist() == [[1, 6, 1], [0, 5, 0]]
    x[1, :1] = (x @ x.T)[0, :1]
    assert x[0].tolist() == [1, 6, 1]
    x[0].copy_(ms.Tensor([7.0, 8.0, 9.0]))
    x[0].copy_(ms.mint.ones(3))
    assert x.tolist()[0] == [1, 1, 1]
    assert [read.guessed for read in card.report.host_reads] == [False, True, True]


def test_what_a_kernel_may_have_changed_is_a_guess(ms, card):
    norm = ms.mint.nn.BatchNorm1d(4).set_train()
    optimizer = ms.mint.optim.AdamW(norm.trainable_params())
    train(ms, norm, optimizer, ms.mint.ones((2, 4)), steps=1)
    out = ms.mint.zeros(4)
    out.normal_()
    untouched = ms.nn.Dense(1024, 1024).weight
    known = len(card.report.host_reads)
    norm.weight.tolist()
    norm.running_mean.tolist()
    out.tolist()
    ms.mint.empty(4).tolist()
    untouched.asnumpy()
    assert [read.guessed for read in card.report.host_reads[known:]] == [True] * 5


def test_guesses_describe_a_healthy_run(ms, card):
    logits = ms.mint.randn(512, 1000)
    assert 0 < ms.mint.nn.functional.cross_entropy(logits, logits.argmax(1)).item() < 10
    assert ms.mint.isfinite(logits).all()
    assert not ms.ops.isnan(logits).any()
    assert ms.amp.all_finite((logits,))
    choices = ms.mint.topk(logits[:, :8], 2)[1].asnumpy()
    assert np.bincount(choices.ravel()).tolist() == [128] * 8


def test_a_shape_that_depends_on_data_is_the_largest_and_says_so(ms, card):
    assert ms.mint.nonzero(ms.mint.randn(5, 4)).shape == (20, 2)
    assert [(read.operation, read.guessed) for read in card.report.host_reads] == [
        ("nonzero", True)
    ]


def test_workspaces_count(ms):
    x = ms.mint.empty((1024, 1024), dtype=ms.bfloat16)
    x @ x
    # Two matrices of 2 MiB, and the 20 MiB and 512 bytes that the profile has for such a product.
    assert ms.runtime.max_memory_allocated() == 24 * 2**20 + 4 * 512


def test_memory_functions_answer_from_the_simulated_pool(ms):
    x = ms.mint.empty(GIB - 32, dtype=ms.uint8)
    assert ms.runtime.memory_allocated() == ms.runtime.memory_reserved() == GIB
    assert re.search(r"Allocated memory +\| +1024 MB", ms.runtime.memory_summary())
    del x
    assert (ms.runtime.memory_allocated(), ms.runtime.memory_reserved()) == (0, GIB)
    ms.runtime.empty_cache()
    assert (ms.runtime.memory_reserved(), ms.runtime.max_memory_reserved()) == (0, GIB)
    ms.runtime.reset_peak_memory_stats()
    assert ms.runtime.max_memory_allocated() == ms.runtime.max_memory_reserved() == 0


def test_memory_is_still_counted_under_the_profiler(ms):
    with ms.profiler.profile(profile_memory=True):
        ms.mint.empty(GIB - 32, dtype=ms.uint8)
    assert ms.runtime.max_memory_allocated() == GIB


def test_a_job_past_the_budget_runs_on_and_shows_its_need(ms):
    with dryrun.simulate("910b4") as run:
        held = [ms.mint.empty(14 * GIB - 32, dtype=ms.uint8) for _ in range(2)]
    rank = run.report.ranks[0]
    # 29.49 GiB less 0.4 is 29,788.16 MiB; fifteen sixteenths are 27,926.4, and 10 more are kept.
    assert rank.dynamic_pool.budget_bytes == 27_916 * 2**20
    assert rank.dynamic_pool.peak_with_fragments_bytes == len(held) * 14 * GIB
    assert rank.headroom_bytes == rank.dynamic_pool.budget_bytes - 28 * GIB
    assert not run.report.fits
    assert rank.out_of_memory.location.startswith(__file__)


def test_oom_raise_gives_mindspores_own_error(ms):
    with (
        pytest.raises(RuntimeError, match="Allocate memory failed"),
        dryrun.simulate(oom="raise") as run,
    ):
        ms.mint.zeros(60 * GIB, dtype=ms.uint8)
    assert run.report.outcome == run.report.DIED_OF_OUT_OF_MEMORY


def test_vmm_can_be_turned_off_after_the_import(ms, card, monkeypatch):
    monkeypatch.setenv("MS_ALLOC_CONF", "enable_vmm:False")
    ms.mint.empty(GIB, dtype=ms.uint8)
    rank = card.report.ranks[0]
    assert not rank.dynamic_pool.vmm
    # The two first segments of 1 GiB are too short by the padding, and the next is doubled.
    assert rank.peak_reserved_bytes == 4 * GIB
    assert rank.dynamic_pool.peak_with_fragments_bytes == GIB + 512


@pytest.mark.parametrize("kind", ["ckpt", "safetensors"])
def test_a_checkpoint_can_be_read_back_and_replaces_nothing(ms, card, tmp_path, kind):
    name = f"model.{kind}"
    os.system(f"echo trained > {name}")
    model = ms.nn.Dense(2, 2, weight_init="ones")
    ms.save_checkpoint(model, name, format=kind, async_save=True)
    assert ms.load_checkpoint(name, format=kind)["weight"].tolist() == [[1, 1], [1, 1]]
    card.finish()
    assert (tmp_path / name).read_text() == "trained\n"


def test_the_card_is_refused_once_the_run_has_ended(ms, card):
    card.finish()
    with pytest.raises(RuntimeError, match="after its dry run has ended"):
        ms.mint.ones(2).asnumpy()


def test_a_large_checkpoint_leaves_its_weights_out_and_says_so(ms, card):
    ms.save_checkpoint(ms.nn.Dense(10_000, 10_000), "large.ckpt")
    assert list(ms.load_checkpoint("large.ckpt")) == ["bias"]
    assert any("without its large tensors" in note for note in card.report.notes)
