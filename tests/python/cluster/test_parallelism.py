"""DDP, FSDP and DTensor against the ZeRO formulas, PyTorch's tracker and a real gloo run."""

import json

import parallel_steps
import pytest
import torch
import torch.distributed as dist
from cluster_jobs import TRAINER, run_job, traffic
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import dryrun
from dryrun.integrations.deepspeed import engine
from dryrun.patching import SPEED
from dryrun.pytorch.patches import sharding_speed

WIDTH, LAYERS, CARDS = 8192, 6, 8
MODEL_BYTES = 4 * LAYERS * WIDTH * WIDTH


def layers(device):
    return torch.nn.Sequential(
        *(torch.nn.Linear(WIDTH, WIDTH, bias=False, device=device) for _ in range(LAYERS))
    )


def train(model, steps=2):
    """Ends with a spike, so that the report's peak shows all that a step leaves."""
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(16, WIDTH, device="npu")).sum().backward()
        optimizer.step()
    torch.empty(40 * 2**30, dtype=torch.uint8, device="npu")


def fsdp1(**options):
    policy = fsdp.wrap.ModuleWrapPolicy([torch.nn.Linear])
    return fsdp.FullyShardedDataParallel(layers("npu"), auto_wrap_policy=policy, **options)


def fsdp2(**options):
    model = layers("npu")
    for part in [*model, model]:
        fsdp.fully_shard(part, **options)
    return model


def hybrid():
    return fsdp2(mesh=init_device_mesh("npu", (2, 4), mesh_dim_names=("replicate", "shard")))


def tensor_parallel():
    style = ColwiseParallel(output_layouts=Replicate())
    return parallelize_module(layers("npu"), init_device_mesh("npu", (CARDS,)), {"*": style})


def ddp():
    return torch.nn.parallel.DistributedDataParallel(layers("npu"))


@pytest.mark.parametrize(
    ("build", "shards"), [(ddp, 1), (fsdp1, 8), (fsdp2, 8), (hybrid, 4), (tensor_parallel, 8)]
)
def test_each_rank_holds_its_share(build, shards):
    with dryrun.simulate(cards=CARDS, strict=True) as run:
        dist.init_process_group("hccl")
        train(build())
    peak = run.report.ranks[0].peak
    share = MODEL_BYTES / shards
    held = [peak.parameter_bytes, peak.gradient_bytes, peak.optimizer_state_bytes]
    assert held == pytest.approx([share, share, 2 * share], rel=0.001)
    assert not run.report.violations


@pytest.mark.parametrize(
    "build",
    [
        lambda: fsdp1(cpu_offload=fsdp.CPUOffload(offload_params=True)),
        lambda: fsdp2(offload_policy=fsdp.CPUOffloadPolicy()),
    ],
)
def test_offloaded_shards_are_host_memory(build):
    with dryrun.simulate(cards=CARDS) as run:
        dist.init_process_group("hccl")
        train(build())
    (rank,) = run.report.ranks
    assert rank.peak.parameter_bytes + rank.peak.optimizer_state_bytes == 0
    # Four copies of the share, and up to three temporaries of one layer's in Adam.
    share = MODEL_BYTES / CARDS
    assert 4 * share <= rank.offloaded_host_bytes <= (4 + 3 / LAYERS) * share


def test_collectives_are_those_of_a_real_gloo_run(shell):
    real = shell.python(parallel_steps.__file__, shell.folder / "store", GLOO_SOCKET_IFNAME="lo")
    assert real.status == 0, real.stderr
    with dryrun.simulate(cards=2) as run:
        dist.init_process_group("hccl")
        simulated = parallel_steps.all_collectives("npu")
    for kind, calls in json.loads(real.stdout.splitlines()[-1]).items():
        assert len(calls) >= 4
        assert simulated[kind] == calls, kind
    counted = sum(
        calls for group in traffic(run.report.ranks[0]).values() for calls, _ in group.values()
    )
    assert counted == sum(map(len, simulated.values()))


def test_fsdp2_peaks_where_pytorchs_tracker_says():
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker

    def build(device):
        model = torch.nn.Sequential(*(torch.nn.Sequential(
            torch.nn.Linear(WIDTH, WIDTH, bias=False, device=device), torch.nn.ReLU()
        ) for _ in range(LAYERS)))  # fmt: skip
        for part in [*model, model]:
            fsdp.fully_shard(part, mesh=mesh, mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16))
        return model, torch.optim.AdamW(model.parameters(), foreach=False)

    def step():
        # A bare sum gives a strided gradient, which the kernel copies and the tracker does not see.
        (2 * model(batch)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    with dryrun.simulate(cards=CARDS):
        dist.init_process_group("hccl")
        mesh = init_device_mesh("npu", (CARDS,))
        model, optimizer = build("npu")
        batch = torch.randn(16384, WIDTH, device="npu")
        step()
        torch.npu.reset_peak_memory_stats()
        step()
        ours = torch.npu.max_memory_allocated()
        with FakeTensorMode():
            model, optimizer = build("npu")
            batch = torch.randn(16384, WIDTH, device="npu")
            step()
            tracker = FSDPMemTracker(model, optimizer)
            tracker.track_inputs((batch,))
            with tracker:
                step()
    theirs = max(peak["Total"] for peak in tracker.get_tracker_snapshot("peak").values())
    assert ours == pytest.approx(theirs, rel=0.001)


@pytest.mark.parametrize("rank", ["0", "5", "7"])
def test_shortcuts_change_nothing_on_the_card(monkeypatch, rank):
    def events():
        with dryrun.simulate(cards=CARDS, ranks=rank) as run:
            dist.init_process_group("hccl")
            # Eleven rows leave rank 5 a short shard, and rank 7 none.
            model = torch.nn.Sequential(torch.nn.Linear(WIDTH, 4099), torch.nn.Linear(4099, 11))
            fsdp.fully_shard(model.npu())
            shapes = [parameter.to_local().shape for parameter in model.parameters()]
            train(model)
            return shapes, dict(torch.npu.memory_stats()), run.report.operators.launched

    with_shortcuts = events()
    monkeypatch.setattr(sharding_speed, "PATCHES", [])
    monkeypatch.setattr(engine, "PATCHES", [p for p in engine.PATCHES if p.role is not SPEED])
    assert events() == with_shortcuts


@pytest.mark.skipif(
    torch.ops.aten.matmul.default in DTensor._op_dispatcher._custom_op_handlers,
    reason="this release's DTensor takes matmul apart and gathers the heads, on a real card too",
)
def test_fused_operators_take_dtensors():
    with dryrun.simulate(cards=CARDS) as run:
        dist.init_process_group("hccl")
        mesh = init_device_mesh("npu", (CARDS,))

        def sharded(shape, placement):
            local = torch.empty(shape, dtype=torch.bfloat16, device="npu")
            return DTensor.from_local(local, mesh, [placement]).requires_grad_()

        heads, gain = sharded((2, 4, 1024, 128), Shard(1)), sharded((128,), Replicate())
        weight = sharded((128, 256), Replicate())
        normal = torch.ops.npu.npu_rms_norm(heads, gain)[0]
        mixed = torch.nn.functional.scaled_dot_product_attention(
            normal, heads, heads, is_causal=True
        )
        output = torch.nn.functional.dropout(torch.ops.npu.npu_swiglu(mixed @ weight), 0.1)
        output.to_local().sum().backward()
        assert (output.shape, output.placements) == ((2, 32, 1024, 128), (Shard(1),))
        assert heads.grad.placements == (Shard(1),)
        assert gain.grad.placements == weight.grad.placements == (Partial(),)
    # Heads are independent, so nothing travels.
    assert not run.report.ranks[0].groups


def test_a_sharded_checkpoint_is_saved_and_loaded_with_no_real_file(tmp_path):
    from torch.distributed import checkpoint

    with dryrun.simulate(cards=CARDS) as run:
        dist.init_process_group("hccl")
        state = fsdp2().state_dict()
        checkpoint.save(state, checkpoint_id=tmp_path / "saved")
        checkpoint.load(state, checkpoint_id=tmp_path / "saved")
    assert run.report.diverted
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "shards"),
    [
        ({}, 1),
        ({"fsdp": True, "fsdp_config": {"version": 1}}, 8),
        ({"fsdp": True, "fsdp_config": {"version": 2}}, 8),
    ],
)
def test_trainer(tmp_path, options, shards):
    job = run_job(tmp_path, TRAINER, prelude=f"OPTIONS = {options}", cards=CARDS).check()
    share = 4 * int(job.stdout.split()[0]) / shards
    peak = job.report.ranks[0].peak
    assert (job.report.steps, job.stand_ins) == (2, {0: "0-7"})
    assert [peak.parameter_bytes, peak.optimizer_state_bytes] == pytest.approx(
        [share, 2 * share], rel=0.03
    )
