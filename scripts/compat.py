"""Runs the tests on releases of PyTorch, each in an environment of its own under build/compat.

With no names, it runs all of them. Each result replaces its row in docs/releases.md.
"""

import argparse
import dataclasses
import functools
import os
import runpy
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).parent.parent
FOLDER = ROOT / "build/compat"
write_row = runpy.run_path(str(ROOT / "benchmarks/pages.py"))["write_row"]
TESTED = runpy.run_path(str(ROOT / "python/dryrun/releases.py"))["TESTED"]
# The table's columns, and their folders under tests/python.
SUITES = {
    "Device and values": ("pytorch", "patching"),
    "Clusters": ("cluster",),
    "Libraries": ("integrations",),
}
PRINT_RELEASES = """
import importlib.metadata, platform, torch
print(torch.__version__, platform.python_version(), importlib.metadata.version("transformers"))
"""


@dataclasses.dataclass(frozen=True)
class Environment:
    python: str
    requirements: tuple[str, ...] = ()
    # Packages from conda-forge, which has the builds without CUDA.
    conda: tuple[str, ...] = ()


ENVIRONMENTS = {
    "2.7": Environment("3.10", ("torch==2.7.1", "transformers==4.57.*")),
    "2.9": Environment("3.12", ("torch==2.9.*",)),
    "2.10": Environment("3.11", ("torch==2.10.*",)),
    "2.10-cpu": Environment("3.12", conda=("pytorch-cpu=2.10", "torchvision * cpu*")),
    "2.12": Environment("3.12", ("torch==2.12.*",)),
    "2.14": Environment("3.13", ("torch==2.14.*",)),
    "2.16": Environment("3.11", ("torch==2.16.*",)),
}


def call(*command: object) -> None:
    subprocess.run([str(part) for part in command], cwd=ROOT, check=True)


@functools.cache
def build_wheel(python: str) -> Path:
    call("scripts/wheel.sh", python)
    wheels = ROOT.glob(f"dist/*-cp{python.replace('.', '')}-*.whl")
    return max(wheels, key=lambda wheel: wheel.stat().st_mtime)


def install(name: str) -> Path:
    """Returns the environment's Python."""
    wanted, folder, uv = ENVIRONMENTS[name], FOLDER / name, ROOT / ".venv/bin/uv"
    python = folder / "bin/python"
    wheel = build_wheel(wanted.python)
    if wanted.conda:
        call("scripts/setup.sh", "conda", folder, f"python={wanted.python}", *wanted.conda)
    elif not python.exists():
        base = ROOT / f"build/manylinux/python{wanted.python}/bin/python"
        call(uv, "venv", "-q", "--python", base, folder)
    add = (uv, "pip", "install", "-q", "--python", python)
    call(
        *add, "-r", "pyproject.toml", "--extra", "examples", "--group", "test", *wanted.requirements
    )
    call(*add, "--no-deps", "--reinstall", wheel)
    call(python, "-m", "dryrun.pytorch.build")
    return python


def run_tests(python: Path, results: Path) -> bool:
    results.unlink(missing_ok=True)
    folders = [f"tests/python/{folder}" for suite in SUITES.values() for folder in suite]
    command = [python, "-m", "pytest", "-n", "2", "--dist", "loadfile", f"--junitxml={results}"]
    return subprocess.call([*command, *folders], cwd=ROOT) == 0


def summary(results: Path, folders: tuple[str, ...]) -> str:
    counts = dict.fromkeys(("passed", "skipped", "failed"), 0)
    for case in ElementTree.parse(results).iter("testcase"):
        # A file that cannot be imported has a name and no class.
        if (case.get("classname") or case.get("name", "")).split(".")[2] in folders:
            tags = {child.tag for child in case}
            failed, skipped = tags & {"failure", "error"}, "skipped" in tags
            counts["failed" if failed else "skipped" if skipped else "passed"] += 1
    return ", ".join(f"{count} {word}" for word, count in counts.items() if count) or "not run"


def record(name: str, python: Path, results: Path) -> None:
    found = subprocess.check_output([python, "-c", PRINT_RELEASES], text=True).split()
    counts = (summary(results, folders) for folders in SUITES.values())
    write_row("releases", "tested", name, *found, *counts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(ENVIRONMENTS)}")
    parser.add_argument("--check", action="store_true", help="leave docs/releases.md as it is")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(ENVIRONMENTS):
        parser.error(f"choose from {', '.join(ENVIRONMENTS)}, not {', '.join(sorted(unknown))}")
    if untried := set(TESTED["torch"]) - set(ENVIRONMENTS):
        sys.exit(f"releases.py calls {', '.join(untried)} tested, and no environment has it")
    # Caching what the tests import is much quicker than compiling every installed module.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    failed = []
    for name in arguments.names or ENVIRONMENTS:
        python, results = install(name), FOLDER / f"{name}.xml"
        if not run_tests(python, results):
            failed.append(name)
        if results.exists() and not arguments.check:
            record(name, python, results)
    sys.exit(f"tests failed on PyTorch {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
