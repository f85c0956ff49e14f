"""--compute: real values from the CPU, on a card that behaves as it does without them."""

import copy
import inspect

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dryrun


def guesses(run):
    return [read.location for read in run.report.host_reads if read.guessed]


def notes(run, code):
    return [note.text for note in run.report.typed_notes if note.code == code]


def next_line():
    return f"test_compute.py:{inspect.currentframe().f_back.f_lineno + 1}"


def train(model, inputs, device):
    model = copy.deepcopy(model).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-3)
    losses = []
    for _ in range(3):
        loss = model(inputs.to(device)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, {name: each.cpu() for name, each in model.state_dict().items()}


MODELS = {
    "convolutions": lambda: (
        nn.Sequential(
            nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.MaxPool2d(2), nn.Flatten(), nn.LazyLinear(40)
        ),
        torch.randn(4, 3, 64, 64),
    ),
    "transformer": lambda: (
        nn.Sequential(
            nn.Embedding(3000, 32),
            nn.TransformerEncoderLayer(32, 4, 64, dropout=0, batch_first=True),
            nn.Linear(32, 3000),
        ),
        torch.randint(3000, (2, 16)),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_training_follows_the_cpu_and_takes_the_same_memory_and_time(name):
    torch.manual_seed(0)
    model, inputs = MODELS[name]()
    model(inputs)
    with dryrun.simulate() as plain:
        train(model, inputs, "npu")
    with dryrun.simulate(compute=True) as computed:
        found = train(model, inputs, "npu")
    assert_close(found, train(model, inputs, "cpu"), rtol=1e-3, atol=1e-5)
    assert guesses(plain) and not guesses(computed)
    for field in ("peak_allocated_bytes", "peak_reserved_bytes", "estimated_step_seconds"):
        assert getattr(computed.report.ranks[0], field) == getattr(plain.report.ranks[0], field)
    assert "CPU's" in notes(computed, "computed_values")[0]


def test_the_card_still_refuses_and_pads(computing):
    import torch_npu

    with pytest.raises(RuntimeError, match="dilation"):
        nn.functional.max_pool2d(torch.ones(1, 1, 8, 8).npu(), 2, dilation=2)
    with pytest.raises(IndexError):
        torch.ones(300, 300).npu()[torch.tensor([300]).npu()]
    torch.npu.config.allow_internal_format = True
    values = torch.randn(300, 300)
    padded = torch_npu.npu_format_cast(values.npu(), 29)
    padded[0] = 0
    padded[1] = 5
    values[0], values[1] = 0, 5
    assert padded.untyped_storage().nbytes() == 304 * 304 * 4
    assert torch.equal(padded.cpu(), values)


def test_draws_follow_the_cards_seed_and_leave_the_hosts_alone(computing):
    def draw():
        torch.npu.manual_seed(1)
        return nn.functional.dropout(torch.randn(400, 400, device="npu"), 0.25).cpu()

    host = torch.get_rng_state()
    first = draw()
    assert torch.equal(first, draw()) and torch.equal(host, torch.get_rng_state())
    assert (first == 0).float().mean() == pytest.approx(0.25, abs=0.01)
    assert first.var() == pytest.approx(1 / 0.75, abs=0.03)
    assert not guesses(computing)


def test_dropout_has_the_gradient_of_its_own_mask_under_checkpointing(computing):
    x = torch.ones(100, 7, device="npu", requires_grad=True)
    y = checkpoint(lambda x: nn.functional.dropout(x, 0.5).square(), x, use_reentrant=False)
    y.sum().backward()
    assert torch.equal(x.grad, 2 * y) and set(y.flatten().tolist()) == {0, 4}


def test_memory_that_was_never_written_spoils_nothing(computing):
    cache = torch.empty(1000, 1000, device="npu")
    assert (cache[:, :2] * 0).sum().item() == 0
    cache[3] = torch.arange(1000.0)
    assert cache[3].sum().item() == 499500 and not guesses(computing)


def test_overlapping_arguments_and_dtypes_that_the_cpu_lacks(computing):
    x = torch.arange(5.0).npu()
    x[1:].copy_(x[:-1])
    assert x.tolist() == [0, 0, 1, 2, 3]
    half = torch.ones(1, 1, 2, 2, 2, dtype=torch.half).npu()
    assert nn.functional.avg_pool3d(half, 2).item() == 1 and not guesses(computing)


def test_past_the_limit_the_run_says_so_once_and_guesses(capfd):
    with dryrun.simulate(compute=True, compute_limit="64MiB") as run:
        assert (torch.arange(2.0**20).npu() * 2)[5].item() == 10
        line = next_line()
        large = [torch.randn(2**25, device="npu") for _ in range(2)]
        large[1].sum().item()
    (note,) = notes(run, "compute_limit")
    assert line in note and len(guesses(run)) == 1
    assert capfd.readouterr().err.count("values need more than 64.00 MiB") == 1


def test_host_weights_past_the_limit_are_guesses_on_the_card():
    with dryrun.simulate(compute=True, compute_limit="1MiB") as run:
        nn.Linear(1024, 1024).npu().weight[0, 0].item()
    assert notes(run, "compute_limit") and guesses(run)


def test_an_operator_is_computed_by_its_cpu_kernel_or_named(computing):
    library = torch.library.Library("computed", "DEF")
    for name in ("doubled", "opaque"):
        library.define(f"{name}(Tensor x) -> Tensor")
        library.impl(name, torch.empty_like, "Meta")
    library.impl("doubled", lambda x: 2 * x, "CPU")
    x = torch.ones(3).npu()
    assert torch.ops.computed.doubled(x).tolist() == [2, 2, 2] and not guesses(computing)
    line = next_line()
    results = [torch.ops.computed.opaque(x) for _ in range(2)]
    (note,) = notes(computing, "no_reference")
    assert line in note and "opaque" in note
    results[0].tolist()
    assert guesses(computing)


def test_a_replay_computes_on_the_inputs_of_its_time(computing):
    x, total = torch.zeros(300, 300).npu(), torch.zeros(()).npu()
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        y = (x + 1).square()
        total += y[0, 0]
    for value in (1, 2):
        x.fill_(value)
        graph.replay()
    assert (y.mean().item(), total.item()) == (9, 4 + 9) and not guesses(computing)
    graph.update([])
    graph.replay()
    total.item()
    assert guesses(computing) and notes(computing, "uncomputed")


def test_a_graphed_module_has_the_cpus_gradients(computing):
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)
    graphed = torch.npu.make_graphed_callables(
        copy.deepcopy(layer).npu(), (torch.ones(2, 4).npu(),)
    )
    graphed(x.npu()).square().sum().backward()
    layer(x).square().sum().backward()
    assert_close(graphed.weight.grad.cpu(), layer.weight.grad)


def test_checkpoints_hold_real_values_and_the_users_file_stays(tmp_path):
    import safetensors.torch

    (tmp_path / "old.pt").write_text("mine")
    with dryrun.simulate(compute=True):
        state = {"drawn": torch.randn(600, 600).npu(), "ones": torch.ones(600, 600, device="npu")}
        torch.save(state, tmp_path / "old.pt")
        safetensors.torch.save_file(state, tmp_path / "new.safetensors")
        loaded = torch.load(tmp_path / "old.pt", map_location="cpu")
        assert_close(loaded, state, check_device=False)
        assert_close(safetensors.torch.load_file(tmp_path / "new.safetensors"), loaded)
    assert list(tmp_path.iterdir()) == [tmp_path / "old.pt"]
    assert (tmp_path / "old.pt").read_text() == "mine"


def test_an_inner_run_leaves_the_outer_ones_setting(computing):
    with dryrun.simulate() as inner:
        torch.randn(4, device="npu").tolist()
    torch.randn(4, device="npu").tolist()
    assert guesses(inner) and not guesses(computing)


def test_a_tensor_of_an_earlier_run_is_named():
    with dryrun.simulate():
        line = next_line()
        earlier = torch.ones(4, device="npu")
    with dryrun.simulate() as run:
        earlier + 1
    assert line in notes(run, "uncounted_tensors")[0]


def test_a_report_prints_as_text_and_shows_as_the_page(card):
    torch.ones(4, device="npu")
    assert str(card.report).startswith("dryrun: FITS")
    assert card.report._repr_html_().startswith('<iframe srcdoc="&lt;!')


def test_all_ranks_run_and_their_collectives_are_exact(shell):
    script = """
        import torch, torch.distributed as dist
        dist.init_process_group("hccl")
        rank = dist.get_rank()
        flat = torch.arange(400_000.0).npu() * (rank + 1)
        for work in [dist.all_reduce(half, async_op=True) for half in flat.chunk(2)]:
            work.wait()
        assert torch.equal(flat.cpu(), torch.arange(400_000.0) * 3)
        layer = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(300, 300).npu())
        layer(torch.full((1, 300), 1.0 + rank).npu()).sum().backward()
        assert layer.module.weight.grad.unique().tolist() == [1.5]
    """
    result = shell.run(script, "--compute", "--cards", "2", "--strict")
    assert result.status == 0, result.stderr
    assert "the CPU computes its values" in result.stderr


def test_cuda_only_kernels_follow_the_cpu(shell):
    script = """
        import copy, torch
        from torch.nn.attention import SDPBackend, sdpa_kernel
        from torch.nn.functional import scaled_dot_product_attention as attention

        def agree(function, *inputs, tolerance):
            results = []
            for device in ("cpu", "cuda"):
                leaves = [each.detach().to(device).requires_grad_() for each in inputs]
                is_module = isinstance(function, torch.nn.Module)
                output = (copy.deepcopy(function).to(device) if is_module else function)(*leaves)
                output = output[0] if isinstance(output, tuple) else output
                output.sin().sum().backward()
                results.append([output.cpu(), *(each.grad.cpu() for each in leaves)])
            torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)

        for kernel in ("FLASH", "EFFICIENT", "CUDNN"):
            with sdpa_kernel([getattr(SDPBackend, f"{kernel}_ATTENTION"), SDPBackend.MATH], True):
                inputs = torch.randn(3, 2, 2, 5, 16).half()
                agree(lambda *x: attention(*x, is_causal=True), *inputs, tolerance=1e-2)
        for layer in (torch.nn.BatchNorm1d(4), torch.nn.RMSNorm(6), torch.nn.LSTM(6, 5),
                      torch.nn.GRU(6, 5)):
            agree(layer, torch.randn(3, 4, 6), tolerance=1e-4)
        dropped = torch.nn.functional.dropout(torch.ones(999, device="cuda"), 0.5)
        assert dropped.unique().tolist() == [0, 2]
    """
    result = shell.run(script, "--compute", "--device", "h100", "--strict")
    assert result.status == 0, result.stderr


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_the_gradient_of_bags_of_embeddings(computing, mode):
    def gradient(layer, device):
        indices, offsets = torch.tensor([1, 2, 4, 5, 4, 3]), torch.tensor([0, 2, 2, 5])
        sums = layer.to(device)(indices.to(device), offsets.to(device))
        (sums * torch.arange(12.0).view(4, 3).to(device)).sum().backward()
        return layer.weight.grad.cpu()

    layer = nn.EmbeddingBag(6, 3, mode=mode)
    assert_close(gradient(copy.deepcopy(layer), "npu"), gradient(layer, "cpu"))


@pytest.mark.parametrize("rows", [1, 24])
def test_products_in_bfloat16(computing, rows):
    left, right = torch.randn(rows, 32).bfloat16(), torch.randn(32, 16).bfloat16()
    assert_close((left.npu() @ right.npu()).cpu(), left @ right)


@pytest.mark.skipif(torch.__version__ < "2.9", reason="DLPack has no type for this device")
def test_a_tensor_from_dlpack_shares_its_values(computing):
    whole = torch.arange(12.0, device="npu").view(3, 4)
    torch.from_dlpack(torch.to_dlpack(whole[1:, 2:])).neg_()
    torch.from_dlpack(torch.to_dlpack(whole[0])).zero_()
    assert whole.tolist() == [[0, 0, 0, 0], [4, 5, -6, -7], [8, 9, -10, -11]]
    assert not guesses(computing)


def test_new_memory_is_filled_once_the_program_asks(computing):
    from dryrun.pytorch import native

    torch.use_deterministic_algorithms(True)
    try:
        torch.utils.deterministic.fill_uninitialized_memory = True
        assert torch.empty(3, device="npu").isnan().all()
        assert torch.ones(1, dtype=torch.int8, device="npu").resize_(2).tolist() == [1, 127]
    finally:
        torch.use_deterministic_algorithms(False)
        native.module.ask_to_fill_new_memory(False)


def test_statistics_that_are_made_on_the_card_are_updated(computing):
    x = torch.tensor([[1.0], [3.0]], device="npu")
    running = [torch.zeros(1, device="npu"), torch.ones(1, device="npu")]
    statistics = [each[None] for each in torch.batch_norm_stats(x, 0.0)]
    torch.batch_norm_gather_stats_with_counts(
        x, *statistics, *running, 0.5, 0.0, x.new_full([1], 2)
    )
    assert [each.item() for each in running] == [1, 1.5]


def test_an_index_beyond_a_bag_of_embeddings_raises(computing):
    with pytest.raises(IndexError, match="outside its 4 rows"):
        nn.EmbeddingBag(4, 3).npu()(torch.tensor([[99]]).npu())


def test_a_replay_does_not_pass_an_unknown_result_off_as_exact(computing):
    x, graph = torch.randn(1, 1, 4, 4, device="npu"), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        indices = nn.functional.max_pool2d(x, 2, return_indices=True)[1]
    graph.replay()
    indices.cpu()
    assert guesses(computing)


def test_a_fill_that_changes_one_bit_is_kept(computing):
    large = torch.full((2,), 2**60, device="npu")
    large[1] = 2**60 + 1
    assert large.tolist() == [2**60, 2**60 + 1]
    assert torch.full((1,), -0.0, device="npu").view(torch.int32).item() == -(2**31)
