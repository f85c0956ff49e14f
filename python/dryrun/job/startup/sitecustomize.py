"""Attaches a Python process to its job. PYTHONPATH leads every interpreter of the job here.

The interpreter may be of another release or environment, so this uses the standard library alone.
"""

import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path

_JOB = os.environ.get("DRYRUN_JOB", "")


def _refuse(message: str) -> None:
    Path(_JOB, "refusal").write_text(message, encoding="utf-8", errors="backslashreplace")
    os._exit(2)


class _FrameworkGuard:
    """In an interpreter without dryrun, a framework would run for real."""

    def find_spec(self, name: str, _path: object = None, _target: object = None) -> None:
        if name in ("torch", "mindspore") and importlib.machinery.PathFinder.find_spec(name):
            _refuse(
                f"the job runs {name} under {sys.executable}, which cannot import dryrun; "
                "install this release of npu-dryrun there too, and let no other module hide it"
            )


def _attach() -> None:
    spec = importlib.util.find_spec("dryrun")
    # It may be an older release, or a module of the user's with the same name.
    if not (spec and spec.origin and Path(spec.origin).with_name("job").is_dir()):
        sys.meta_path.insert(0, _FrameworkGuard())
        return
    try:
        importlib.import_module("dryrun")
    except BaseException as error:
        # Python would print the error, and then run the program for real.
        _refuse(f"dryrun does not start under {sys.executable}: {error}")


def _run_the_environments_own() -> None:
    folders = [folder for folder in sys.path if not Path(folder, "preload.so").is_symlink()]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", folders)
    if spec is not None and spec.loader is not None:
        sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[__name__])


if _JOB:
    _attach()
# Under -E, -I or -S this runs as a script, after the environment's own.
if __name__ == "sitecustomize":
    _run_the_environments_own()
