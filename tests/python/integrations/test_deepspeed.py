"""Real DeepSpeed on its own NPU accelerator. Each job is forked, because it keeps global state."""

import json

import pytest
import torch
from cluster_jobs import TRAINER, run_job, traffic

import dryrun

CARDS = 8
PARAMETERS = 8 * 8192 * 8192
JOB = """
import json, resource, sys, deepspeed, torch
settings = json.loads(sys.argv[1])
stage = settings["zero_optimization"]["stage"]
def spike(*_):
    "The report's peak then shows all that is held at this moment."
    torch.empty(40 * 2**30, dtype=torch.uint8, device="npu")
deepspeed.init_distributed()
with deepspeed.zero.Init(config_dict_or_path=settings, enabled=stage == 3):
    layers = [torch.nn.Linear(8192, 8192, bias=False, device="npu") for _ in range(8)]
    model = torch.nn.Sequential(*layers)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
engine, *_ = deepspeed.initialize(model=model, config=settings)
for step in range(3):
    batch = torch.randn(4, 8192, device="npu", dtype=next(model.parameters()).dtype)
    if step == 2 and stage == 1:
        # Once backward is over, DeepSpeed keeps only its partition of the gradients.
        model[0].weight.register_post_accumulate_grad_hook(spike)
    engine.backward(engine(batch).float().sum())
    if step == 2 and stage > 1:
        spike()
    engine.step()
assert engine.skipped_steps == 0
if "offload_optimizer" in settings["zero_optimization"]:
    engine.save_checkpoint("saved")
print("grown", (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024)
"""


@pytest.fixture(scope="module", autouse=True)
def deepspeed():
    with dryrun.simulate():
        import deepspeed

        return deepspeed


def train(tmp_path, precision="bf16", **zero):
    settings = {
        "train_micro_batch_size_per_gpu": 4,
        precision: {"enabled": True},
        "optimizer": {"type": "AdamW"},
        "gradient_clipping": 1.0,
        "zero_optimization": {"sub_group_size": 2**24, "reduce_bucket_size": 2**20, **zero},
    }
    job = run_job(tmp_path, JOB, json.dumps(settings), prelude="", cards=CARDS).check()
    assert job.report.steps == 3
    return job


# Bytes for each parameter, from the ZeRO paper: 2 for itself, 2 for its gradient and 12 for Adam.
@pytest.mark.parametrize(
    ("stage", "precision", "formula"),
    [
        (1, "bf16", [2, 2, 12 / CARDS]),
        (2, "fp16", [2, 2 / CARDS, 12 / CARDS]),
        (3, "bf16", [2 / CARDS, 2 / CARDS, 12 / CARDS]),
    ],
)
def test_zero_formulas(tmp_path, stage, precision, formula):
    peak = train(tmp_path, precision, stage=stage).report.ranks[0].peak
    held = [peak.parameter_bytes, peak.gradient_bytes, peak.optimizer_state_bytes]
    assert [size / PARAMETERS for size in held] == pytest.approx(formula, rel=0.01)


@pytest.mark.parametrize(("stage", "on_card", "on_host"), [(2, 2, 16), (3, 0, 18)])
def test_offloaded_state_is_counted_and_not_allocated(tmp_path, stage, on_card, on_host):
    host = {"device": "cpu", "pin_memory": True}
    job = train(
        tmp_path, stage=stage, offload_optimizer=host, offload_param=host if stage == 3 else None
    )
    (rank,) = job.report.ranks
    assert rank.peak.optimizer_state_bytes == 0
    assert rank.peak.parameter_bytes == pytest.approx(on_card * PARAMETERS, abs=2**22)
    # Master weights, their gradients and two moments in fp32; at stage 3 also the parameters.
    state = on_host * PARAMETERS / CARDS
    assert state <= rank.offloaded_host_bytes < 1.3 * state
    assert int(job.stdout.rpartition("grown")[2]) < state / 2
    assert not (tmp_path / "saved").exists()


def test_the_shortcut_for_even_shards_changes_nothing_on_the_card(tmp_path):
    source = """
        import inspect, deepspeed
        from deepspeed.runtime.comm.coalesced_collectives import reduce_scatter_coalesced as ours
        deepspeed.init_distributed()
        def effects(function, sizes):
            tensors = [torch.arange(size, device="npu").float() for size in sizes]
            torch.npu.reset_peak_memory_stats()
            shards = function(tensors)
            return torch.npu.max_memory_allocated(), [shard.tolist() for shard in shards]
        assert "dryrun" in ours.__code__.co_filename
        for sizes in ([4096], [64, 4096, 8]):
            assert effects(ours, sizes) == effects(inspect.unwrap(ours), sizes)
        """
    job = run_job(tmp_path, source, cards=CARDS, ranks="3").check()
    assert traffic(job.report.ranks[0])["world"] == {"reduce_scatter": (4, 8 * (4096 + 4168))}


def test_trainer(tmp_path):
    settings = {
        "train_micro_batch_size_per_gpu": "auto",
        "bf16": {"enabled": "auto"},
        "zero_optimization": {"stage": 3},
    }
    job = run_job(
        tmp_path, TRAINER, prelude=f"OPTIONS = {{'deepspeed': {settings}}}", cards=CARDS
    ).check()
    share = int(job.stdout.split()[0]) / CARDS
    assert job.report.steps == 2
    assert job.report.ranks[0].peak.optimizer_state_bytes == pytest.approx(12 * share, rel=0.03)


@pytest.mark.parametrize("choice", ["detected", "variable", "set", "unknown"])
def test_choosing_the_accelerator(card, monkeypatch, choice):
    from deepspeed.accelerator import get_accelerator, real_accelerator, set_accelerator
    from deepspeed.accelerator.npu_accelerator import NPU_Accelerator

    monkeypatch.setattr(real_accelerator, "ds_accelerator", None)
    if choice == "unknown":
        monkeypatch.setenv("DS_ACCELERATOR", "abacus")
        with pytest.raises(ValueError, match="DS_ACCELERATOR must be one of"):
            get_accelerator()
        return
    if choice == "variable":
        monkeypatch.setenv("DS_ACCELERATOR", "npu")
    elif choice == "set":
        set_accelerator(NPU_Accelerator())
    assert get_accelerator().FloatTensor([1.0]).device == torch.device("npu:0")


class _Watched:
    def __init__(self, accelerator):
        self.accelerator, self.used = accelerator, set()

    def __getattr__(self, name):
        self.used.add(name)
        return getattr(self.accelerator, name)


def check_devices(npu):
    npu.set_device(1)
    assert (npu.current_device(), npu.current_device_name(), npu.device_name(2)) == (
        1,
        "npu:1",
        "npu:2",
    )
    npu.set_device(0)
    assert npu.is_available() and npu.device_count() == 1
    assert npu.on_accelerator(torch.empty(1, device=npu.device(0)))
    assert not (npu.is_synchronized_device() or npu.use_host_timers() or npu.is_triton_supported())
    assert not (npu.resolves_data_dependency() or npu.handles_memory_backpressure())
    assert npu.communication_backend_name() in torch.distributed.Backend.backend_list
    variables = {}
    npu.set_visible_devices_envs(variables, [0, 1])
    assert variables == dict.fromkeys(npu.visible_devices_envs(), "0,1")
    assert "HCCL" in npu.export_envs()
    called = []
    npu.lazy_call(lambda: called.append(True))
    assert called


def check_random_numbers(npu):
    npu.manual_seed_all(1)
    npu.manual_seed(7)
    assert npu.initial_seed() == npu.default_generator(0).initial_seed() == 7
    state = npu.get_rng_state()
    first = torch.rand(3, device="npu").tolist()
    npu.set_rng_state(state)
    assert torch.rand(3, device="npu").tolist() == first
    assert npu.random() is torch.random


def check_streams_and_graphs(npu):
    side, start, end = npu.Stream(), npu.Event(enable_timing=True), npu.Event(enable_timing=True)
    with npu.stream(side):
        npu.range_push("side")
        start.record(), end.record()
        assert npu.current_stream() == side != npu.default_stream()
        npu.range_pop()
    npu.synchronize()
    assert start.elapsed_time(end) > 0
    graph = npu.create_graph()
    with npu.capture_to_graph(graph):
        assert torch.npu.is_current_stream_capturing()
        torch.ones(4, device="npu")
    npu.replay_graph(graph)


def check_memory(npu):
    size = 2**30
    tensor = torch.empty(size - 512, dtype=torch.uint8, device="npu")
    assert npu.memory_allocated() == npu.memory_reserved() == npu.memory_cached() == size
    assert npu.available_memory() == npu.total_memory() - size
    assert npu.memory_stats()["allocated_bytes.all.current"] == size
    del tensor
    npu.empty_cache()
    peaks = [npu.max_memory_allocated, npu.max_memory_cached, npu.max_memory_reserved]
    assert [peak() for peak in peaks] == [size] * 3
    npu.reset_max_memory_allocated(), npu.reset_max_memory_cached(), npu.reset_peak_memory_stats()
    assert [peak() for peak in peaks] == [0] * 3
    assert npu.is_pinned(npu.pin_memory(torch.ones(4)))


def check_types(npu):
    assert npu.is_bf16_supported() and npu.is_fp16_supported()
    assert torch.bfloat16 in npu.supported_dtypes()
    for name in ("BFloat16", "Byte", "Float", "Half", "Int", "Long"):
        assert getattr(npu, f"{name}Tensor")([1]).type() == f"torch.npu.{name}Tensor"
    assert npu.DoubleTensor([2]).item() == 2


def check_builders(npu):
    assert npu.op_builder_dir().endswith("npu")
    assert npu.create_op_builder("CPUAdamBuilder").load().create_adam(0) == 0
    assert npu.get_op_builder("FusedAdamBuilder")().load().multi_tensor_adam
    with pytest.raises(RuntimeError, match="does not simulate DeepSpeed's pin_memory extension"):
        npu.create_op_builder("AsyncIOBuilder").load()
    assert npu.build_extension().__name__ == "BuildExtension"
    npu.set_compile_backend("eager")
    assert npu.get_compile_backend() == "eager"


def test_every_abstract_method_of_the_accelerator_works(card):
    from deepspeed.accelerator.abstract_accelerator import DeepSpeedAccelerator
    from deepspeed.accelerator.npu_accelerator import NPU_Accelerator

    npu = _Watched(NPU_Accelerator())
    check_memory(npu)
    check_devices(npu)
    check_random_numbers(npu)
    check_streams_and_graphs(npu)
    check_types(npu)
    check_builders(npu)
    assert not DeepSpeedAccelerator.__abstractmethods__ - npu.used, "DeepSpeed has new methods"
