"""What takes time on the card's clock."""

import pytest
import torch

import dryrun

TF32 = """
    import torch
    matrix = torch.empty(8192, 8192, device="cuda")
    for precision in ("highest", "high"):
        torch.set_float32_matmul_precision(precision)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        matrix @ matrix
        end.record()
        print(start.elapsed_time(end))
"""


def milliseconds(work):
    torch.npu.synchronize()
    start, end = (torch.npu.Event(enable_timing=True) for _ in range(2))
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def test_copies_take_the_time_of_the_hosts_link(card):
    host = torch.empty(250_000_000, dtype=torch.uint8)
    there = torch.empty_like(host, device="npu")
    assert milliseconds(lambda: there.copy_(host)) == pytest.approx(10, abs=0.02)
    assert milliseconds(lambda: host.copy_(there)) == pytest.approx(10, abs=0.02)


def test_a_replay_takes_its_kernels_time_and_one_launch(card):
    x = torch.empty(8, device="npu")
    graph = torch.npu.NPUGraph()

    def work():
        for _ in range(1000):
            x.neg_()

    with torch.npu.graph(graph):
        work()
    kernel = card.profile.performance.speeds.vector.microseconds
    assert milliseconds(work) == pytest.approx(10, abs=0.02)
    assert milliseconds(graph.replay) == pytest.approx(kernel + 0.01, abs=0.01)


def test_tf32_runs_at_its_own_peak(shell):
    result = shell.run(TF32, "--device", "a100-80gb")
    plain, reduced = map(float, result.stdout.split())
    # NVIDIA's peaks are 19.5 and 156 TFLOPS.
    assert plain / reduced == pytest.approx(8, rel=0.02)


def test_a_fused_collective_takes_as_long_as_its_transfer():
    with dryrun.simulate("910b3", cards=2):
        torch.distributed.init_process_group("hccl")
        backend = torch.distributed.group.WORLD._get_backend(torch.device("npu"))
        name = backend.get_hccl_comm_name(0)
        x = torch.empty(2**17, 1024, dtype=torch.bfloat16, device="npu")
        spent = milliseconds(lambda: torch.ops.npu.npu_all_gather_base_mm(x, x[:1024], name, 2))
    # Two real cards exchange 19 to 21 GB a second.
    assert 18.5e9 < x.nbytes / (spent / 1e3) < 21e9


def test_a_replay_takes_the_time_of_its_collectives():
    with dryrun.simulate("910b3", cards=2):
        torch.distributed.init_process_group("hccl")
        x, graph = torch.empty(2**26, device="npu"), torch.npu.NPUGraph()
        eager = milliseconds(lambda: torch.distributed.all_reduce(x))
        with torch.npu.graph(graph):
            torch.distributed.all_reduce(x)
        assert milliseconds(graph.replay) == pytest.approx(eager, rel=0.01)


def test_a_task_group_takes_the_time_of_its_update(card):
    x, graph, aside = torch.empty(2**28, device="npu"), torch.npu.NPUGraph(), torch.npu.Stream()
    with torch.npu.graph(graph):
        torch.npu.graph_task_group_begin(torch.npu.current_stream())
        x.neg_()
        group = torch.npu.graph_task_group_end(torch.npu.current_stream())

    def replay_on_half():
        graph.replay()
        with torch.npu.stream(aside):
            torch.npu.graph_task_update_begin(aside, group)
            x[: 2**27].neg_()
            torch.npu.graph_task_update_end(aside)

    assert milliseconds(replay_on_half) == pytest.approx(milliseconds(x[: 2**27].neg_), rel=0.02)


def test_attention_over_packed_prompts_takes_the_time_of_each(card):
    def attend(ends):
        x = torch.empty(ends[-1], 32, 128, dtype=torch.bfloat16, device="npu")
        lengths = {"actual_seq_lengths": ends, "actual_seq_lengths_kv": ends}
        score = torch.ops.npu.npu_fused_infer_attention_score
        return milliseconds(
            lambda: score(x, x, x, num_heads=32, input_layout="TND", sparse_mode=3, **lengths)
        )

    assert attend([8192, 16384]) == pytest.approx(2 * attend([8192]), rel=0.03)
