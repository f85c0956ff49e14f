"""Ranks wait for each other on one clock."""

import json

import pytest
from cluster_jobs import run_job

PIPELINE = """
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
    schedule, batches = globals()[sys.argv[1]], int(sys.argv[2])
    class Layers(torch.nn.Module):
        def __init__(self):
            super().__init__()
            # Wide inside, so that transfers hardly count.
            self.weight = torch.nn.Parameter(torch.empty(16384, 16384, device="npu"))
        def forward(self, x):
            return (x.repeat(1, 2048).requires_grad_() @ self.weight)[:, :8].clone()
    stage = PipelineStage(Layers(), rank, world, torch.device("npu"))
    schedule = schedule(stage, batches, loss_fn=lambda output, target: output.sum())
    optimizer = torch.optim.SGD(stage.submod.parameters())
    while True:
        batch = torch.empty(8192 * batches, 8, device="npu")
        schedule.step(*[batch][: rank == 0], target=batch if rank == world - 1 else None)
        optimizer.step()
"""


@pytest.mark.parametrize(("schedule", "batches"), [("Schedule1F1B", 4), ("ScheduleGPipe", 12)])
def test_a_pipelines_bubble_is_its_stages_less_one_over_its_micro_batches(
    tmp_path, schedule, batches
):
    job = run_job(tmp_path, PIPELINE, schedule, str(batches), cards=4, steps=3).check()
    assert len(job.report.ranks) == 4
    for rank in job.report.ranks:
        bubble = rank.step.bubble_seconds / rank.step.compute_seconds
        assert bubble == pytest.approx(3 / batches, rel=0.03)


def test_data_parallel_ranks_add_up_their_tokens(tmp_path):
    source = """
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(999, 64, device="npu"))
        optimizer = torch.optim.SGD(model.parameters())
        while True:
            model(torch.zeros(4, 128, dtype=torch.int64, device="npu")).sum().backward()
            optimizer.step()
    """
    report = run_job(tmp_path, source, cards=16, steps=2).check().report
    assert report.throughput.tokens_per_step == 16 * 4 * 128


def test_a_declared_mesh_decides_which_ranks_run(tmp_path):
    source = """
        import dryrun.runs
        dryrun.runs.current().cluster.peers.declare_mesh([0, 4])
        dist.send(npu([1.0]), rank + 1)
    """
    assert run_job(tmp_path, source, cards=8).check().stand_ins == {0: "0-3", 4: "4-7"}


def test_the_trace_shows_all_ranks_and_who_waits(shell):
    source = """
        import torch, torch.distributed as dist
        dist.init_process_group()
        matrix = torch.empty(8192, 8192, device="npu")
        if dist.get_rank() == 1:
            matrix @ matrix
        dist.all_reduce(matrix[0])
    """
    result = shell.run(source, "--cards", "2", "--ranks", "all", "--trace", "trace.json")
    assert result.status == 0, result.stderr
    events = json.loads((shell.folder / "trace.json").read_text())["traceEvents"]
    names = {each["pid"]: each["args"]["name"] for each in events if each["name"] == "process_name"}
    product, wait = (
        next(each for each in events if each["name"] == name)
        for name in ("matmul", "waiting for other ranks")
    )
    assert names[wait["pid"]].startswith("rank0") and names[product["pid"]].startswith("rank1")
    assert wait["ts"] + wait["dur"] == pytest.approx(product["ts"] + product["dur"], abs=1)
    assert (shell.folder / "trace.rank1.json").exists()


@pytest.mark.parametrize(("growth", "steps"), [(0, range(3, 8)), (1, [12])])
def test_ranks_stop_together_once_all_have_settled(shell, growth, steps):
    source = f"""
        import torch
        import torch.distributed as dist
        dist.init_process_group()
        weight = torch.zeros(2**20, device="npu", requires_grad=True)
        optimizer = torch.optim.SGD([weight])
        for step in range(12):
            rows = 1 + {growth} * step * dist.get_rank()
            weight.expand(rows, -1).exp().sum().backward()
            dist.all_reduce(weight.grad)
            optimizer.step()
    """
    result = shell.run(source, "--cards", "2", "--ranks", "all", "--steps", "auto")
    assert result.status == 0 and int(result.report["steps"]) in steps, result.stderr
    assert ("Memory had settled" in result.stderr) == (not growth)
