"""`dryrun doctor`."""

import concurrent.futures
import contextlib
import importlib
import importlib.metadata
import importlib.util
import multiprocessing
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import click

from dryrun import cache, files, integrations, releases, session, toolchain
from dryrun.errors import SetupError
from dryrun.job import launchers
from dryrun.patching import Role, health

_FRAMEWORKS = ("torch", "mindspore")


@click.command()
def doctor() -> int:
    """Check this environment: its releases, the compiler, the cache and every patch.

    The exit status is 1 if something would stop a dry run or make its figures wrong.
    """
    problems = 0
    for line, is_problem in _findings():
        click.echo(line)
        problems += is_problem
    click.echo(f"\nProblems found: {problems}" if problems else "\nNo problem found.")
    return 1 if problems else 0


def _findings() -> Iterator[tuple[str, bool]]:
    version = importlib.metadata.version("npu-dryrun")
    yield f"npu-dryrun {version} on {platform.machine()}, {sys.executable}\n\nReleases", False
    for name, tested in releases.TESTED.items():
        if found := _release(name):
            is_tested = any(f"{found}.".replace("+", ".").startswith(f"{each}.") for each in tested)
            verdict = "tested" if is_tested else f"not tested; tested are {', '.join(tested)}"
            yield f"  {name:<17}{found:<16}{verdict}", False
    try:
        yield f"\nCompiler: {' '.join(toolchain.compiler())}", False
    except SetupError as error:
        yield f"\nCompiler: {error}", True
    size = sum(path.stat().st_size for path in cache.folder().rglob("*") if path.is_file())
    yield f"Cache: {cache.folder()}, {size / 2**20:.0f} MiB", False
    frameworks = [name for name in _FRAMEWORKS if importlib.util.find_spec(name)]
    if not frameworks:
        yield "\nNeither PyTorch nor MindSpore is installed here.", True
    for framework in frameworks:
        yield f"\nPatches with {framework}", False
        # A process has room for only one framework's device, and an import may crash.
        fork = multiprocessing.get_context("fork")
        with concurrent.futures.ProcessPoolExecutor(1, fork) as process:
            try:
                yield from process.submit(_check_patches, framework).result()
            except Exception as error:
                yield f"  a dry run cannot start: {error}", True


def _release(name: str) -> str:
    try:
        return platform.python_version() if name == "python" else importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return ""


def _check_patches(framework: str) -> list[tuple[str, bool]]:
    # Libraries print as they load.
    os.dup2(os.open(Path(os.devnull), os.O_WRONLY), 1)
    run = session.Run(session.Options())
    run.abort = lambda _message: None
    run.start()
    with contextlib.ExitStack() as ending:
        ending.callback(run.finish)
        importlib.import_module(framework)
        patches = [patch for module in _modules(framework) for patch in module.PATCHES]
        missing = health.unresolved(patches)
    lines = [
        (f"  {patch.target} ({patch.role.value}): {reason}", patch.role is not Role.SPEED)
        for patch, reason in missing
    ]
    return lines or [("  all resolve", False)]


def _modules(framework: str) -> list[ModuleType]:
    common = [files, launchers, *integrations.at_start()]
    if framework == "mindspore":
        from dryrun.mindspore import attach
        from dryrun.mindspore import patches as mindspore

        return [*common, attach, *mindspore.MODULES]
    from dryrun.pytorch import patches as pytorch

    return [*common, *pytorch.MODULES, *integrations.over_pytorch()]
