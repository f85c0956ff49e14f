"""Compiles the PyTorch device against the installed PyTorch, once, into the user's cache.

A PyTorch extension works only with the release it was compiled for, and an isolated wheel build
cannot know which that will be. The cache key covers PyTorch, Python, the machine and our sources,
so any mismatch ends in a rebuild, and so does a damaged file. `python -m dryrun.pytorch.build` does
the work ahead of time. `torch.utils.cpp_extension` is not used: it goes by timestamps, and keeps a
lock file that blocks every later build if one is killed.
"""

import hashlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import ModuleType

import torch

from dryrun import _core, cache, toolchain
from dryrun.errors import SetupError
from dryrun.pytorch import compat

_NATIVE = Path(_core.__file__).parent / "_native"
_SOURCES = _NATIVE / "src"
_BINDINGS = _SOURCES / "bindings/torch"
_TORCH = Path(torch.__file__).parent
# conda-forge's PyTorch has its headers with those of the whole environment.
_HEADERS = (_TORCH if (_TORCH / "include/ATen").is_dir() else _TORCH.parents[3]) / "include"
# PyTorch's headers cost more than our code, so the sources compile as two files of about equal
# cost, the same on every machine. Each compiler needs about 2 GiB.
_UNITS = (
    ("*.cc", "runtime/*.cc", "distributed/*.cc"),
    ("operators/*.cc", "values/*.cc", "host/*.cc", "ascend/*.cc", "cuda/*.cc"),
)


def compiler_flags() -> list[str]:
    return [
        "-std=c++20",
        "-O2",
        "-DNDEBUG",
        "-fPIC",
        "-fvisibility=hidden",
        "-fvisibility-inlines-hidden",
        "-DAT_PER_OPERATOR_HEADERS",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *compat.pybind11_flags(),
        f"-I{_SOURCES}",
        f"-isystem{_HEADERS}",
        f"-isystem{_HEADERS / 'torch/csrc/api/include'}",
        f"-isystem{sysconfig.get_path('include')}",
    ]


def load() -> ModuleType:
    spec = importlib.util.spec_from_file_location("_device", build())
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def build() -> Path:
    if compat.RELEASE < compat.OLDEST:
        oldest = ".".join(map(str, compat.OLDEST))
        raise SetupError(f"PyTorch {oldest} or later is needed, not {torch.__version__}")
    folder = cache.folder()
    library = folder / f"device-torch{torch.__version__}-{_fingerprint()}.so"
    if cache.is_whole(library):
        return library
    try:
        with cache.lock(folder / "build.lock"):
            if not cache.is_whole(library):
                _compile(folder / "npu-dryrun-build", library)
    except OSError as error:
        raise SetupError(f"cannot build in {folder} ({error}); set DRYRUN_CACHE_DIR") from error
    return library


def _fingerprint() -> str:
    flags = [flag for flag in compiler_flags() if not flag.startswith(("-I", "-isystem"))]
    key = [torch.version.git_version, sys.hexversion, cache.machine(), flags]
    digest = hashlib.sha256(repr(key).encode())
    for folder in ("bindings", "simulator", "tensor", "tracing", "absl/base"):
        for path in sorted((_SOURCES / folder).rglob("*.*")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _compile(folder: Path, library: Path) -> None:
    compiler, _release = toolchain.compiler()
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise SetupError(
            "Python's headers are needed; install them with `apt-get install "
            f"python{sysconfig.get_python_version()}-dev` or `dnf install python3-devel`"
        )
    print(
        f"dryrun: compiling the virtual device for PyTorch {torch.__version__}; "
        "this takes about a minute, once",
        file=sys.stderr,
    )
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for part, patterns in enumerate(_UNITS):
        (folder / f"part{part}.cc").write_text(_unit_source(patterns))
    (folder / "build.ninja").write_text(_ninja_file(compiler, len(_UNITS)))
    jobs = len(os.sched_getaffinity(0))
    result = subprocess.run(
        [sys.executable, "-m", "ninja", "-j", str(jobs), "-k", "0"],
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        check=False,
    )
    if result.returncode != 0:
        (folder / "build.log").write_bytes(result.stdout)
        raise SetupError(
            f"the virtual device does not compile against PyTorch {torch.__version__}; "
            f"see {folder / 'build.log'}"
        )
    cache.seal(folder / "device.so")
    (folder / "device.so").replace(library)
    shutil.rmtree(folder)


def _unit_source(patterns: tuple[str, ...]) -> str:
    sources = (path for pattern in patterns for path in sorted(_BINDINGS.glob(pattern)))
    return "".join(f'#include "{path.relative_to(_SOURCES)}"\n' for path in sources)


def _ninja_file(compiler: str, parts: int) -> str:
    def command(arguments: list[str]) -> str:
        return shlex.join(arguments).replace("$", "$$")

    # All of these are loaded before the device is, so it needs no search path of its own.
    libraries = [
        "-Wl,--as-needed",
        *(str(library) for library in sorted((_NATIVE / "lib").glob("lib*"))),
        f"-L{_TORCH / 'lib'}",
        *("-lc10", "-ltorch_cpu", "-ltorch_python"),
    ]
    return "\n".join(
        [
            "rule compile",
            f"  command = {compiler} {command(compiler_flags())} -c $in -o $out",
            "rule link",
            f"  command = {compiler} -shared $in {command(libraries)} -o $out",
            *(f"build part{part}.o: compile part{part}.cc" for part in range(parts)),
            f"build device.so: link {' '.join(f'part{part}.o' for part in range(parts))}",
            "",
        ]
    )


if __name__ == "__main__":
    try:
        build()
    except SetupError as error:
        sys.exit(f"dryrun: {error}")
