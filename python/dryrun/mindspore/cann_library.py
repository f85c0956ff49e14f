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

from dryrun import cache, releases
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
# They define the functions of MindSpore's own that bindings/mindspore/interceptions.cc replaces.
_INTERCEPTED = (
    "lib/libmindspore_backend_common.so",
    "lib/libmindspore_memory_pool.so",
    "lib/plugin/ascend/libd_collective.so",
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
# Success is the whole answer of these: they set up, tear down or wait. The report names any other
# function that has no code in the core, if it is called.
_ONLY_SUCCEEDS = re.compile(
    r"""acl(nn)?(Init|Finalize)$
    | aclprof
    | acl(rt|op|tdt)?(Destroy|Free|Reset|Set|Stop|Synchronize)
    | aclrt(Allocator|CtxSet|RecordEvent|StreamWaitEvent|(Un)?SubscribeReport)
    | aclrt(MapMem|UnmapMem|ReleaseMemAddress)$
    | HcclSetConfig$
    | \w*(HugeMem|PTA)
    | _ZNK?2ge(8Operator|\d+GE(Initialize|Finalize)|\w+(Regist|D[012]Ev$))
    """,
    re.VERBOSE,
)

_TESTED = f"the tested releases are {' and '.join(releases.TESTED['mindspore'])}"

_PRELUDE = """\
#include <stddef.h>
void* (*dryrun_find)(const char*);
#define RESOLVE(name, code) \\
  static void* find_##name(void) { return code; } \\
  void name(void) __attribute__((ifunc("find_" #name)));
#define OWN_OR(name, other) RESOLVE(name, dryrun_find(#name) ?: other)
#define SUCCEEDS(name) OWN_OR(name, dryrun_find("dryrunSucceed"))
#define FUNCTION(name) \\
  static long unknown_##name(void) { \\
    return ((long (*)(const char*))dryrun_find("dryrunUnknown"))(#name); \\
  } \\
  OWN_OR(name, (void*)unknown_##name)
#define KERNEL(name) \\
  RESOLVE(aclnn##name##GetWorkspaceSize, dryrun_find("dryrunGetWorkspaceSize")) \\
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
    if not (package / PLUGIN).exists():
        raise SetupError(f"the MindSpore in {package} has no Ascend plugin; install PyPI's wheel")
    _require(package, [name for name in _INTERCEPTED if not (package / name).exists()])
    callers = [path for name in _CALLERS if (path := package / name).exists()]
    intercepted = [package / name for name in _INTERCEPTED]
    sizes = [path.stat().st_size for path in callers + intercepted]
    key = [sorted(cann.entry_point_names()), sizes, cache.machine()]
    digest = hashlib.sha256(repr(key).encode() + Path(__file__).read_bytes()).hexdigest()[:16]
    # MindSpore expects the last two parts.
    folder = cache.folder().resolve() / f"cann-{digest}/latest/lib64"
    if _is_whole(folder):
        return folder
    try:
        with cache.lock(folder.with_suffix(".lock")):
            if not _is_whole(folder):
                _check_symbols(package, intercepted)
                _check_libraries(package, callers)
                folder.mkdir(exist_ok=True)
                with tempfile.TemporaryDirectory(dir=folder.parent) as draft:
                    _compile(_source(callers), Path(draft))
                    for library in list(Path(draft).iterdir()):
                        cache.seal(library)
                        library.replace(folder / library.name)
    except OSError as error:
        raise SetupError(f"cannot build in {folder} ({error}); set DRYRUN_CACHE_DIR") from error
    return folder


def _is_whole(folder: Path) -> bool:
    return all(cache.is_whole(folder / name) for name in (_MAIN, *_OTHERS))


def _require(package: Path, missing: list[str]) -> None:
    if missing:
        raise SetupError(
            f"the MindSpore in {package} lacks {', '.join(missing)}, which a dry run needs; "
            f"{_TESTED}"
        )


def _check_symbols(package: Path, libraries: list[Path]) -> None:
    defined = set(_run(["nm", "-D", "--defined-only", *map(str, libraries)]).split())
    wanted = sorted(name for name in cann.entry_point_names() if "9mindspore" in name)
    _require(package, [f"the symbol {name}" for name in wanted if name not in defined])


def _check_libraries(package: Path, callers: list[Path]) -> None:
    """MindSpore would pass over a plugin that does not load, and then know no Ascend card."""
    needed = set(re.findall(r"(\S+) => not found", _run(["ldd", *map(str, callers)])))
    provided = {_MAIN, *_OTHERS, *(path.name for path in package.rglob("*.so*"))}
    if unknown := sorted(needed - provided):
        raise SetupError(
            f"the MindSpore in {package} links {', '.join(unknown)}, which the virtual CANN does "
            f"not provide; {_TESTED}"
        )


def _source(callers: list[Path]) -> str:
    names = {*cann.entry_point_names(), *_LOOKED_UP_TOO}
    names.update(_LINKED.findall(_run(["nm", "-D", "--undefined-only", *map(str, callers)])))
    for path in callers:
        names.update(name.decode() for name in _LOOKED_UP.findall(path.read_bytes()))
    lines = [
        f"KERNEL({name.removeprefix('aclnn')})"
        if name.startswith("aclnn") and name not in _NOT_KERNELS
        else f"{'SUCCEEDS' if _ONLY_SUCCEEDS.match(name) else 'FUNCTION'}({name})"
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
