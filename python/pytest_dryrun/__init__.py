"""The pytest plugin's entry point.

pytest loads it in every project. It stands outside the dryrun package because importing that starts
a dry run wherever MS_SIMULATION_LEVEL is set, and nobody has asked for one yet.
"""

from collections.abc import Generator
from typing import Any

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("dryrun")
    group.addoption("--dryrun", action="store_true", help="Run each test on a clean virtual card.")
    group.addoption(
        "--dryrun-compute",
        action="store_true",
        help="As --dryrun, and the CPU computes real values for every tensor.",
    )
    group.addoption(
        "--dryrun-compute-limit",
        metavar="SIZE",
        help="Host memory for those values. Default: half the host's.",
    )
    group.addoption(
        "--dryrun-device",
        default="910b3",
        metavar="NAME|FILE",
        help="The card for --dryrun. Default: %(default)s.",
    )
    group.addoption(
        "--dryrun-stack",
        metavar="NAME",
        help="The releases of CANN and torch_npu. Default: those of your PyTorch.",
    )


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, None, None]:
    # A conftest.py often imports torch_npu.
    _start(early_config, early_config.known_args_namespace)
    return (yield)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "dryrun(budget=SIZE, max_compilations=N, strict=True, device=NAME, compute=True): "
        "the test's limits and card under --dryrun, and whether it gets real values",
    )
    # The hook above is over by the time a conftest.py names this plugin in pytest_plugins.
    _start(config, config.option)


def _is_wanted(options: Any) -> bool:
    return bool(options.dryrun or options.dryrun_compute)


def _start(config: pytest.Config, options: Any) -> None:
    if _is_wanted(options) and not config.pluginmanager.has_plugin("dryrun-card"):
        from dryrun.pytest_plugin import CardPlugin

        config.pluginmanager.register(CardPlugin(config, options), "dryrun-card")


@pytest.fixture
def dry_run(request: pytest.FixtureRequest) -> Any:
    """The test's virtual card, with its `report` and `check`. Skips the test without --dryrun."""
    if not _is_wanted(request.config.option):
        pytest.skip("needs --dryrun")
    return request.getfixturevalue("_clean_card")
