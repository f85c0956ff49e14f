"""Puts our torch_npu and torchair on the import path for the length of a run."""

import os
import sys
from pathlib import Path

from dryrun.errors import SetupError
from dryrun.runs import Run

_SHIMS = Path(__file__).parent / "shims"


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
    if str(_SHIMS) not in sys.path:
        sys.path.insert(0, str(_SHIMS))
        run.cleanup.callback(_withdraw_shims)
    search_path = filter(None, [str(_SHIMS), os.environ.get("PYTHONPATH")])
    run.set_variable("PYTHONPATH", os.pathsep.join(search_path))


def _withdraw_shims() -> None:
    sys.path[:] = [folder for folder in sys.path if folder != str(_SHIMS)]
    for name in list(sys.modules):
        if name.partition(".")[0] in ("torch_npu", "torchair"):
            del sys.modules[name]
