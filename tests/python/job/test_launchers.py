"""A launcher's counts become the cards, and only the ranks that differ run."""

import json

import pytest
from cluster_jobs import run_job

RANK = """
    import os, sys, torch, torch.distributed as dist
    dist.init_process_group("hccl")
    dist.all_reduce(torch.ones(4).npu())
    size, per_node = dist.get_world_size(), os.environ["LOCAL_WORLD_SIZE"]
    print("rank", dist.get_rank(), "of", size, per_node, *sys.argv[1:])
"""


def launch(shell, *command, source=RANK):
    shell.write(source, "train.py")
    result = shell.dryrun("run", "--json", "r.json", *command)
    assert result.status != 2, result.stderr
    result.report = json.loads((shell.folder / "r.json").read_text())
    result.lines = [line for line in result.stdout.splitlines() if line.startswith("rank")]
    return result


def test_one_nodes_script_stands_for_all_nodes(shell):
    # Nothing listens at the address, so a real rendezvous would hang.
    line = "torchrun --nnodes 16 --nproc-per-node 8 --master-addr 127.0.0.2 --master-port 9"
    shell.write(f"for n in 3 4; do {line} --node-rank $n train.py --lr 1 & done; wait", "train.sh")
    result = launch(shell, "bash", "train.sh")
    assert (result.status, result.lines) == (0, ["rank 0 of 128 8 --lr 1"]), result.stderr
    assert [rank["stands_for"] for rank in result.report["ranks"]] == ["0-127"]


def test_a_rank_that_fails_under_torchrun_is_the_cause(shell):
    source = RANK + "    if dist.get_rank(): torch.empty(2**40, device='npu')\n    dist.barrier()"
    options = ["--oom", "raise", "--ranks", "0,1"]
    result = launch(shell, *options, "torchrun", "--nproc-per-node=4", "train.py", source=source)
    assert result.status == 3 and "rank 1: OutOfMemoryError" in result.report["error"]


def test_deepspeed_with_a_hostfile_uses_no_ssh(shell):
    shell.write("127.0.0.2 slots=4\n127.0.0.3 slots=4\n", "hosts")
    result = launch(shell, "deepspeed", "--hostfile", "hosts", "train.py", "--lr", "1")
    assert result.lines == ["rank 0 of 8 4 --local_rank=0 --lr 1"], result.stderr
    assert result.status == 0 and "ssh" not in result.stderr


def test_cards_replace_the_launchers_count(shell):
    result = launch(shell, "--cards", "64", "torchrun", "--nproc-per-node=8", "train.py")
    assert (result.lines, result.report["cards"]) == (["rank 0 of 64 8"], 64), result.stderr
    assert "--cards 64 replaced the launcher's count of 8." in result.report["notes"]


def test_a_remote_shell_is_skipped(shell):
    shell.write("#!/bin/sh\necho contacted", "ssh")
    (shell.folder / "ssh").chmod(0o755)
    result = shell.dryrun("run", "bash", "-c", "./ssh 127.0.0.2 torchrun train.py")
    assert (result.status, result.stdout) == (1, "") and "ssh were skipped" in result.stderr
    assert "what it gave to ssh did not run" in result.stderr


@pytest.mark.parametrize(("started", "total", "stands_for"), [(2, 3, "1"), (1, 2, "0-1")])
def test_ranks_that_the_program_starts(tmp_path, started, total, stands_for):
    source = f"""
        import torch, torch.distributed as dist
        def work(rank):
            dist.init_process_group("hccl", "tcp://127.0.0.2:9", rank=rank, world_size=2)
            dist.all_reduce(total := torch.tensor([rank + 1]).npu())
            assert total.item() == {total}
        torch.multiprocessing.start_processes(work, nprocs={started}, start_method="fork")
    """
    report = run_job(tmp_path, source, prelude="").check().report
    assert (len(report.ranks), report.ranks[-1].stands_for) == (started, stands_for)
    assert any("started only ranks 0 of 2" in note for note in report.notes) == (started == 1)


def test_a_store_of_the_programs_own_stays_on_this_host(tmp_path):
    source = """
        import torch, torch.distributed as dist
        store = dist.TCPStore("127.0.0.2", 0, 16, True)
        dist.init_process_group("hccl", store=store, rank=0, world_size=16)
        dist.all_reduce(torch.ones(1).npu())
        print(store.host)
    """
    job = run_job(tmp_path, source, prelude="").check()
    assert (job.stdout, job.stand_ins) == ("127.0.0.1\n", {0: "0-15"})


def test_fit_varies_a_variable_of_a_command(shell):
    source = "import os, torch; torch.empty(int(os.environ['GIB']) << 28, device='npu')"
    shell.write(source, "train.py")
    vary = ["--vary", "n=60..61", "--json", "r.json"]
    result = shell.dryrun("fit", *vary, "bash", "-c", "python train.py", GIB="{n}")
    # A 910B3 has 60.96 GiB, of which the runtime takes 0.4.
    assert json.loads((shell.folder / "r.json").read_text())["best_value"] == 60, result.stderr
