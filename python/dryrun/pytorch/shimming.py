"""Puts our torch_npu, torchair and acl on the import path for the length of a run."""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path

from dryrun.errors import SetupError
from dryrun.runs import Run

_SHIMS = Path(__file__).parent / "shims"
_PACKAGES = ("acl", "torch_npu", "torchair")


class _ShimFinder:
    """Comes before whatever the program puts on its path."""

    @staticmethod
    def find_spec(name: str, _path: object = None, _target: object = None) -> ModuleSpec | None:
        if name == "acl" and (own := _programs_own_acl()):
            return own
        return PathFinder.find_spec(name, [str(_SHIMS)]) if name in _PACKAGES else None


def _programs_own_acl() -> ModuleSpec | None:
    """CANN's is a compiled module."""
    found = PathFinder.find_spec("acl", [each for each in sys.path if each != str(_SHIMS)])
    return found if found and isinstance(found.loader, SourceFileLoader) else None


def shim_torch_npu(run: Run) -> None:
    loaded = sys.modules.get("torch_npu")
    if loaded is not None and _SHIMS not in Path(loaded.__file__ or "").parents:
        raise SetupError(
            "the real torch_npu has loaded, and PyTorch has room for only one such device; use "
            "`dryrun run`, or start the dry run before importing torch"
        )
    run.set_variable("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    if run.profile.device_type != "npu":
        # None makes the import fail, as on a machine with NVIDIA cards.
        sys.modules["torch_npu"] = None  # type: ignore[assignment]
        run.cleanup.callback(sys.modules.pop, "torch_npu", None)
        return
    # Libraries must not pick a real GPU over the virtual NPU.
    run.set_variable("CUDA_VISIBLE_DEVICES", "")
    if _ShimFinder not in sys.meta_path:
        sys.meta_path.insert(0, _ShimFinder)
        run.cleanup.callback(_withdraw_shims)
    search_path = filter(None, [str(_SHIMS), os.environ.get("PYTHONPATH")])
    run.set_variable("PYTHONPATH", os.pathsep.join(search_path))


def _withdraw_shims() -> None:
    sys.meta_path.remove(_ShimFinder)
    shimmed = set(_PACKAGES) - ({"acl"} if _programs_own_acl() else set())
    for name in list(sys.modules):
        if name.partition(".")[0] in shimmed:
            del sys.modules[name]
