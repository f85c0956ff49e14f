"""The npu device under stock PyTorch. Byte counts are derived by hand from torch_npu's rules."""

import copy
import pickle
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import dryrun

MIB = 2**20
pytestmark = pytest.mark.usefixtures("card")


def block(size):
    """32 bytes of padding, then rounding to 512."""
    return (size + 32 + 511) // 512 * 512


@pytest.mark.parametrize(
    ("request_bytes", "allocated", "reserved"),
    [
        (4, 512, 2 * MIB),
        (481, 1024, 2 * MIB),
        (MIB, 1049088, 20 * MIB),
        (32 * MIB, 33554944, 34 * MIB),
    ],
)
def test_counters_follow_the_allocator(request_bytes, allocated, reserved):
    tensor = torch.empty(request_bytes, dtype=torch.uint8, device="npu")
    assert torch.npu.memory_allocated() == allocated
    if torch.__version__ >= "2.9":
        assert torch.accelerator.memory_allocated() == allocated
    assert torch.npu.memory_reserved() == reserved
    assert torch.npu.memory_stats()["requested_bytes.all.current"] == request_bytes
    del tensor
    torch.npu.empty_cache()
    assert (torch.npu.memory_reserved(), torch.npu.max_memory_reserved()) == (0, reserved)
    torch.npu.reset_peak_memory_stats()
    assert torch.npu.max_memory_allocated() == 0


def test_the_report_keeps_the_peak_through_a_reset(card):
    torch.empty(32 * MIB, dtype=torch.uint8, device="npu")
    torch.npu.empty_cache()
    torch.npu.reset_peak_memory_stats()
    assert card.report.ranks[0].peak_reserved_bytes == 34 * MIB


def test_views_and_in_place_operators_allocate_nothing():
    x = torch.randn(1000, 1000, device="npu")
    x.t()[3:].unsqueeze(0).expand(2, -1, -1).diagonal()
    x.view(-1).mul_(2).add_(x.view(-1))
    assert torch.npu.max_memory_allocated() == block(4_000_000)
    torch._foreach_sqrt_([x])  # Its kernel has a workspace of 32 bytes.
    assert torch.npu.max_memory_allocated() == block(4_000_000) + block(32)


def test_floats_that_set_a_shape_are_not_served_from_the_cache():
    assert [len(torch.arange(0.0, end, device="npu")) for end in (5.0, 9.0)] == [5, 9]


def test_mixing_devices_raises():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(3, device="npu") + torch.ones(3)
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(3, device="npu:0") + torch.ones(3, device="npu:1")
    with pytest.raises(RuntimeError, match="same device"):
        nn.Linear(3, 3)(torch.ones(3, device="npu"))
    assert (torch.ones(3, device="npu") * torch.tensor(2.0)).tolist() == [2, 2, 2]


def test_moving_a_module_keeps_tied_weights_tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = weight = model[0].weight
    model.to("npu")
    assert model[0].weight is model[1].weight is weight and weight.is_npu


def test_a_shape_error_is_raised():
    with pytest.raises(RuntimeError):
        torch.empty(3, 4, device="npu") @ torch.empty(5, 6, device="npu")


def test_an_operator_without_a_meta_kernel_is_named():
    torch.library.define("undescribed::mystery", "(Tensor x) -> Tensor")
    with pytest.raises(NotImplementedError, match=r"undescribed::mystery.*register_fake"):
        torch.ops.undescribed.mystery(torch.ones(3, device="npu"))


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}])
def test_the_peak_is_split_by_category(card, options):
    model = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(4))).npu()
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    for _ in range(3):
        model(torch.randn(8, 2048, device="npu")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    rank = card.report.ranks[0]
    weights = 4 * block(16 * MIB)
    step_counters = 4 * 512 if options.get("fused") else 0
    assert card.report.steps == 3
    assert rank.peak.phase == "optimizer" or options.get("fused")
    assert rank.peak.parameter_bytes == rank.peak.gradient_bytes == weights
    assert rank.peak.optimizer_state_bytes == 2 * weights + step_counters
    parts = [value for field, value in rank.peak.ListFields() if field.name.endswith("_bytes")]
    assert sum(parts) == rank.peak_reserved_bytes + rank.outside_allocator_bytes


def test_two_optimizers_share_a_step_and_a_subclass_counts_once():
    class Subclass(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    finished = 0
    with dryrun.simulate(steps=3) as run:
        weights = [nn.Parameter(torch.ones(4, device="npu")) for _ in range(2)]
        optimizers = [torch.optim.SGD(weights[:1]), Subclass(weights[1:])]
        for _ in range(10):
            for optimizer in optimizers:
                optimizer.step()
            finished += 1
    assert (run.report.steps, finished) == (3, 2)


def test_checkpointing_drops_activations():
    layer = nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh()).npu()
    x = torch.randn(8192, 256, device="npu", requires_grad=True)
    activation = block(8 * MIB)
    before = torch.npu.memory_allocated()
    kept = layer(x)
    assert torch.npu.memory_allocated() - before == pytest.approx(2 * activation, abs=MIB)
    del kept
    for reentrant in (False, True):
        output = checkpoint(layer, x, use_reentrant=reentrant)
        assert torch.npu.memory_allocated() - before == pytest.approx(activation, abs=MIB)
        output.sum().backward()
        assert x.grad.shape == x.shape
        del output
        x.grad = None
        layer.zero_grad()


def test_autocast_follows_torch_npu_lists():
    x = torch.randn(4, 8, device="npu")
    with torch.autocast("npu", dtype=torch.bfloat16):
        product = x @ x.T
        assert product.dtype == torch.bfloat16
        assert product.softmax(-1).dtype == product.exp().dtype == torch.float32
        assert torch.addcmul(product, product, product.float()).dtype == torch.float32
    with torch.npu.amp.autocast():
        assert nn.functional.linear(x, x).dtype == torch.float16


def test_a_scaled_step_runs_the_optimizer(card):
    model = nn.Linear(1024, 1024).npu()
    optimizer = torch.optim.Adam(model.parameters())
    scaler = torch.npu.amp.GradScaler()
    for _ in range(2):
        with torch.autocast("npu"):
            loss = model(torch.randn(64, 1024, device="npu")).mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert card.report.steps == 2
    assert card.report.ranks[0].peak.optimizer_state_bytes >= 8 * MIB
    assert scaler.get_scale() == 2**16


def test_generators_repeat_from_a_seed_and_from_a_state():
    generator = torch.Generator("npu").manual_seed(1)
    state = generator.get_state()
    first = torch.rand(4, device="npu", generator=generator).tolist()
    assert torch.rand(4, device="npu", generator=generator).tolist() != first
    generator.set_state(state)
    assert torch.rand(4, device="npu", generator=generator).tolist() == first
    torch.manual_seed(7)
    assert torch.npu.initial_seed() == 7
    with pytest.raises(RuntimeError, match="generator"):
        torch.rand(4, device="npu", generator=torch.Generator())


def test_pinned_memory_is_real_host_memory():
    pinned = torch.arange(4).pin_memory()
    assert pinned.is_pinned() and not torch.arange(4).is_pinned()
    assert pinned.to("npu", non_blocking=True).tolist() == [0, 1, 2, 3]


def test_a_block_is_reused_only_on_its_stream():
    side = torch.npu.Stream()
    torch.empty(32 * MIB, dtype=torch.uint8, device="npu")
    with torch.npu.stream(side):
        assert torch.npu.current_stream() == side
        torch.empty(32 * MIB, dtype=torch.uint8, device="npu")
    assert torch.npu.current_stream() == torch.npu.default_stream()
    assert torch.npu.memory_reserved() == 2 * 34 * MIB


def test_record_stream_defers_reuse_until_the_stream_is_done():
    side = torch.npu.Stream()
    x = torch.empty(8192, 8192, device="npu")
    with torch.npu.stream(side):
        x @ x
    x.record_stream(side)
    address = x.data_ptr()
    del x
    assert torch.empty(8192, 8192, device="npu").data_ptr() != address
    torch.npu.synchronize()
    assert torch.empty(8192, 8192, device="npu").data_ptr() == address


def test_events_order_work():
    start, end = torch.npu.Event(enable_timing=True), torch.npu.Event(enable_timing=True)
    x = torch.empty(4096, 4096, device="npu")
    start.record()
    x @ x
    end.record()
    torch.npu.Stream().wait_event(end)
    end.synchronize()
    # 2 * 4096^3 operations cannot take less than this at 83 TFLOPS.
    assert end.query() and start.elapsed_time(end) >= 2 * 4096**3 / 83e9


def test_devices_have_their_own_memory(card):
    with torch.npu.device(1):
        kept = torch.empty(4, device="npu")
    assert (kept.device, torch.npu.current_device()) == (torch.device("npu:1"), 0)
    assert (torch.npu.memory_allocated(0), torch.npu.memory_allocated("npu:1")) == (0, 512)
    assert [rank.device_index for rank in card.report.ranks] == [1]


@pytest.mark.parametrize(("listed", "count"), [("0,1,2", 3), ("", 0), ("4,,5", 1), ("2,x,3", 1)])
def test_visible_devices(monkeypatch, listed, count):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", listed)
    with dryrun.simulate():
        assert (torch.npu.device_count(), torch.npu.is_available()) == (count, count > 0)


def test_the_card_describes_itself():
    assert torch.npu.get_device_name() == "Ascend910B3"
    assert torch.npu.get_device_capability() is None
    free, total = torch.npu.mem_get_info()
    assert free < total == torch.npu.get_device_properties(0).total_memory
    assert total / 2**30 == pytest.approx(60.96)
    assert torch.accelerator.current_accelerator() == torch.device("npu")
    assert "reserved_bytes" in torch.npu.memory_summary()
    assert not torch.cuda.is_available()


def test_out_of_memory_raises_the_cards_text():
    with dryrun.simulate("910b4", oom="raise"), pytest.raises(torch.OutOfMemoryError) as raised:
        torch.empty(30 * 2**30, dtype=torch.uint8, device="npu")
    assert str(raised.value).startswith(
        "NPU out of memory. Tried to allocate 30.00 GiB (NPU 0; 29.49 GiB"
    )


def test_out_of_memory_is_reported_with_the_line_and_the_full_need():
    with dryrun.simulate("910b4") as run:
        kept = [torch.empty(20 * 2**30, dtype=torch.uint8, device="npu") for _ in range(3)]
    rank = run.report.ranks[0]
    assert not run.report.fits and len(kept) == 3
    assert rank.peak_reserved_bytes == 3 * (20 * 2**30 + 2 * MIB)
    assert rank.out_of_memory.location.startswith(__file__)


def test_a_memory_fraction_limits_the_allocator():
    with dryrun.simulate(oom="raise"):
        torch.npu.set_per_process_memory_fraction(0.1)
        with pytest.raises(torch.OutOfMemoryError, match=r"6\.10 GiB allowed"):
            torch.empty(7 * 2**30, dtype=torch.uint8, device="npu")


def test_legacy_types():
    tensor = torch.npu.HalfTensor([1, 2])
    assert isinstance(tensor, torch.npu.HalfTensor) and not isinstance(tensor, torch.npu.IntTensor)
    assert tensor.type(torch.npu.LongTensor).tolist() == [1, 2]
    assert torch.npu.FloatTensor(2, 3).shape == (2, 3)


def test_tensors_can_be_copied_and_pickled():
    tensor = torch.arange(3, device="npu")
    for twin in (copy.deepcopy(tensor), pickle.loads(pickle.dumps(tensor))):
        assert twin.is_npu and twin.tolist() == [0, 1, 2]


def test_threads_share_the_card():
    def work():
        for _ in range(200):
            kept.append(torch.empty(4, device="npu") + 1)

    kept = []
    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert torch.npu.memory_allocated() == 800 * 512


def test_a_snapshot_opens_in_pytorchs_viewer(tmp_path):
    from torch.cuda import _memory_viz

    torch.npu.memory._record_memory_history()
    kept = torch.empty(32 * MIB, dtype=torch.uint8, device="npu")
    torch.npu.memory._dump_snapshot("snapshot.pickle")
    snapshot = pickle.loads((tmp_path / "snapshot.pickle").read_bytes())
    assert snapshot["segments"][0]["blocks"][0]["address"] == kept.data_ptr()
    assert "total_reserved: 34.0MiB" in _memory_viz.segsum(snapshot)
    assert "32.0MiB" in _memory_viz.trace(snapshot)
    assert "<html>" in _memory_viz.trace_plot(snapshot)
