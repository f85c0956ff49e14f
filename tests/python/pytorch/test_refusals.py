"""What a card refuses, and what it only warns of. The verdicts are those of CANN's, op-plugin's and
torch_npu's source, and the first rows of REFUSED are failures that users reported."""

import os
import re

import pytest
import torch
import torch.distributed as dist
from torch import bfloat16, complex64, float64, int32, int64, nn, uint8
from torch.nn import functional as F

import dryrun

FP8 = torch.float8_e4m3fn
LAST = torch.channels_last


def x(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype).to("npu")


def assign(tensor, index, value):
    tensor[index] = value


def scaled_step():
    weight, scaler = nn.Parameter(x(4)), torch.amp.GradScaler("npu")
    scaler.scale(weight.sum()).backward()
    scaler.step(torch.optim.SGD([weight]))
    scaler.update()


def fused_step(rate):
    weight = nn.Parameter(x(4))
    weight.sum().backward()
    torch.optim.AdamW([weight], rate, fused=True).step()


def is_in_this_file(finding):
    return finding.location.rpartition(":")[0].endswith("test_refusals.py")


# The card, the call, and the operator, the limit and the way round that its error names.
REFUSED = [
    (
        "910b3",
        lambda: x(9, 4, dtype=complex64)[x(2, dtype=int64)],
        r"aclnnIndex\).*DT_COMPLEX64.*view_as_real",
    ),
    (
        "910b3",
        lambda: x(4, 4, dtype=float64).repeat_interleave(2, 1),
        "aclnnRepeatInterleaveIntWithDim.*DT_DOUBLE.*float32",
    ),
    ("310p", lambda: x(4, dtype=bfloat16).half(), "aclnnCast.*DT_BFLOAT16.*on the CPU"),
    ("910b3", lambda: x(*[2] * 9).movedim(0, -1).flatten(), "clone.*8 dimensions, not 9.*Merge"),
    (
        "910b3",
        lambda: x(2, 3, 4, 4).contiguous(memory_format=LAST),
        "^contiguous.*channels_last.*Leave out",
    ),
    ("910b3", lambda: x(2, 3, 4, 4).to(memory_format=LAST), "^_to_copy.*channels_last.*Leave out"),
    (
        "910b3",
        lambda: torch.empty(2, 3, 4, 4, device="npu", memory_format=LAST),
        "^empty.*channels_last.*Leave out",
    ),
    ("910b3", lambda: x(4, 4, dtype=int64) @ x(4, 4, dtype=int64), "matmul.*DT_INT64.*Cast"),
    ("910b3", lambda: x(4, 4, dtype=float64) @ x(4, dtype=float64), "matmul.*DT_DOUBLE.*float32"),
    ("910b3", lambda: x(*[2] * 7) @ x(2, 2), "matmul.*6 dimensions.*Flatten"),
    ("910a", lambda: x(4, 4, dtype=bfloat16) @ x(4, dtype=bfloat16), "matmul.*BFLOAT16.*float16"),
    (
        "910b3",
        lambda: torch._scaled_mm(x(16, 16, dtype=FP8), x(16, 16, dtype=FP8).t(), x(1), x(1)),
        "_scaled_mm.*only on the Ascend 950.*bfloat16",
    ),
    ("910b3", lambda: x(4, dtype=int32).max(0), "aclnnMaxDim.*DT_INT32"),
    ("910b3", lambda: x(4, dtype=uint8).masked_fill(x(4) > 0, 2), "masked_fill.*DT_UINT8"),
    ("910b3", lambda: x(4, dtype=complex64).norm(), "vector_norm.*no complex input.*abs"),
    ("910b3", lambda: torch._foreach_exp([x(4, dtype=float64)]), "_foreach_exp.*DT_DOUBLE"),
    ("910b3", lambda: F.max_pool2d(x(1, 2, 8, 8), 2, dilation=2), "max_pool2d.*dilation"),
    (
        "910b3",
        lambda: assign(x(4, 4), x(2, dtype=int64), x(2, 4).half()),
        "index_put.*got float32 and float16. Cast values to float32",
    ),
    ("910b3", lambda: assign(x(4, 4), x(4) > 0, x(4).half()), "index_put.*one dtype"),
    (
        "910b3",
        lambda: F.nll_loss(x(2, 4).half(), x(2, dtype=int64), x(4)),
        "nll_loss.*Cast weight to float16",
    ),
]

# The card, the call, and its one finding.
FINDINGS = [
    ("910b3", lambda: fused_step(x() / 10), "_fused_adamw_ has no kernel"),
    ("910b3", lambda: torch._assert_async(x(1)), "_assert_async has no kernel"),
    (
        "910b3",
        lambda: torch.fake_quantize_per_tensor_affine(x(4), 0.1, 0, 0, 255),
        "fake_quantize.* has no kernel",
    ),
    ("910b3", lambda: x(4).to(FP8), "no cast to or from float8"),
    # The list is that of the prebuilt kernel, and this card compiles its own.
    ("910a", lambda: x(4, 4, dtype=int64) @ x(4, dtype=int64), "DT_INT64"),
]

# Neighbours of the calls above, and calls that PyTorch makes by itself.
ACCEPTED = [
    ("950pr", lambda: x(9, 4, dtype=complex64)[x(2, dtype=int64)]),
    ("950pr", lambda: x(4).to(FP8)),
    ("310p", lambda: x(4, 4, dtype=bfloat16).t().contiguous().cpu()),
    ("910b3", lambda: x(*[2] * 9).cpu()),
    ("910b3", lambda: x(2, 3, 1, 1).contiguous(memory_format=LAST)),
    (
        "910b3",
        lambda: F.group_norm(x(2, 4, 4, 4).movedim(-1, 1).requires_grad_(), 2).sum().backward(),
    ),
    ("910b3", lambda: x(4, dtype=int32).max()),
    ("910b3", lambda: x(4, dtype=torch.bool).cumsum(0)),
    ("910b3", lambda: x(4).lerp(x(4), torch.tensor(0.5, dtype=float64))),
    ("910b3", lambda: x(4, dtype=float64).clone()),
    ("910b3", lambda: x(4, 4).scatter_(1, x(4, 1, dtype=int32), 0.0)),
    ("910b3", lambda: x(4, 4).requires_grad_().gather(1, x(4, 1, dtype=int32)).sum().backward()),
    ("910b3", lambda: torch._foreach_exp([x(4, dtype=int64)])),
    ("910b3", lambda: F.cross_entropy(x(2, 4), x(2, dtype=int32))),
    ("910b3", lambda: F.cross_entropy(x(2, 4), x(2, dtype=torch.uint8))),
    ("910b3", lambda: torch.fft.ifftshift(torch.fft.fftshift(x(4, 4, dtype=complex64)))),
    ("910b3", lambda: (x(4, dtype=complex64).requires_grad_() * 2j).abs().sum().backward()),
    ("910b3", lambda: repr(x(99, 99, dtype=complex64))),
    (
        "910b3",
        lambda: (
            nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 4, 3).npu())(x(1, 4, 8))
            .sum()
            .backward()
        ),
    ),
    ("910b3", lambda: nn.init.trunc_normal_(torch.empty(4096, 4096, device="npu"), std=0.02)),
    ("910b3", lambda: fused_step(0.1)),
    ("910b3", scaled_step),
]


@pytest.mark.parametrize(("device", "call", "pattern"), REFUSED[:4])
def test_a_refusal_is_raised(device, call, pattern):
    with dryrun.simulate(device), pytest.raises(RuntimeError, match=pattern):
        call()


@pytest.mark.parametrize(("device", "call", "pattern"), REFUSED)
def test_a_refusal_can_be_listed_instead(device, call, pattern):
    with dryrun.simulate(device, unsupported="report") as run:
        call()
    (finding,) = run.report.findings
    assert finding.refused
    assert re.search(pattern, finding.message)
    assert is_in_this_file(finding)


@pytest.mark.parametrize(("device", "call", "pattern"), FINDINGS)
def test_a_finding_raises_nothing(device, call, pattern):
    with dryrun.simulate(device) as run:
        call()
    (finding,) = run.report.findings
    assert not finding.refused
    assert re.search(pattern, finding.message)
    assert is_in_this_file(finding)


@pytest.mark.filterwarnings("ignore:Device do not support double")
@pytest.mark.parametrize(("device", "call"), ACCEPTED)
def test_what_the_card_takes_passes_in_silence(device, call):
    with dryrun.simulate(device) as run:
        call()
    assert not run.report.findings
    assert "rule_failed" not in [note.code for note in run.report.typed_notes]


def test_a_number_can_be_assigned_whatever_kernel_pytorch_picks(card):
    image = x(4, dtype=uint8)
    image[torch.tensor([True, False, False, False], device="npu")] = 7
    image[torch.tensor([3], device="npu")] = 9
    assert image.tolist() == [7, 1, 1, 9]


def test_max_pools_indices_are_a_mask_that_cannot_unpool(card):
    pooled, mask = F.max_pool2d(x(1, 2, 8, 8), 2, return_indices=True)
    assert (mask.shape, mask.dtype) == ((1, 2, 2 * 2, 32 * (16 // 16 + 1)), torch.int8)
    with pytest.raises(RuntimeError, match=r"only an int8 mask\. Pool on the CPU"):
        F.max_unpool2d(pooled, mask, 2)


@pytest.mark.parametrize(("layers", "compilations"), [(1, 0), (2, 1)])
def test_only_the_simplest_lstm_has_a_prebuilt_kernel(card, layers, compilations):
    nn.LSTM(4, 4, layers).npu()(x(3, 2, 4))
    assert card.report.compilations.count == compilations


def test_torchvisions_nms_falls_back_to_the_host(card):
    pytest.importorskip("torchvision").ops.nms(x(8, 4), x(8), 0.5)
    assert [finding.kind for finding in card.report.findings] == ["cpu_fallback"]


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (lambda: dist.all_reduce(x(4, dtype=float64)), "all_reduce.*DT_DOUBLE.*float32"),
        (lambda: dist.all_reduce(x(4, dtype=int32), dist.ReduceOp.BAND), "ReduceOp.BAND.*MIN"),
        (lambda: dist.all_reduce(x(4, 8).t()), "only contiguous tensors. Call .contiguous"),
    ],
)
def test_hccl_refuses(call, pattern):
    with dryrun.simulate("910b3", cards=8):
        dist.init_process_group("hccl")
        dist.broadcast(x(4, dtype=float64), 0)
        with pytest.raises(RuntimeError, match=pattern):
            call()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_cannot_use_its_parents_card(card):
    x(4)
    if (child := os.fork()) == 0:
        try:
            x(4)
        except RuntimeError as error:
            os._exit(7 if "'spawn' start method" in str(error) else 1)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_every_refusal_on_an_nvidia_card_is_listed_and_the_status_is_1(shell):
    script = """
        import torch
        x, index = torch.ones(16, 16, device="cuda"), torch.arange(16, device="cuda")
        small = x.to(torch.float8_e4m3fn)
        torch._scaled_mm(small, small.t(), x[0, 0], x[0, 0])
        x.long().softmax(0)
        torch.nn.functional.cross_entropy(x, index.int())
        torch.linalg.svd(x.bfloat16())
        x[index] = x.half()
        print((x.double() @ x.double()).dtype, x.cfloat()[index].dtype)
    """
    result = shell.run(script, "--device", "a100-80gb", "--unsupported", "report")
    assert (result.status, result.stdout) == (1, "torch.float64 torch.complex64\n")
    listed = {row["location"].rpartition(":")[2]: row for row in result.report["findings"]}
    assert {line: row["message"].split()[0] for line, row in listed.items() if row["refused"]} == {
        "5": "_scaled_mm",
        "6": "_softmax",
        "7": "nll_loss_forward",
        "8": "_linalg_svd",
        "9": "_index_put_impl_",
    }


@pytest.mark.parametrize(
    ("option", "status", "cause"),
    [
        ("--fail-on-findings", 3, "no portability finding is allowed"),
        ("--unsupported=report", 1, "the card refuses a call"),
    ],
)
def test_a_search_over_a_cluster_obeys_the_flags(shell, option, status, cause):
    script = f"""
        import torch
        torch.distributed.init_process_group("hccl")
        x = torch.ones(4, device="npu")
        x.lgamma() if {status} == 3 else x.int().max(0)
    """
    result = shell.dryrun(
        "fit", "--vary", "n=1..1", "--cards", 2, option, shell.write(script), "{n}"
    )
    assert result.status == status
    assert cause in (result.stdout + result.stderr).partition("LIMIT")[2]
