"""What depends on the release of PyTorch, and on earlier runs in the process."""

import pytest
import torch
from torch import nn

import dryrun

MIB = 2**20


def test_only_a_later_torch_npu_reads_the_common_variable(monkeypatch):
    monkeypatch.delenv("DRYRUN_STACK")
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "roundup_power2_divisions:2")
    with dryrun.simulate("910b3") as run:
        kept = torch.empty(33 * MIB, dtype=torch.uint8, device="npu")
        allocated = torch.npu.memory_allocated()
    del kept
    is_read = torch.__version__ >= "2.13"
    # The next of 32, 48 and 64 MiB; or else a 34 MiB segment, whose rest is too small to split off.
    assert allocated == (48 * MIB if is_read else 34 * MIB)
    assert ("PYTORCH_ALLOC_CONF has no effect" in str(run.report)) != is_read


@pytest.mark.parametrize("name", ["PYTORCH_NO_NPU_MEMORY_CACHING", "TORCH_NPU_USE_COMPATIBLE_IMPL"])
def test_a_variable_that_is_not_simulated_is_named(card, monkeypatch, name):
    assert name not in str(card.report)
    monkeypatch.setenv(name, "1")
    assert f"{name} is not simulated" in str(card.report)


def test_rejected_requests_are_counted(monkeypatch):
    settings = "throw_on_npumalloc_oom:True"
    monkeypatch.setenv("PYTORCH_NPU_ALLOC_CONF", settings)
    with dryrun.simulate("910b3", oom="raise"):
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(2**37, dtype=torch.uint8, device="npu")
        assert torch.npu.memory_stats()["num_oom_rejections"] == 1


def test_a_small_model_gets_real_weights_after_a_run_with_a_large_one():
    def weights():
        torch.manual_seed(0)
        return nn.Linear(2048, 2048).weight

    real = weights()
    with dryrun.simulate("910b3"):
        nn.Linear(8192, 8192)
    with dryrun.simulate("910b3"):
        assert torch.equal(weights(), real)


def test_values_that_a_kernel_refuses_raise(card):
    odds = torch.tensor([1.5], device="npu")
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        nn.functional.binary_cross_entropy(odds, torch.ones_like(odds))
