"""pytest --dryrun, on a suite written for a real card."""

import xml.etree.ElementTree as ElementTree

import pytest

CONFTEST = """
import pytest, torch, torch_npu

@pytest.fixture(scope="session")
def shared_weights():
    return torch.empty(2**28, device="npu")

@pytest.fixture(scope="module")
def shared_loss():
    return torch.randn(4096, 4096, device="npu").sum().item()
"""
GUESSED_AT_IMPORT = """
import torch

TOTAL = torch.randn(4096, 4096, device="npu").sum().item()

def test_guess_at_import():
    assert TOTAL != 0
"""
SUITE = """
import unittest, dryrun, pytest, torch

leaked = []

def big():
    return torch.randn(4096, 4096, device="npu")

def test_pass_that_leaks(shared_weights):
    leaked.append(big())

def test_pass_on_a_clean_card(shared_weights):
    assert torch.npu.memory_allocated() == torch.npu.max_memory_reserved() == 0

def test_pass_with_exact_values():
    assert torch.arange(4, device="npu").sum().item() == 6

def test_pass_with_mock():
    assert dryrun.mock(1.0, big().sum().item) == 1.0

def test_pass_expecting_out_of_memory():
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(2**33, device="npu")

@pytest.mark.dryrun(budget="66MiB", strict=True, max_compilations=0)
def test_pass_within_limits():
    big()

@pytest.mark.dryrun(budget="65 MiB")
def test_fail_over_budget():
    big()

@pytest.mark.dryrun(device="910A", max_compilations=1)
def test_fail_compiling():
    for length in (1, 2):
        torch.empty(length, device="npu").exp()

def test_fail_by_the_fixture(dry_run):
    dry_run.check(budget=0)
    big()
    assert dry_run.report.device == "910b4"
    dry_run.check(budget="1m")

@pytest.mark.dryrun(strict=True)
def test_fail_strictly():
    big().sum().item()

@pytest.mark.dryrun(strict=True)
def test_fail_strictly_by_a_shared_fixture(shared_loss):
    pass

@pytest.mark.dryrun(buget="1GiB")
def test_fail_misspelt():
    pass

def test_fail_of_an_error_after_a_guess():
    big().sum().item()
    big().view(3)

def layer_error():
    layer, x = torch.nn.Linear(4, 4), torch.randn(2, 4)
    return layer(x) - layer.npu()(x.npu()).cpu()

@pytest.mark.dryrun(compute=True)
def test_pass_when_computed():
    assert layer_error().abs().max() < 1e-5

@pytest.mark.dryrun(compute=True)
def test_fail_when_computed():
    assert (layer_error() + 1000).abs().max() < 1e-5

def test_guess_in_an_earlier_statement():
    error = layer_error()
    assert error.abs().max() < 1e-5

def test_guess_that_holds():
    assert big().sum().isfinite()

def test_guess_that_does_not():
    assert (
        big().sum().item()
        == 12345
    )

def test_guess_in_a_library():
    torch.testing.assert_close(big().cpu(), torch.full((4096, 4096), 9.0))

def test_guess_in_a_shared_fixture(shared_loss):
    assert shared_loss == shared_loss

class TestCase(unittest.TestCase):
    def test_guess_in_unittest(self):
        self.assertEqual(big().sum().item(), 12345)
"""


def test_each_test_gets_the_outcome_in_its_name(shell):
    shell.write(CONFTEST, "conftest.py")
    shell.write(SUITE, "test_suite.py")
    shell.write(GUESSED_AT_IMPORT, "test_import.py")
    result = shell.python(
        "-m", "pytest", "--dryrun", "--dryrun-device", "Ascend910B4", "--junit-xml", "junit.xml"
    )
    outcomes = {"failure": "fail", "error": "fail", "skipped": "guess"}
    cases = list(ElementTree.parse(shell.folder / "junit.xml").iter("testcase"))
    found = {case.get("name"): outcomes[case[0].tag] if len(case) else "pass" for case in cases}
    assert found == {name: name.split("_")[1] for name in found}, result.stdout
    assert len(found) == SUITE.count("def test_") + 1
    assert result.status == 1
    assert "7 guessed" in result.stdout.splitlines()[-1]
    for message in (
        "peak reserved memory is 66.00 MiB, and the budget is 65.00 MiB",
        "peak reserved memory is 66.00 MiB, and the budget is 1024.00 KiB",
        "2 compilations, and the limit is 1",
        "the dryrun marker takes only",
        "shared fixtures reserved 1.0",
        "--dryrun-compute, or the marker",
    ):
        assert message in result.stdout


def test_without_the_option_nothing_is_attached_even_with_the_variable_set(shell):
    shell.write(
        """
        import sys, pytest

        @pytest.mark.dryrun(budget=0)
        def test_untouched():
            assert "dryrun" not in sys.modules

        def test_skipped(dry_run):
            assert False
        """,
        "test_suite.py",
    )
    result = shell.python("-m", "pytest", "--strict-markers", MS_SIMULATION_LEVEL="1")
    assert "1 passed, 1 skipped" in result.stdout


def test_an_unknown_card_is_a_usage_error(shell):
    result = shell.python("-m", "pytest", "--dryrun", "--dryrun-device", "911")
    assert result.status == pytest.ExitCode.USAGE_ERROR
    assert "unknown device '911'" in result.stderr
