"""The Python interface of torch_npu and torchair, apart from operators."""

import copy
import ctypes
import importlib
import inspect

import pytest
import torch
import torch.distributed as dist
from torch import nn

import dryrun

MIB = 2**20


@pytest.fixture(autouse=True)
def npu(card):
    return importlib.import_module("torch_npu")


def said(run, words):
    return words in str(run.report)


@pytest.mark.parametrize(("device", "ordinal"), [("910b3", 223), ("910b4", 224), ("310p", 202)])
def test_the_soc_version_is_torch_npus_ordinal(device, ordinal):
    with dryrun.simulate(device):
        assert torch.npu.get_soc_version() == ordinal


def test_a_release_candidate_of_cann_comes_before_its_release(npu):
    installed = npu.utils.collect_env.get_cann_version()
    is_at_least = npu.npu.utils._is_gte_cann_version
    assert is_at_least(installed) and is_at_least(f"{installed[:3]}.RC1")
    assert not is_at_least("99.0.RC1")


def test_only_a_chip_that_saturates_has_an_overflow_flag(npu, monkeypatch):
    with pytest.raises(RuntimeError, match="npu_check_overflow"):
        torch.npu.get_npu_overflow_flag()
    assert npu.npu.utils.npu_check_overflow(torch.tensor([1, torch.inf], device="npu"))
    with dryrun.simulate("910a"):
        assert torch.npu.get_npu_overflow_flag() is False
    monkeypatch.setenv("INF_NAN_MODE_FORCE_DISABLE", "1")
    assert torch.npu.get_npu_overflow_flag() is False


def test_some_allocator_settings_cannot_change_at_run_time():
    torch.npu.memory._set_allocator_settings("max_split_size_mb:128")
    assert torch.npu.memory_stats()["max_split_size"] == 128 * MIB
    with pytest.raises(ValueError, match="unsupported setting: garbage_collection_threshold"):
        torch.npu.memory._set_allocator_settings("garbage_collection_threshold:0.5")


def test_a_streams_limit_on_cores_falls_back_to_its_cards(card):
    stream = torch.npu.Stream()
    torch.npu.set_device_limit(0, cube_num=12)
    torch.npu.set_stream_limit(stream, vector_num=8)
    assert torch.npu.get_stream_limit(stream) == {"cube_core_num": 12, "vector_core_num": 8}
    torch.npu.reset_stream_limit(stream)
    assert torch.npu.get_stream_limit(stream) == {"cube_core_num": 12, "vector_core_num": 40}
    assert said(card, "times are for the whole chip")
    with pytest.raises(RuntimeError, match="only once"):
        torch.npu.set_device_limit(0, cube_num=4)


def test_captured_tasks_can_be_updated(npu):
    x, graph = torch.ones(8, device="npu"), torch.npu.NPUGraph()
    event, side = torch.npu.ExternalEvent(), torch.npu.SyncLaunchStream()
    with pytest.raises(RuntimeError, match="being captured"):
        torch.npu.graph_task_group_begin(side)
    with torch.npu.graph(graph):
        stream = torch.npu.current_stream()
        event.wait(stream)
        event.reset(stream)
        torch.npu.graph_task_group_begin(stream)
        x.add_(1)
        handle = torch.npu.graph_task_group_end(torch.npu.current_stream())
    assert isinstance(handle, npu._C._NPUTaskGroupHandle)
    torch.npu.graph_task_update_begin(side, handle)
    torch.npu.graph_task_update_end(side)
    event.record(side)
    stream.wait_event(event)
    with pytest.raises(RuntimeError, match="needs graph_task_update_begin"):
        torch.npu.graph_task_update_end(side)


def test_weak_and_swapped_tensors_hold_none_of_the_cards_memory(npu):
    owner = torch.empty(1024, 1024, device="npu")
    weak = npu._C._weak_ref_tensor(owner[2:].T)
    assert (weak.data_ptr(), weak.stride()) == (owner[2:].data_ptr(), (1, 1024))
    del owner
    swapped = npu.empty_with_swapped_memory((1024, 1024), dtype=torch.half, device="npu")
    swapped.zero_()
    assert swapped.is_npu and torch.npu.memory_allocated() == 0
    assert (swapped + 1).shape == (1024, 1024) and (weak * 2).cpu().shape == (1024, 1022)


def test_marked_ranges_nest():
    from torch_npu.npu import mstx

    assert [mstx.range_push("a"), mstx.range_push("b")] == [0, 1]
    assert [mstx.range_pop() for _ in range(3)] == [1, 0, -1]
    assert mstx.mstx_range("double")(lambda x: 2 * x)(3) == 6


def test_each_hccl_group_has_its_own_name(npu):
    options = npu._C._distributed_c10d.ProcessGroupHCCL.Options
    assert hasattr(options, "hccl_config") and options().global_ranks_in_group == []
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    groups = (dist.group.WORLD, dist.new_group([0], pg_options=options()), dist.group.WORLD)
    world, other, again = (
        g._get_backend(torch.device("npu")).get_hccl_comm_name(0) for g in groups
    )
    assert world == again != other


def test_what_is_not_simulated_says_so(npu, card):
    import torchair
    from torch_npu.profiler import dynamic_profile
    from torchair.ge_concrete_graph import ge_apis

    assert (npu.hifloat8, npu.float4_e2m1fn_x2, ge_apis.DataType.DT_BF16) == (290, 296, 27)
    assert torchair.register_fx_node_ge_converter(torch.ops.aten.add.Tensor)(len) is len
    dynamic_profile.step()
    with pytest.raises(NotImplementedError, match=r"torchair\.ge\.custom_op"):
        torchair.ge.custom_op("Add")
    with pytest.raises(AttributeError, match=r"does not simulate torch_npu\.utils\.nothing"):
        npu.utils.nothing  # noqa: B018
    torch.npu.MemPool(torch.npu.memory.NPUPluggableAllocator("a.so", "get", "put")._allocator)
    for words in ("A converter", "dynamic_profile", "own allocator is not run"):
        assert said(card, words)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {"momentum": 0.9, "dampening": 0.5, "weight_decay": 0.1}),
        ("SGD", {}),
        ("Adam", {"amsgrad": True, "weight_decay": 0.1}),
        ("AdamW", {}),
        ("Adadelta", {}),
        ("RMSprop", {"momentum": 0.5, "centered": True}),
    ],
)
def test_a_fused_optimizer_takes_the_steps_of_pytorchs(npu, name, settings, monkeypatch):
    # A dry run computes with no weights, so these tensors must not be known as such.
    monkeypatch.setattr("dryrun.pytorch.steps._tag", lambda _optimizer: None)
    results = []
    for device, kind in (
        ("cpu", getattr(torch.optim, name)),
        ("npu", getattr(npu.optim, f"NpuFused{name}")),
    ):
        weights = [torch.arange(1.0, n, device=device).requires_grad_() for n in (3, 5, 4)]
        groups = [{"params": weights[:2]}, {"params": weights[2:], "lr": 0.2}]
        optimizer = kind(groups, lr=0.1, **settings)
        for _ in range(3):
            optimizer.zero_grad()
            sum((weight**2).sum() for weight in weights).backward()
            optimizer.step()
        results.append(torch.cat(weights).tolist())
    assert results[1] == pytest.approx(results[0])


def test_a_fused_optimizer_keeps_gradients_and_needs_whole_temporaries(npu):
    weights = [nn.Parameter(torch.empty(4 * MIB, device="npu")) for _ in range(4)]
    size = 64 * MIB
    optimizer = npu.optim.NpuFusedAdamW(weights)
    for _ in range(2):
        sum(weight.sum() for weight in weights).backward()
        torch.npu.reset_peak_memory_stats()
        optimizer.step()
        optimizer.zero_grad()
    assert npu.utils.is_combined_tensor_valid(optimizer.get_combined_params()[0], weights)
    # Weights, gradients and two moments, then a square root and its quotient.
    assert torch.npu.memory_allocated() == pytest.approx(4 * size, rel=0.03)
    assert torch.npu.max_memory_allocated() == pytest.approx(6 * size, rel=0.03)
    assert optimizer.clip_grad_norm_fused_(1.0).shape == ()
    assert copy.deepcopy(optimizer.state_dict())["state"][3]["step"] == 2


def test_combined_tensors_keep_their_sizes_and_share_their_values(npu):
    first, second = torch.ones(2, 3, device="npu"), torch.full((2,), 2.0, device="npu")
    combined = npu.utils.npu_combine_tensors([first, second]).mul_(2)
    assert [npu.get_storage_size(t) for t in (first, second, combined)] == [6, 2, 8]
    assert second.tolist() == npu.utils.get_part_combined_tensor(combined, 6, 2).tolist() == [4, 4]


def test_drop_path_drops_whole_samples():
    from torch_npu.contrib.module import NpuDropPath

    layer, x = NpuDropPath(0.5), torch.ones(64, 2)
    assert {tuple(row) for row in layer(x).tolist()} == {(0, 0), (2, 2)}
    assert layer.eval()(x) is x


def test_a_fused_optimizer_refuses_bfloat16(npu):
    layer = nn.Linear(2, 2).to("npu", torch.bfloat16)
    layer.weight.sum().backward()
    with pytest.raises(TypeError, match="float32 or float16"):
        npu.optim.NpuFusedAdamW(layer.parameters()).step()


def with_outliers(count, dtype=torch.float32):
    return torch.cat([torch.zeros(count), torch.ones(20_000 - count)]).to(dtype)


NAN = float("nan")
COMPARISONS = [
    ("assertRtolEqual", torch.tensor([1e6]), torch.tensor([1e6 + 50]), True),
    ("assertRtolEqual", torch.tensor([1.0]), torch.tensor([1.001]), False),
    ("assertRtolEqual", torch.tensor([1.0]).half(), torch.tensor([1.001]).half(), True),
    ("assertRtolEqual", with_outliers(0), with_outliers(2), True),
    ("assertRtolEqual", with_outliers(0), with_outliers(3), False),
    ("assertRtolEqual", with_outliers(0, torch.bfloat16), with_outliers(1, torch.bfloat16), False),
    ("assertRtolEqual", torch.tensor([NAN, torch.inf]), [NAN, torch.inf], True),
    ("assertRtolEqual", torch.tensor([NAN]), [1.0], False),
    ("assertRtolEqual", torch.tensor([torch.inf]), [1.0], False),
    ("assertRtolEqual", torch.ones(2).numpy(), torch.ones(2).double().numpy(), False),
    ("assertRtolEqual", torch.ones(2), torch.ones(1, 2), False),
    ("assertEqual", {"a": [torch.ones(2), 1]}, {"a": [torch.ones(2) + 1e-6, 1.000001]}, True),
    ("assertEqual", {"a": [torch.ones(2)]}, {"a": [torch.ones(2) + 1e-4]}, False),
    ("assertEqual", torch.tensor([2**60]), torch.tensor([2**60 + 1]), False),
    ("assertEqual", [1, 2], [1, 2, 3], False),
    ("assertEqual", "one", "one", True),
    ("assertNotEqual", torch.ones(2), torch.ones(2), False),
]


def test_the_test_case_has_torch_npus_tolerances():
    from torch_npu.testing.testcase import TestCase

    for method, x, y, passes in COMPARISONS:
        try:
            getattr(TestCase(), method)(x, y)
        except AssertionError:
            assert not passes, (method, x, y)
        else:
            assert passes, (method, x, y)


def test_a_suite_is_expanded_and_skips_other_cards():
    import unittest

    from torch_npu.testing import common_distributed, common_utils, decorator, testcase

    @decorator.instantiate_tests
    class Suite(testcase.TestCase):
        @decorator.Dtypes(torch.float32, torch.int32)
        @decorator.Formats(0, 2)
        @common_utils.SupportedDevices(["Ascend910B"])
        def test_right(self, device, dtype, npu_format):
            host, card = common_utils.create_dtype_tensor((2, 3), dtype, npu_format, device=device)
            self.assertRtolEqual(host * 2, card * 2)

        def test_wrong(self):
            host, card = common_utils.create_common_tensor(["float32", -1, (4,)], 1, 2)
            self.assertRtolEqual(host, card * 2)

        @common_utils.SupportedDevices(["Ascend910_93"])
        def test_another_chip(self):
            self.fail()

        @common_distributed.skipIfUnsupportMultiNPU(2)
        def test_two_cards(self):
            self.fail()

    result = unittest.defaultTestLoader.loadTestsFromTestCase(Suite).run(unittest.TestResult())
    assert (result.testsRun, len(result.skipped), result.errors) == (7, 2, [])
    assert [test._testMethodName for test, _ in result.failures] == ["test_wrong"]
    assert list(inspect.signature(Suite.test_right_int32_2).parameters) == ["self"]


def test_a_stream_from_the_runtime_can_be_used():
    handle = ctypes.c_void_p()
    assert torch.npu.npurt().npuStreamCreate(ctypes.addressof(handle)) == 0
    with torch.npu.stream(torch.npu.ExternalStream(handle.value)):
        assert torch.npu.current_stream().npu_stream == handle.value != 0
    with pytest.raises(RuntimeError, match="no stream"):
        torch.npu.Stream(stream_id=-1, device_index=0, device_type=20)


def test_an_option_takes_only_its_own_values():
    torch.npu.set_option({"ACL_OP_DEBUG_LEVEL": 4})
    with pytest.raises(ValueError, match=r"ACL_OP_DEBUG_LEVEL should be in .* but got 5"):
        torch.npu.set_option({"ACL_OP_DEBUG_LEVEL": 5})
