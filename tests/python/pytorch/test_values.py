"""Host reads: what they give, and what the user is told."""

import math
import threading

import pytest
import torch
from torch import nn

import dryrun

pytestmark = pytest.mark.usefixtures("card")


def absent(*shape):
    return torch.randn(*shape, 4096, device="npu") @ torch.randn(4096, 4096, device="npu")


def warnings_in(capsys):
    return capsys.readouterr().err.count("host read")


SMALL_PROGRAMS = {
    "arithmetic": lambda x: (x * 2 + 1).cumsum(1).sum(0),
    "mask": lambda x: x[x > 4],
    "nonzero": lambda x: (x % 3 == 0).nonzero(),
    "unique": lambda x: torch.cat((x // 5).unique(return_counts=True)),
    "masked_select": lambda x: x.masked_select(x < 3),
    "assignment": lambda x: x.index_put_((x > 9,), x.new_zeros(())),
    "view_write": lambda x: (x.t()[1].fill_(7), x)[1],
    "sort": lambda x: x.flip(1).sort().indices,
    "repeat": lambda x: x[0].repeat_interleave(x[0]),
    "bincount": lambda x: (x.flatten() % 5).bincount(),
    "one_hot": lambda x: nn.functional.one_hot(x[0]),
    "linspace": lambda x: torch.linspace(0, 0.5, 5, device=x.device),
    "product": lambda x: x.float() @ x.float().T,
}


@pytest.mark.parametrize("program", SMALL_PROGRAMS.values(), ids=SMALL_PROGRAMS)
def test_small_results_are_those_of_the_cpu(card, program):
    expected = program(torch.arange(12).view(3, 4))
    assert torch.equal(program(torch.arange(12, device="npu").view(3, 4)).cpu(), expected)
    assert not any(read.guessed for read in card.report.host_reads)


READS = {
    "item": lambda x: x.sum().item(),
    "bool": lambda x: bool(x.sum() > 0),
    "int": lambda x: int(x.sum()),
    "float": lambda x: float(x.sum()),
    "tolist": lambda x: x[0, :3].tolist(),
    "numpy": lambda x: x.numpy(force=True),
    "cpu": lambda x: x.cpu(),
    "copy": lambda x: torch.empty(x.shape).copy_(x),
    "equal": lambda x: x.equal(x + 1),
    "nonzero": lambda x: x.nonzero(),
    "unique": lambda x: x.unique(),
    "mask": lambda x: x[x > 0],
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_each_kind_of_read_warns_once(card, capsys, read):
    x = absent(512)
    # Often enough for the interpreter to specialise the call.
    for _ in range(30):
        read(x)
    (entry,) = card.report.host_reads
    assert (entry.count, entry.guessed) == (30, True)
    assert entry.location == f"{__file__}:{read.__code__.co_firstlineno}"
    assert warnings_in(capsys) == 1


def test_two_callers_of_one_helper_are_two_stacks(card, capsys):
    def helper():
        return absent(8).mean().item()

    helper()
    helper()
    text = capsys.readouterr().err
    assert len(card.report.host_reads) == text.count("host read") == 2
    assert "absent(8).mean().item()" in text and "mock(" in text


def test_printing_and_initialisation_are_quiet(card, capsys):
    x = absent(8)
    print(x, f"{x.sum():.2f}")
    nn.init.trunc_normal_(torch.empty(64, 64, device="npu"))
    assert x.is_contiguous() and not x.T.is_contiguous()
    assert warnings_in(capsys) == 0
    assert card.report.host_reads and not card.report.findings


def test_a_name_that_merely_has_parameter_in_it_is_not_quiet(capsys):
    def log_Parameter_norm():
        return absent(8).norm().item()

    log_Parameter_norm()
    assert warnings_in(capsys) == 1


def test_mock_reads_nothing(card):
    x = absent(8)
    assert dryrun.mock(True, x[0, 0] > 0.5) is True
    assert dryrun.mock(3, x.sum().item) == 3
    assert not card.report.host_reads


def test_guesses_describe_a_healthy_run():
    x = absent(512)
    assert math.isfinite(nn.functional.cross_entropy(x, x.argmax(1)).item())
    assert x.isfinite().all() and not x.isnan().any() and not x.isinf().any()


def test_guesses_about_one_mask_agree():
    x = absent(4096)
    for mask, count in ((x > 0, x.numel()), (x.abs() > 65504, 0), (x < 1e9, x.numel())):
        assert mask.sum().item() == count
        assert mask.any().item() == mask.all().item() == (count > 0)
    assert len(x[x > 0]) == x.numel()


def test_a_console_script_is_not_blamed_and_its_package_gets_no_mock(card, tmp_path, capsys):
    names = {"absent": absent}
    package = "def main():\n    return absent(8).mean().item()"
    exec(compile(package, f"{tmp_path}/lib/site-packages/tool.py", "exec"), names)
    script = compile("main()", f"{tmp_path}/bin/tool", "exec")
    # A thread has none of this file's frames.
    thread = threading.Thread(target=exec, args=(script, names))
    thread.start()
    thread.join()
    (read,) = card.report.host_reads
    assert read.location == f"{tmp_path}/lib/site-packages/tool.py:2"
    assert "mock" not in capsys.readouterr().err


def test_routing_is_even_and_its_counts_add_up():
    experts = absent(4096)[:, :8].softmax(-1).topk(2).indices
    assert experts.flatten().bincount().tolist() == [1024] * 8
    assert (experts[:, 0] != experts[:, 1]).all()
    assert len((experts == 5).nonzero()) == 1024


def test_large_uniform_tensors_stay_exact(card):
    mask = torch.ones(64, 65536, dtype=torch.int64, device="npu")
    assert mask.all() and (mask == 1).all() and mask.sum().item() == 64 * 65536
    assert not any(read.guessed for read in card.report.host_reads)


def test_a_token_beyond_the_table_fails_as_on_a_card():
    with pytest.raises(IndexError, match="out of range"):
        nn.Embedding(1000, 4096).npu()(torch.tensor([1000], device="npu"))


def test_a_trained_weight_is_never_called_exact(card):
    layer = nn.Linear(2, 1).npu()
    layer(torch.ones(2, device="npu")).item()
    assert card.report.host_reads[0].guessed


@pytest.mark.parametrize(("guess", "violations"), [(False, 0), (True, 1)])
def test_strict_fails_on_a_guess_only(guess, violations):
    with dryrun.simulate(strict=True) as run:
        (absent(8) if guess else torch.ones(8, device="npu")).sum().item()
    assert len(run.report.violations) == violations


def test_a_sum_too_large_for_its_integers_wraps(card):
    flags = torch.ones(2**31 + 5, dtype=torch.bool, device="npu")
    assert flags.sum(dtype=torch.int32).item() == 5 - 2**31


def test_a_known_mask_selects_its_own_count_from_absent_values(card):
    mask = (torch.arange(2**20) % 4 == 0).npu()
    assert torch.empty(2**20, device="npu").masked_select(mask).shape == (2**18,)


def test_a_routers_mask_keeps_its_share_of_marks_at_any_size():
    tokens, experts = 2**16, 256
    with dryrun.simulate(cards=4):
        torch.distributed.init_process_group("hccl")
        scores = torch.empty(tokens, experts, device="npu")
        routes = torch.zeros_like(scores).int().scatter(1, scores.topk(8).indices, 1).bool()
        gathered = routes.new_empty(4 * tokens, experts)
        torch.distributed.all_gather_into_tensor(gathered, routes)
        assert routes.sum(0).tolist() == [tokens * 8 // experts] * experts
        assert len(scores.T.contiguous().masked_select(routes.T.contiguous())) == tokens * 8
        own = gathered[:, :8].contiguous()
        assert own.sum().item() == len(own.nonzero()) == tokens
        routes.logical_not_()
        assert len(routes.nonzero()) == tokens * experts


@pytest.mark.parametrize(("tokens", "experts"), [(2**14, 128), (2**13, 256), (2**15, 160)])
def test_a_routers_mask_loads_all_experts_alike(card, tokens, experts):
    scores = torch.empty(tokens, experts, device="npu")
    routes = torch.zeros_like(scores).int().scatter(1, scores.topk(8).indices, 1).bool()
    counts = routes.sum(0).tolist()
    assert sum(counts) == 8 * tokens and max(counts) - min(counts) <= 1
