"""Keeps made-up losses away from experiment trackers."""

import uuid
from typing import Any

from dryrun import runs
from dryrun.patching import (
    SAFETY,
    Hook,
    Wrap,
    Wrapper,
)

_TRACKERS = ("clearml", "comet_ml", "mlflow", "neptune", "swanlab", "trackio", "wandb")


def start(run: runs.Run) -> None:
    if run.options.allow_uploads:
        return
    variables = {
        "clearml": {"CLEARML_OFFLINE_MODE": "1"},
        "comet_ml": {"COMET_START_ONLINE": "0", "COMET_OFFLINE_DIRECTORY": str(run.scratch)},
        "mlflow": {"MLFLOW_TRACKING_URI": f"sqlite:///{run.scratch}/mlflow.db"},
        "neptune": {"NEPTUNE_MODE": "debug"},
        "swanlab": {"SWANLAB_MODE": "disabled"},
        "trackio": {"TRACKIO_DIR": str(run.scratch)},
        "wandb": {"WANDB_MODE": "disabled"},
    }
    for settings in variables.values():
        for name, value in settings.items():
            run.set_variable(name, value)


def _record(_run: runs.Run, tracker: Any) -> None:
    runs.current().record_diversion("tracker", tracker.__name__)


def _start_disabled(original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    """An argument would win over the variable."""
    return original(*args, **{**kwargs, "mode": "disabled"})


def _write_to_scratch(
    original: Wrapper, writer: Any, log_dir: Any, *args: Any, **kwargs: Any
) -> None:
    runs.current().record_diversion("tracker", f"TensorBoard in {log_dir}")
    original(writer, runs.outermost().scratch / uuid.uuid4().hex, *args, **kwargs)


PATCHES = [
    *(Hook(SAFETY, tracker, _record, when=runs.blocks_uploads) for tracker in _TRACKERS),
    Wrap(SAFETY, "wandb:init", _start_disabled, when=runs.blocks_uploads),
    Wrap(SAFETY, "swanlab:init", _start_disabled, when=runs.blocks_uploads),
    Wrap(SAFETY, "mlflow:set_tracking_uri", lambda *_, **__: None, when=runs.blocks_uploads),
    Wrap(
        SAFETY,
        "torch.utils.tensorboard.writer:FileWriter.__init__",
        _write_to_scratch,
        when=runs.blocks_uploads,
    ),
]
