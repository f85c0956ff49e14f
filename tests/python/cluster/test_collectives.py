"""One rank that stands for all: values, traffic and the card's memory."""

import contextlib
import os

import pytest
import torch
import torch.distributed as dist
from cluster_jobs import traffic
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh

import dryrun
from dryrun.errors import SetupError

MIB = 2**20


@contextlib.contextmanager
def joined(cards, backend="hccl", device="910b3", **options):
    with dryrun.simulate(device, cards=cards, **options) as run:
        dist.init_process_group(backend)
        yield run


def npu(values, **options):
    return torch.tensor(values, device="npu", **options)


@pytest.mark.parametrize("backend", ["gloo", "hccl"])
@pytest.mark.parametrize("collective", ["broadcast_object_list", "scatter_object_list"])
def test_objects_from_a_rank_that_does_not_run_are_an_error(backend, collective):
    with joined(8, backend=backend), pytest.raises(RuntimeError, match="from rank 3, which is not"):
        getattr(dist, collective)([None], src=3)


def test_variables_are_torchruns_and_go_with_the_run():
    names = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK"]
    with joined(20, ranks="17"):
        assert [os.environ[name] for name in names] == ["17", "20", "1", "4", "2"]
        assert (dist.get_rank(), dist.get_world_size(), torch.npu.device_count()) == (17, 20, 4)
    assert not dist.is_initialized()
    assert not set(names) & set(os.environ)


@pytest.mark.parametrize(
    ("operation", "expected"),
    [("SUM", 9), ("AVG", 3), ("PRODUCT", 27), ("MIN", 3), ("MAX", 3), ("BOR", 3), ("BXOR", 3)],
)
def test_a_reduction_counts_every_rank(operation, expected):
    is_bitwise = operation.startswith("B")  # which HCCL refuses
    with joined(3, backend="gloo" if is_bitwise else "hccl"):
        value = torch.tensor([3], device="cpu" if is_bitwise else "npu")
        dist.all_reduce(value, getattr(dist.ReduceOp, operation))
        assert value.item() == expected


def test_gathers_and_scatters():
    with joined(4, ranks="2"):
        whole = torch.empty(8, dtype=torch.long, device="npu")
        dist.all_gather_into_tensor(whole, npu([5, 6]))
        assert whole.tolist() == [5, 6] * 4
        shard = npu([0.0])
        dist.reduce_scatter_tensor(shard, npu([1.0, 2.0, 3.0, 4.0]))
        assert shard.item() == 12
        dist.scatter(shard, [npu([float(n)]) for n in range(4)], src=2)
        assert shard.item() == 2
        parts = [npu([0.0]) for _ in range(4)]
        dist.gather(npu([7.0]), parts, dst=2)
        assert torch.cat(parts).tolist() == [7] * 4
        objects = [None] * 4
        dist.all_gather_object(objects, {"name": "é"})
        assert objects == [{"name": "é"}] * 4
        assert functional.all_reduce(npu([2]), "sum", dist.group.WORLD).tolist() == [8]


def test_objects_arrive_however_large_and_many():
    with joined(512):
        objects = [None] * 512
        dist.all_gather_object(objects, "x" * 4096)
        assert set(objects) == {"x" * 4096}
        dist.all_gather_object(objects, "y" * 2 * MIB, group=dist.new_group([0, 1]))
        assert objects[1] == "y" * 2 * MIB


def test_a_stand_ins_value_is_a_guess_and_a_roots_own_is_not():
    with joined(8) as run:
        seed, tokens = npu([42]), npu([100])
        dist.broadcast(seed, src=0)
        dist.all_reduce(tokens)
        assert (seed.item(), tokens.item()) == (42, 800)
    assert sorted((read.value, read.guessed) for read in run.report.host_reads) == [
        ("42", False),
        ("800", True),
    ]


def test_expert_split_sizes_add_up_and_tokens_come_back():
    with joined(8):
        experts = torch.randn(1001, 4096, device="npu").matmul(torch.randn(4096, 8, device="npu"))
        sent = torch.bincount(experts.topk(2).indices.flatten(), minlength=8)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent)
        assert sum(received.tolist()) == 2002
        tokens = torch.arange(2002, device="npu")
        there, back = torch.empty_like(tokens), torch.empty_like(tokens)
        dist.all_to_all_single(there, tokens, received.tolist(), sent.tolist())
        dist.all_to_all_single(back, there, sent.tolist(), received.tolist())
        assert torch.equal(back, tokens)


def test_traffic_by_group_and_collective():
    with joined(32) as run:
        mesh = init_device_mesh("npu", (4, 8), mesh_dim_names=("dp", "tp"))
        shard = torch.empty(MIB, dtype=torch.bfloat16, device="npu")
        for _ in range(3):
            dist.all_reduce(shard, group=mesh.get_group("tp"))
        dist.all_gather_into_tensor(shard.new_empty(4 * MIB), shard, group=mesh.get_group("dp"))
    (rank,) = run.report.ranks
    assert traffic(rank) == {
        "mesh_tp": {"all_reduce": (3, 6 * MIB)},
        "mesh_dp": {"all_gather": (1, 8 * MIB)},
    }
    assert [group.ranks for group in rank.groups] == ["0-7", "0,8,16,24"]
    assert (run.report.cards, rank.stands_for) == (32, "0-31")


def test_communicators_take_their_buffers_at_first_use_and_give_them_back(monkeypatch):
    def taken():
        return (free - torch.npu.mem_get_info()[0]) / MIB

    with joined(4) as run:
        value = npu([1.0])
        free = torch.npu.mem_get_info()[0]
        import torch_npu

        options = torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options()
        options.hccl_config = {"hccl_buffer_size": 8}
        small = dist.new_group(pg_options=options)
        other, host = dist.new_group(), dist.new_group(backend="gloo")
        dist.barrier(host)
        assert taken() == 0
        dist.all_reduce(value)
        assert taken() == 400
        dist.send(value, 1)
        assert taken() == 440
        dist.all_reduce(value, group=small)
        assert taken() == 456
        monkeypatch.setenv("HCCL_BUFFSIZE", "50")
        dist.all_reduce(value, group=other)
        assert taken() == 556
        dist.destroy_process_group(other)
        assert taken() == 456
    outside = run.report.ranks[0].outside_allocator_bytes
    assert outside == pytest.approx(0.4 * 2**30 + 556 * MIB, abs=1)


def test_a_communicator_can_be_what_does_not_fit():
    with joined(2) as run:
        weights = torch.empty(
            torch.npu.mem_get_info()[0] - 100 * MIB, dtype=torch.uint8, device="npu"
        )
        dist.broadcast(weights, src=0)
    assert not run.report.fits
    assert "hccl communicator" in run.report.ranks[0].out_of_memory.message


def test_gathering_into_a_list_needs_a_flat_copy():
    with joined(8):
        parts = [torch.empty(4 * MIB, dtype=torch.uint8, device="npu") for _ in range(8)]
        before = torch.npu.memory_allocated()
        dist.all_gather(parts, parts[0])
        assert torch.npu.max_memory_allocated() - before == pytest.approx(32 * MIB, rel=0.07)


@pytest.mark.parametrize(("mode", "reused"), [("0", False), ("1", True), ("2", True)])
def test_a_waited_collective_frees_its_tensor_at_once_by_default(monkeypatch, mode, reused):
    monkeypatch.setenv("MULTI_STREAM_MEMORY_REUSE", mode)
    with joined(8):
        gradients = torch.empty(256 * MIB, device="npu")
        address = gradients.data_ptr()
        dist.all_reduce(gradients)
        del gradients
        assert (torch.empty(256 * MIB, device="npu").data_ptr() == address) == reused


def test_mistakes_fail_as_on_real_cards():
    with joined(4):
        with pytest.raises(ValueError, match="world_size times input"):
            dist.all_gather_into_tensor(npu([0, 0, 0]), npu([1]))
        with pytest.raises(ValueError, match="contiguous"):
            dist.all_reduce(npu([1, 2, 3, 4])[::2])
        with pytest.raises(RuntimeError, match="Split sizes"):
            dist.all_to_all_single(npu([0] * 4), npu([0] * 4), [1, 1, 1, 2], [1, 1, 1, 1])
        with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
            dist.all_reduce(torch.ones(1))


def test_nccl_on_an_npu_needs_transfer():
    with pytest.raises(RuntimeError, match="NCCL built in"), joined(2, "nccl"):
        pass
    with joined(2, "cpu:gloo,cuda:nccl", transfer=True) as run:
        on_card, on_host = torch.ones(1, device="cuda"), torch.ones(1)
        dist.all_reduce(on_card)
        dist.all_reduce(on_host)
        assert (on_card.item(), on_host.item()) == (2, 2)
    assert [group.backend for group in run.report.ranks[0].groups] == ["hccl", "gloo"]


def test_a_hard_coded_world_size_is_refused(tmp_path):
    with dryrun.simulate(cards=8), pytest.raises(SetupError, match="rank 0 of 4"):
        dist.init_process_group("hccl", f"file://{tmp_path}/store", rank=0, world_size=4)


def test_one_card_needs_no_launcher(card):
    dist.init_process_group("hccl")
    value = npu([5])
    dist.all_reduce(value)
    assert (dist.get_world_size(), value.item()) == (1, 5)
    assert not card.report.host_reads[0].guessed
