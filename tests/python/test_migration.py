"""Moving CUDA programs to the NPU."""

import pytest
import torch
from torch import nn

import dryrun


def cuda_program():
    assert torch.cuda.is_available() and torch.cuda.get_device_name() == "Ascend910B3"
    torch.cuda.set_device(torch.device("cuda:0"))
    model = nn.Linear(8, 8).cuda()
    optimizer = torch.optim.Adam(model.to("cuda").parameters())
    scaler = torch.amp.GradScaler("cuda")
    generator = torch.Generator(device="cuda")
    assert isinstance(generator, torch.Generator)
    x = torch.randn(4, 8, device=torch.device("cuda"), generator=generator)
    with torch.autocast("cuda", dtype=torch.float16):
        output = model(x + torch.ones(8).to(0) + torch.ones(8).cuda(non_blocking=True))
    assert (output.dtype, output.device.type, output.is_cuda) == (torch.float16, "npu", True)
    scaler.scale(output.sum()).backward()
    scaler.step(optimizer)
    assert torch.cuda.memory_allocated() == torch.npu.memory_allocated() > 0


def test_importing_transfer_to_npu(card):
    from torch_npu.contrib import transfer_to_npu  # noqa: F401

    cuda_program()
    assert card.report.steps == 1


def test_an_error_leaves_an_nvtx_range_as_itself():
    with dryrun.simulate(transfer=True), pytest.raises(KeyError), torch.cuda.nvtx.range("step"):
        raise KeyError


def test_the_transfer_option_ends_with_its_run():
    with dryrun.simulate(transfer=True):
        cuda_program()
    assert not torch.cuda.is_available()


@pytest.mark.parametrize("setting", [None, "", "no", "No", "false", "False"])
def test_use_npu_is_off(card, monkeypatch, setting):
    monkeypatch.delenv("USE_NPU", raising=False)
    if setting is not None:
        monkeypatch.setenv("USE_NPU", setting)
    assert not dryrun.use_npu() and not torch.cuda.is_available()


def test_use_npu_transfers_and_selects_math_attention(card, monkeypatch):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    monkeypatch.setenv("USE_NPU", "1")
    # Puts the switches back afterwards.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        assert dryrun.use_npu()
        switches = torch.backends.cuda
        assert switches.math_sdp_enabled()
        assert not (switches.flash_sdp_enabled() or switches.mem_efficient_sdp_enabled())
        cuda_program()


@torch.no_grad()
def test_the_fallback_passes_where_an_old_stack_fails():
    with dryrun.simulate("910b3-old-stack"):
        attention = nn.MultiheadAttention(16, 2, batch_first=True).npu().eval()
        x = torch.randn(2, 5, 16, device="npu")
        with pytest.raises(NotImplementedError, match="_native_multi_head_attention"):
            attention(x, x, x)
        with dryrun.attention_fallback(attention):
            assert attention(x, x, x)[0].shape == x.shape


@torch.no_grad()
def test_the_fallback_keeps_results_and_restores_after_an_error():
    attention = nn.MultiheadAttention(16, 2, dropout=0.5, batch_first=True)
    model, x = nn.Sequential(attention).eval(), torch.randn(2, 5, 16)
    expected = attention(x, x, x)[0]
    with dryrun.attention_fallback(model, enable=False):
        assert not attention.training
    with pytest.raises(KeyError), dryrun.attention_fallback(model):
        with dryrun.attention_fallback(model):
            torch.testing.assert_close(attention(x, x, x)[0], expected)
        assert (attention.training, attention.dropout) == (True, 0)
        raise KeyError
    assert (attention.training, attention.dropout) == (False, 0.5)
    for _ in range(2):
        dryrun.apply_attention_fallback(model)
    dryrun.restore_attention_fallback(model)
    assert (attention.training, attention.dropout) == (False, 0.5)
