"""Keeps made-up losses away from experiment trackers."""

import uuid
from collections.abc import Callable
from typing import Any

from dryrun import session
from dryrun.patches.patcher import Patcher

_Function = Callable[..., Any]


def turn_off(patcher: Patcher) -> None:
    run = patcher.run
    variables = {
        "clearml": {"CLEARML_OFFLINE_MODE": "1"},
        "comet_ml": {"COMET_START_ONLINE": "0", "COMET_OFFLINE_DIRECTORY": str(run.scratch)},
        "mlflow": {"MLFLOW_TRACKING_URI": f"sqlite:///{run.scratch}/mlflow.db"},
        "neptune": {"NEPTUNE_MODE": "debug"},
        "swanlab": {"SWANLAB_MODE": "disabled"},
        "trackio": {"TRACKIO_DIR": str(run.scratch)},
        "wandb": {"WANDB_MODE": "disabled"},
    }
    for tracker, settings in variables.items():
        for name, value in settings.items():
            run.set_variable(name, value)
        patcher.when_imported(tracker)(
            lambda module: session.current().record_diversion("tracker", module.__name__)
        )

    # An argument would win over the variable.
    def start_disabled(original: _Function, /, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **{**kwargs, "mode": "disabled"})

    def write_to_scratch(
        original: _Function, writer: Any, log_dir: Any, *args: Any, **kwargs: Any
    ) -> None:
        session.current().record_diversion("tracker", f"TensorBoard in {log_dir}")
        original(writer, run.scratch / uuid.uuid4().hex, *args, **kwargs)

    patcher.wrap_on_import("wandb:init", start_disabled)
    patcher.wrap_on_import("swanlab:init", start_disabled)
    patcher.wrap_on_import("mlflow:set_tracking_uri", lambda *_, **__: None)
    patcher.wrap_on_import("torch.utils.tensorboard.writer:FileWriter.__init__", write_to_scratch)
