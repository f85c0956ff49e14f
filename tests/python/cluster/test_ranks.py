"""Which ranks run, what they tell each other, and how a job ends."""

import json
import pickle
import signal
import subprocess
import sys

import pytest
from cluster_jobs import ends_soon, run_job, traffic

PIPELINE = """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B
    order = sys.argv[1].split()
    mesh = init_device_mesh("npu", (3, 4) if order[0] == "pp" else (4, 3), mesh_dim_names=order)
    place = mesh["pp"].get_local_rank()
    layers = torch.nn.Linear(1024, 65536 if place == 2 else 1024, bias=False, device="npu")
    stage = PipelineStage(layers, place, 3, torch.device("npu"), group=mesh.get_group("pp"))
    schedule = Schedule1F1B(stage, 4, loss_fn=lambda output, target: output.sum())
    optimizer = torch.optim.SGD(layers.parameters())
    while True:
        batch = torch.randn(512, 1024, device="npu")
        schedule.step(*[batch][: place == 0], target=batch if place == 2 else None)
        optimizer.step()
"""


def test_data_parallel_ranks_are_simulated_once(tmp_path):
    job = run_job(tmp_path, "dist.all_reduce(npu([1.0])); print('rank', rank)", cards=4096).check()
    assert (job.stand_ins, job.stdout) == ({0: "0-4095"}, "rank 0\n")


def test_real_ranks_give_true_values(tmp_path):
    job = run_job(
        tmp_path,
        """
        total = npu([rank + 1])
        work = dist.all_reduce(total, async_op=True)
        left = npu([0])
        receiving = dist.irecv(left, (rank - 1) % 3)
        dist.send(npu([10 * rank]), (rank + 1) % 3)
        receiving.wait(), work.wait()
        names = [None] * 3
        dist.all_gather_object(names, "x" * rank)
        pieces = npu([0] * 3 * (rank + 1))
        dist.all_to_all_single(pieces, npu([rank] * 6), [rank + 1] * 3, [1, 2, 3])
        assert total.item() == 6 and left.item() == 10 * ((rank - 1) % 3)
        assert names == ["", "x", "xx"]
        large = ["a" * 2**21, "b"] if rank == 1 else [None, None]
        dist.broadcast_object_list(large, src=1)
        assert large == ["a" * 2**21, "b"]
        assert pieces.tolist() == sorted([0, 1, 2] * (rank + 1))
        """,
        cards=3,
        ranks="all",
        strict=True,
    ).check()
    assert not [read for read in job.report.host_reads if read.guessed and not read.quiet]
    assert job.stand_ins == {0: "0", 1: "1", 2: "2"}


@pytest.mark.parametrize(
    ("order", "stand_ins"),
    [
        ("pp dp", {0: "0-3", 4: "4-7", 8: "8-11"}),
        ("dp pp", {0: "0,3,6,9", 1: "1,4,7,10", 2: "2,5,8,11"}),
    ],
)
def test_one_rank_for_each_stage_and_the_worst_decides(tmp_path, order, stand_ins):
    job = run_job(tmp_path, PIPELINE, order, cards=12, steps=2, budget="300MiB")
    assert job.stand_ins == stand_ins, job.stderr
    # Only the last stage's weights and gradients, 256 MiB each, pass the budget.
    assert [rank.fits for rank in job.report.ranks] == [True, True, False]
    assert (job.status, job.report.steps) == (3, 2)
    # In each of two steps, four activations of 128 x 1024 floats, and a few bytes of shapes.
    sent = traffic(job.report.ranks[0])["mesh_pp"]["send"][1]
    assert sent == pytest.approx(8 * 128 * 1024 * 4, abs=8192)


def test_sends_reveal_a_hand_written_pipeline(tmp_path):
    job = run_job(
        tmp_path,
        """
        agreed = npu([rank])
        dist.all_reduce(agreed)
        hops = npu([0])
        if rank >= 2: dist.recv(hops, rank - 2)
        if rank < 4: dist.send(hops + 1, rank + 2)
        print(rank, hops.item(), agreed.item())
        """,
        cards=6,
    ).check()
    assert job.stand_ins == {0: "0-1", 2: "2-3", 4: "4-5"}
    # Ranks that join late get the sum that the first one guessed.
    assert sorted(job.stdout.splitlines()) == ["0 0 0", "2 1 0", "4 2 0"]


def test_ranks_beyond_the_limit_are_named_in_a_warning(tmp_path):
    source = "for peer in range(1, world * (rank == 0)): dist.send(npu([1]), peer)"
    job = run_job(tmp_path, source, cards=20).check()
    assert list(job.stand_ins) == list(range(16))
    assert any(note.startswith("Warning: ranks 16-19 seem to differ") for note in job.report.notes)


def test_a_ring_brings_in_only_its_ends(tmp_path):
    job = run_job(
        tmp_path,
        """
        keys = npu([0, 0])
        ahead, behind = (rank + 1) % world, (rank - 1) % world
        ops = [dist.P2POp(dist.isend, npu([3, 4]), ahead), dist.P2POp(dist.irecv, keys, behind)]
        for work in dist.batch_isend_irecv(ops): work.wait()
        assert keys.tolist() == [3, 4]
        if rank == world - 1: torch.empty(70 * 2**30, dtype=torch.uint8, device="npu")
        """,
        cards=64,
    )
    assert job.stand_ins == {0: "0-62", 63: "63"}
    assert job.status == 3 and [rank.fits for rank in job.report.ranks] == [True, False]


def test_each_rank_records_its_own_memory_history(tmp_path):
    job = run_job(
        tmp_path,
        """
        torch.npu.memory._record_memory_history()
        dist.barrier()
        kept = [torch.empty(1000 + rank, dtype=torch.uint8, device="npu") for _ in range(9 + rank)]
        for _ in range(2):
            traces = torch.npu.memory._snapshot()["device_traces"]
            dist.barrier()
        sizes = [event["size"] for trace in traces for event in trace if event["action"] == "alloc"]
        assert [size for size in sizes if size >= 1000] == [1000 + rank] * (9 + rank)
        """,
        cards=2,
        ranks="all",
    )
    assert job.status == 0, job.stderr


def test_a_chosen_rank_gets_the_roots_values_and_is_reported_alone(tmp_path):
    job = run_job(
        tmp_path,
        """
        settings = [{"seed": 7} if rank == 0 else None]
        dist.broadcast_object_list(settings)
        if rank == 0: torch.save(settings, "shared.pt")
        dist.barrier()
        print(rank, settings, torch.load("shared.pt"))
        """,
        cards=8,
        ranks="5",
    ).check()
    assert (job.stand_ins, job.stdout) == ({5: "0-7"}, "5 [{'seed': 7}] [{'seed': 7}]\n")
    assert any("also ran" in note for note in job.report.notes)
    assert not (tmp_path / "shared.pt").exists()


GATHERS_OBJECTS = """
        names, own = [None] * 2, "x" * 1000 * rank
        dist.gather_object(own, names if rank == 0 else None)
        dist.all_gather_object(names, own)
"""


def test_gathering_objects_brings_in_no_other_rank(tmp_path):
    assert run_job(tmp_path, GATHERS_OBJECTS, cards=2).check().stand_ins == {0: "0-1"}


def test_a_late_rank_may_have_gathered_a_longer_object(tmp_path):
    then = """
        dist.recv(npu([0]), 0) if rank else dist.send(npu([0]), 1)
        if rank: print([len(name) for name in names])
    """
    assert run_job(tmp_path, GATHERS_OBJECTS + then, cards=2).check().stdout == "[0, 1000]\n"


def test_each_rank_writes_its_own_snapshot(tmp_path):
    source = "kept = torch.empty((rank + 1) * 2**25, device='npu'); dist.barrier()"
    run_job(tmp_path, source, cards=2, ranks="0,1", snapshot="memory.pickle").check()
    for name, size in (("memory.pickle", 2**27), ("memory.rank1.pickle", 2**28)):
        events = pickle.loads((tmp_path / name).read_bytes())["device_traces"]
        assert any(e["size"] - size in range(513) for card in events for e in card)


@pytest.mark.parametrize(
    ("failure", "status", "error"),
    [
        ("raise KeyError('no such layer')", 1, "rank 1: KeyError: 'no such layer'"),
        ("os.kill(os.getpid(), 9)", 1, "rank 1: its process was killed"),
        ("torch.empty(2**40, device='npu')", 3, "rank 1: OutOfMemoryError: NPU out of memory"),
        ("sys.exit()", 1, "rank 0 waits in barrier on group world for rank 1, which has ended"),
        ("dist.all_reduce(npu([1]))", 1, "ranks disagree"),
        ("dist.recv(npu([1]), 0)", 1, "the job would hang: rank 0 waits in barrier"),
    ],
)
def test_a_failing_rank_ends_the_job_and_leaves_nothing(tmp_path, failure, status, error):
    job = run_job(
        tmp_path,
        f"""
        import subprocess
        print(os.getpid(), subprocess.Popen(["sleep", "600"]).pid)
        dist.barrier()
        if rank == 1: {failure}
        dist.barrier()
        """,
        cards=2,
        ranks="all",
        oom="raise",
    )
    assert job.status == status
    assert error in job.report.error
    assert [ends_soon(process) for process in job.stdout.split()] == [True] * 4


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_ranks_end_with_the_command(shell, number):
    script = shell.write("import os, time; print(os.getpid()); time.sleep(600)")
    command = [sys.executable, "-m", "dryrun", "run", "--cards=2", "--ranks=all", script]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=shell.folder, text=True, **pipes) as process:
        ranks = [process.stdout.readline().strip() for _ in range(2)]
        process.send_signal(number)
        assert all(map(ends_soon, ranks))
        assert ("interrupted by SIGINT" in process.stderr.read()) == (number == signal.SIGINT)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--cards 0", "cards must be from 1"),
        ("--cards 4 --ranks 4", "there is no rank 4"),
        ("--cards 4 --ranks first", "a list such as"),
        ("--cards 4096 --ranks all", "at most 64 ranks"),
        ("--ranks 1", "number of cards"),
    ],
)
def test_bad_choices_are_refused(shell, options, message):
    result = shell.run("", *options.split())
    assert (result.status, result.stderr.count("\n")) == (2, 1)
    assert message in result.stderr


def test_nccl_under_an_nvidia_profile(shell):
    result = shell.run(
        """
        import torch, torch.distributed as dist
        dist.init_process_group("nccl", device_id=torch.device("cuda:0"))
        pair = dist.split_group(split_ranks=[[0, 1], [2, 3]])
        model = torch.nn.Linear(8, 8, bias=False).cuda()
        model = torch.nn.parallel.DistributedDataParallel(model, process_group=pair)
        model(torch.ones(8, device="cuda")).sum().backward()
        """,
        *("--device", "h100", "--cards", "4"),
    )
    assert result.status == 0, result.stderr
    # With a device_id, NCCL connects at once, even a group that is never used.
    world, pair = result.report["ranks"][0]["groups"]
    assert (world["backend"], world["collectives"], pair["ranks"]) == ("nccl", [], "0-1")
    assert int(world["buffer_bytes"]) > 0
    assert {row["name"]: int(row["bytes"]) for row in pair["collectives"]}[
        "all_reduce"
    ] == 8 * 8 * 4


def test_under_real_torchrun(shell):
    script = shell.write(
        """
        import dryrun
        dryrun.set_simulation()
        import json, os, pathlib, torch, torch.distributed as dist
        dist.init_process_group("hccl")
        torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
        total = torch.tensor([dist.get_rank() + 1], device="npu")
        dist.all_reduce(total)
        names = [None] * 2
        dist.all_gather_object(names, f"rank {dist.get_rank()}")
        pathlib.Path(f"{dist.get_rank()}.json").write_text(json.dumps([total.item(), names]))
        dist.barrier()
        """
    )
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    result = shell.python(*launcher, "--nproc-per-node=2", script)
    assert result.status == 0, result.stderr
    for rank in range(2):
        assert json.loads((shell.folder / f"{rank}.json").read_text()) == [3, ["rank 0", "rank 1"]]
    assert result.stderr.count("dryrun: FITS") == 2
