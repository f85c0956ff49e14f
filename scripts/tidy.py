"""Runs clang-tidy on every C++ file, a folder at a time: the libraries' headers are the cost."""

import collections
import concurrent.futures
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pybind11

from dryrun.pytorch import build

ROOT = Path(__file__).parent.parent
# Each of these files is a program of its own.
PROGRAMS = ("benchmarks", "examples")


def units() -> dict[str, list[str]]:
    listed = subprocess.check_output(["git", "ls-files", "*.cc"], cwd=ROOT, text=True)
    groups = collections.defaultdict(list)
    for name in listed.split():
        top, second, *_ = name.split("/")
        groups[name if top in PROGRAMS else f"{top}/{second}" if top == "bindings" else top].append(
            name
        )
    return groups


def check(unit: str, files: list[str], generated: Path) -> bool:
    # GCC 12's library and Debian's Abseil use what this clang calls deprecated.
    flags = [
        "-std=c++20",
        "-Wno-deprecated-declarations",
        "-Wno-deprecated-builtins",
        f"-I{ROOT}",
        f"-isystem{generated}",
    ]
    if unit == "bindings/torch":
        flags += build.compiler_flags()
    else:
        flags += [f"-isystem{pybind11.get_include()}", f"-isystem{sysconfig.get_path('include')}"]
    # Boost.Stacktrace uses the libbacktrace that comes with GCC.
    gcc_headers = subprocess.check_output(["g++", "-print-file-name=include"], text=True).strip()
    with tempfile.NamedTemporaryFile("w", suffix=".cc") as source:
        source.writelines(f'#include "{name}"\n' for name in files)
        source.flush()
        command = ["clang-tidy-22", "--quiet", f"--config-file={ROOT / '.clang-tidy'}", source.name]
        return subprocess.call([*command, "--", *flags, f"-idirafter{gcc_headers}"]) == 0


if __name__ == "__main__":
    generated_headers = Path(sys.argv[1]) if sys.argv[1:] else ROOT / "build/wheel"
    largest_first = sorted(units().items(), key=lambda unit: -len(unit[1]))
    with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(lambda unit: check(*unit, generated_headers), largest_first))
    sys.exit(not all(results))
