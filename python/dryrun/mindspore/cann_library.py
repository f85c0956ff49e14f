"""Makes and loads the shared libraries that take the place of CANN's.

They hold names and no logic: each function resolves to code in the core. The names are those that
the installed MindSpore asks for, so the libraries are made on first use, in the user's cache.
"""

import ctypes
import functools
import hashlib
import os
import re
import shlex
import subprocess
import tempfile
from pathlib import Path

import filelock

from dryrun import cache
from dryrun.errors import SetupError
from dryrun.mindspore.cann import cann

PLUGIN = "lib/plugin/libmindspore_ascend.so.2"
# MindSpore's libraries that call CANN.
_CALLERS = (
    PLUGIN,
    "lib/libmindspore_ge_backend.so",
    "lib/plugin/libmindspore_ops_ascend.so",
    "lib/plugin/ascend/libd_collective.so",
    "lib/plugin/ascend/libhccl_plugin.so",
    "lib/plugin/ascend/libmindspore_ascend_res_manager.so",
    "lib/plugin/ascend/libmindspore_graph_ir.so",
    "lib/plugin/ascend/ms_kernels_symmetric_memory/shmem/shmem/lib/libshmem.so",
)
_MAIN = "libascendcl.so"
# Each of these is empty, and depends on the main library.
_OTHERS = (
    "libacl_op_compiler.so",
    "libacl_tdt_channel.so",
    "libascend_hal.so",
    "libc_sec.so",
    "libge_runner.so",
    "libgraph.so",
    "libhccl.so",
    "libmsprofiler.so",
    "libnnopbase.so",
    "libopapi.so",
    "libplatform.so",
    "libruntime.so",
)
_LINKED = re.compile(
    r"(?<= U )(?:_ZNK?2ge|_ZNK9mindspore4hccl11HcclAdapter|acl|rt[A-Z]|hal[A-Z]|Hccl)\w+"
)
_LOOKED_UP = re.compile(rb"(?:acl|Hccl)\w+(?=\0)")
_LOOKED_UP_TOO = (
    "CanUsePTACache",
    "InitHugeMemThreadLocal",
    "InitPTACacheThreadLocal",
    "PTAGetExecCache",
    "ReleaseHugeMem",
    "SetPTAHashKey",
    "UnInitHugeMemThreadLocal",
    "UnInitPTACacheThreadLocal",
)
_NOT_KERNELS = ("aclnnInit", "aclnnFinalize")

_PRELUDE = """\
#include <stddef.h>
void* (*dryrun_find)(const char*);
#define FORWARD(name, to) \\
  static void* find_##name(void) { return dryrun_find(#to); } \\
  void name(void) __attribute__((ifunc("find_" #name)));
#define KERNEL(name) \\
  FORWARD(aclnn##name##GetWorkspaceSize, dryrunPlan) \\
  int aclnn##name(void) { return ((int (*)(const char*))dryrun_find("dryrunLaunch"))(#name); }
/* MindSpore finds CANN's folder from this function's address. */
int aclrtMalloc(void** start, size_t size) {
  return ((int (*)(void**, size_t))dryrun_find("aclrtMalloc"))(start, size);
}
"""


@functools.cache
def load(package: Path) -> None:
    """`package` is MindSpore's folder. A library cannot be unloaded, so this lasts."""
    if _is_loaded(_MAIN):
        raise SetupError(
            "MindSpore has loaded the real CANN; use `dryrun run`, or start the dry run before "
            "importing mindspore"
        )
    folder = _build(package)
    main = ctypes.CDLL(str(folder / _MAIN), ctypes.RTLD_GLOBAL)
    ctypes.c_void_p.in_dll(main, "dryrun_find").value = cann.entry_point_finder()
    for name in _OTHERS:
        ctypes.CDLL(str(folder / name))


def _is_loaded(name: str) -> bool:
    try:
        ctypes.CDLL(name, os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


def _build(package: Path) -> Path:
    callers = [package / name for name in _CALLERS]
    if not all(map(Path.exists, callers)):
        raise SetupError(f"the MindSpore in {package} has no Ascend plugin; install PyPI's wheel")
    key = [sorted(cann.entry_point_names()), [path.stat().st_size for path in callers]]
    digest = hashlib.sha256(repr(key).encode() + Path(__file__).read_bytes()).hexdigest()[:16]
    # MindSpore expects the last two parts.
    folder = cache.folder().resolve() / f"cann-{digest}/latest/lib64"
    if folder.exists():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                draft = Path(tempfile.mkdtemp(dir=folder.parent))
                _compile(_source(callers), draft)
                draft.rename(folder)
    except OSError as error:
        raise SetupError(f"cannot build in {folder} ({error}); set DRYRUN_CACHE_DIR") from error
    return folder


def _source(callers: list[Path]) -> str:
    names = {*cann.entry_point_names(), *_LOOKED_UP_TOO}
    names.update(_LINKED.findall(_run(["nm", "-D", "--undefined-only", *map(str, callers)])))
    for path in callers:
        names.update(name.decode() for name in _LOOKED_UP.findall(path.read_bytes()))
    lines = [
        f"KERNEL({name.removeprefix('aclnn')})"
        if name.startswith("aclnn") and name not in _NOT_KERNELS
        else f"FORWARD({name}, {name})"
        for name in sorted(names - {"aclrtMalloc"})
        if not name.endswith("GetWorkspaceSize")
    ]
    return _PRELUDE + "\n".join(lines) + "\n"


def _compile(source: str, folder: Path) -> None:
    compiler = [*shlex.split(os.environ.get("CC", "cc")), "-shared", "-fPIC"]
    main = str(folder / _MAIN)
    _run([*compiler, "-o", main, f"-Wl,-soname,{_MAIN}", "-xc", "-"], source)
    for name in _OTHERS:
        _run([*compiler, "-o", str(folder / name), f"-Wl,-soname,{name},--no-as-needed", main])


def _run(command: list[str], text: str = "") -> str:
    try:
        result = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    except FileNotFoundError as error:
        raise SetupError(f"MindSpore dry runs need {command[0]}; install gcc") from error
    if result.returncode != 0:
        first_line = result.stderr.strip().partition("\n")[0]
        raise SetupError(f"cannot make the virtual CANN: {first_line}")
    return result.stdout
