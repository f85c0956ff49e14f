"""mock, set_simulation and MS_SIMULATION_LEVEL, and what stays untouched without them."""

import importlib.util
import sys

import pytest
import torch

import dryrun
from dryrun import files

USES_THE_CARD = "print(torch.ones(2, device='npu').device)"


def fail():
    raise AssertionError("mock called the real thing")


@pytest.mark.parametrize("level", ["0", "1", "3"])
def test_mock_gives_the_value_and_calls_nothing(monkeypatch, level):
    monkeypatch.setenv("MS_SIMULATION_LEVEL", level)
    assert dryrun.mock(7, fail) == dryrun.mock(7, fail, 1) == dryrun.mock(7, 8) == 7


def test_mock_evaluates_with_simulation_off(monkeypatch):
    monkeypatch.setenv("MS_SIMULATION_LEVEL", "")
    a = torch.ones(2, 2)
    assert dryrun.mock(False, (a > 0.5).any)
    assert dryrun.mock(False, a) is a
    assert dryrun.mock(0, divmod, 7, 2) == (3, 1)


@pytest.mark.parametrize("level", ["", "2", "3"])
def test_the_import_is_light_unless_a_dry_run_is_asked_for(shell, level):
    source = (
        "import sys; before = set(sys.modules); import dryrun; print(*set(sys.modules) - before)"
    )
    result = shell.python("-c", source, MS_SIMULATION_LEVEL=level)
    loaded = {
        name for name in result.stdout.split() if name.split(".")[0] not in sys.stdlib_module_names
    }
    assert loaded == {"dryrun"} and not result.stderr


@pytest.mark.parametrize(
    ("source", "level"),
    [
        ("import dryrun, torch", "1"),
        ("import torch, dryrun", "1"),
        ("import dryrun; dryrun.set_simulation(); import torch; dryrun.set_simulation()", ""),
    ],
)
def test_attaching_says_so_once_and_reports_at_exit(shell, source, level):
    result = shell.python("-c", f"{source}; {USES_THE_CARD}", MS_SIMULATION_LEVEL=level)
    assert (result.status, result.stdout) == (0, "npu:0\n")
    assert result.stderr.count("simulating a virtual 910b3") == result.stderr.count("FITS") == 1


def test_nothing_is_left_after_a_run():
    original = torch.nn.Module.to
    with dryrun.simulate():
        import torch_npu

        assert torch_npu.npu.is_available()
    assert importlib.util.find_spec("torch_npu") is None
    assert torch.nn.Module.to is original and not torch.npu.is_available()
    with pytest.raises(RuntimeError, match="ended"):
        torch.ones(1, device="npu")


def test_a_real_torch_npu_is_kept_out_of_a_run_and_never_shadowed(shell):
    shell.write("print('the real one')", "torch_npu.py")
    result = shell.python("-c", "import dryrun, torch_npu; dryrun.set_simulation()")
    assert result.stdout == "the real one\n" and "real torch_npu has loaded" in result.stderr
    assert shell.run(f"import torch, torch_npu; {USES_THE_CARD}").stdout == "npu:0\n"


def test_one_process_simulates_one_kind_of_card(card):
    with pytest.raises(Exception, match="new process"), dryrun.simulate("h100"):
        pass


def test_operators_alone_do_not_import_dynamo(shell):
    result = shell.run("""
        import sys, torch
        (torch.randn(512, 512, device="npu") * 2).relu()
        assert "torch._dynamo" not in sys.modules
    """)
    assert result.status == 0, result.stderr


def test_a_lasting_run_that_used_no_card_does_not_fit(shell):
    result = shell.python("-c", "import dryrun; dryrun.set_simulation()")
    assert "NOTHING RAN" in result.stderr
    assert "FITS" not in result.stderr


def test_a_run_inside_another_leaves_no_scratch_folder():
    with dryrun.simulate():
        with dryrun.simulate() as inner:
            torch.npu.memory._record_memory_history()
            assert any(inner.scratch.iterdir())
        with files.bypassed():
            assert not inner.scratch.exists()
