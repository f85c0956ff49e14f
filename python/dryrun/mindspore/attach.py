"""Runs MindSpore's own Ascend plugin on the virtual CANN.

This module imports no MindSpore: part of its work comes before MindSpore's native code loads.
"""

import atexit
import ctypes
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from dryrun import LEVEL_VARIABLE, _core, patching, releases, runs
from dryrun.cluster.peers import Peers
from dryrun.errors import SetupError
from dryrun.mindspore import cann_library
from dryrun.mindspore.cann import cann
from dryrun.patching import (
    ACCURACY,
    SAFETY,
    Hook,
    Wrap,
)

_FIRST_GENERATION_910 = re.compile(r"Ascend910(Premium|Pro)?[AB]")
_POOL_VARIABLE = "MS_ALLOC_CONF"
# Values that only MindSpore's native code sees; os.environ keeps what the program set.
# An unknown simulation level makes it launch kernels as on a real card, but seek no other rank.
# The pool's settings are hidden from it, because the simulator's pool applies them instead.
# Kernel fusion is off, because fused kernels would bypass the virtual CANN's operators.
NATIVE_VARIABLES = {
    LEVEL_VARIABLE: "dryrun",
    _POOL_VARIABLE: "",
    "MS_DEV_GRAPH_KERNEL_FLAGS": "--opt_level=0",
}


def attach(run: runs.Run) -> None:
    imported_before = "mindspore" in sys.modules

    def load_cann(_run: runs.Run, version: ModuleType) -> None:
        _check(version.__version__)
        if run.options.compute:
            run.warn("no_reference", "--compute is for PyTorch. MindSpore's values stay guesses.")
        _configure(os.environ.get(_POOL_VARIABLE, ""))
        _join_cluster()
        package = Path(version.__file__ or "").parent
        cann_library.load(package)
        if not imported_before:
            _let_it_choose_protobuf(package)
        _core.add_framework_folder(f"{package}{os.sep}")
        _keep_native_variables(run)
        if imported_before:
            ctypes.CDLL(str(package / cann_library.PLUGIN))

    def follow(_run: runs.Run, mindspore: ModuleType) -> None:
        atexit.register(_keep_modules_alive)
        try:
            from dryrun.mindspore import patches

            patches.program.prepare(run, imported_before)
        except (AttributeError, ImportError) as error:
            raise SetupError(
                f"MindSpore {mindspore.__version__} lacks something that a dry run needs: {error}"
            ) from error
        patching.apply(run, [patch for module in patches.MODULES for patch in module.PATCHES])

    patching.apply(
        run,
        [
            # The first of MindSpore's modules to finish loading that knows its version.
            Hook(SAFETY, "mindspore.version", load_cann),
            *(patch for patch in PATCHES if imported_before or patch not in _AFTER_IMPORT),
            Hook(SAFETY, "mindspore", follow),
        ],
    )


def _skip(*_: Any, **__: Any) -> None:
    pass


def _register_except_for_ascend(original: Any, context: Any, callback: Any) -> None:
    original(context, lambda device, path: None if device == "Ascend" else callback(device, path))


def _check(version: str) -> None:
    """Loading the virtual CANN then checks for what it needs of this release."""
    if ".".join(version.split(".")[:2]) not in (tested := releases.TESTED["mindspore"]):
        runs.outermost().warn_throughout(
            "untested_release",
            f"MindSpore {version} has not been tested with dry runs, so the figures may be wrong. "
            f"The tested releases are {' and '.join(tested)}.",
        )
    profile = runs.current().profile
    if profile.device_type != "npu":
        raise SetupError(f"MindSpore dry runs need an Ascend card, and {profile.name} is none")
    if _FIRST_GENERATION_910.fullmatch(profile.product_name):
        raise SetupError(
            f"on a {profile.name} MindSpore uses GE and an older memory pool, which a dry run does "
            "not simulate"
        )


def _let_it_choose_protobuf(package: Path) -> None:
    """Gives MindSpore a copy of protobuf of its own, if it cannot use the one that we loaded.

    The generated code of release 2.9 works only with protobuf's implementation in pure Python,
    which MindSpore selects by a variable. That has no effect once protobuf is imported.
    """
    generated = package / "train/checkpoint_pb2.py"
    if generated.is_file() and b"FieldDescriptor(" in generated.read_bytes():
        for name in [name for name in sys.modules if f"{name}.".startswith("google.protobuf.")]:
            del sys.modules[name]
        vars(sys.modules["google"]).pop("protobuf", None)


def _keep_modules_alive() -> None:
    """Leaks a reference to each of MindSpore's modules, so that none is freed after Python ends.

    Its compiler keeps modules in static C++ variables, whose destructors run after the interpreter
    has gone. If one of them drops the last reference, the process dies of a segmentation fault.
    """
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("mindspore")]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(modules))


def _join_cluster() -> None:
    """MindSpore learns its place from RANK_SIZE and RANK_ID, which --cards sets if it is given."""
    run = runs.current()
    if run.options.cards is not None:
        run.set_variable("RANK_SIZE", str(run.cluster.cards))
        run.set_variable("RANK_ID", str(run.cluster.peers.rank))
    elif size := os.environ.get("RANK_SIZE", "").strip():
        rank = os.environ.get("RANK_ID", "").strip() or "0"
        if not (size.isdecimal() and rank.isdecimal() and int(rank) < int(size) <= _core.MAX_CARDS):
            raise SetupError(
                f"RANK_SIZE must be from 1 to {_core.MAX_CARDS:,} and RANK_ID below it, not "
                f"{size!r} and {rank!r}"
            )
        run.cluster.cards, run.cluster.peers = int(size), Peers(int(rank))
    if run.cluster.cards > 1:
        run.note(
            "mindspore_ranks_apart",
            "MindSpore's ranks are simulated apart: collectives give guesses, and a rank that "
            "differs, such as another pipeline stage, needs a run of its own (RANK_ID or --ranks).",
        )


def _configure(alloc_conf: str) -> None:
    run = runs.current()
    try:
        cann.configure(run.simulator, run.profile.product_name, alloc_conf)
    except ValueError as error:
        raise SetupError(str(error)) from error


def _keep_native_variables(run: runs.Run) -> None:
    """MindSpore reads them late, so they must survive whatever the program sets meanwhile."""
    put = os.putenv

    def intercept(original: Callable[..., None], name: Any, *value: Any) -> None:
        if os.fsdecode(name) == _POOL_VARIABLE:
            _configure(os.fsdecode(value[0]) if value else "")
        if os.fsdecode(name) not in NATIVE_VARIABLES:
            original(name, *value)

    def restore(name: str) -> None:
        if name in os.environ:
            put(name, os.environ[name])
        else:
            os.unsetenv(name)

    for name, value in NATIVE_VARIABLES.items():
        put(name, value)
        run.cleanup.callback(restore, name)
    patching.apply(
        run,
        [Wrap(SAFETY, f"os:{name}", intercept, copies=False) for name in ("putenv", "unsetenv")],
    )


_CHECKER = "mindspore.run_check._check_version:AscendEnvChecker"
# The import has then registered the callbacks already.
_AFTER_IMPORT = [Wrap(ACCURACY, f"{_CHECKER}.{step}_env", _skip) for step in ("check", "set")]

# These look for CANN's files and Python packages.
PATCHES = [
    *(
        Wrap(
            ACCURACY,
            f"mindspore._c_expression:MSContext.register_{step}_env_callback",
            _register_except_for_ascend,
        )
        for step in ("check", "set")
    ),
    *_AFTER_IMPORT,
    Wrap(ACCURACY, f"{_CHECKER}.check_version", _skip),
    Wrap(ACCURACY, "mindspore.communication.management:_check_hccl", lambda _: _join_cluster()),
]
