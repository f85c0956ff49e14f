"""Keeps made-up losses away from experiment trackers.

Each tracker's own variable turns it off. The patches cover the arguments that would win over it.
"""

import inspect
import os
import uuid
from pathlib import Path
from typing import Any

from dryrun import runs
from dryrun.patching import SAFETY, Hook, Wrap, Wrapper

_TRACKERS = ("clearml", "comet_ml", "mlflow", "neptune", "swanlab", "trackio", "wandb")


def _folder(tracker: str) -> Path:
    """The same for every process of a job, so that one finds the run that another has made."""
    return runs.outermost().scratch / tracker


def start(run: runs.Run) -> None:
    if run.options.allow_uploads:
        return
    variables = {
        "CLEARML_OFFLINE_MODE": "1",
        "COMET_OFFLINE_DIRECTORY": _folder("comet"),
        "COMET_START_ONLINE": "0",
        # A folder is the one store that mlflow-skinny has too, and that needs no migration.
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_TRACKING_URI": _folder("mlflow").as_uri(),
        "NEPTUNE_MODE": "debug",
        "SWANLAB_MODE": "disabled",
        "TRACKIO_DIR": _folder("trackio"),
        "WANDB_MODE": "disabled",
    }
    for name, value in variables.items():
        run.set_variable(name, str(value))


def _record(_run: runs.Run, tracker: Any) -> None:
    runs.current().record_diversion("tracker", tracker.__name__)


def _with(**forced: Any) -> Wrapper:
    """Overrides those of the arguments that the installed release has."""

    def call(original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
        signature = inspect.signature(original)
        bound = signature.bind(*args, **kwargs)
        bound.arguments.update({k: v for k, v in forced.items() if k in signature.parameters})
        return original(*bound.args, **bound.kwargs)

    return call


def _start_disabled(original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **{**kwargs, "mode": "disabled"})


def _write_events(original: Wrapper, writer: Any, logdir: Any, *args: Any, **kwargs: Any) -> None:
    runs.current().record_diversion("tracker", f"TensorBoard in {logdir}")
    original(writer, str(_folder(uuid.uuid4().hex)), *args, **kwargs)


def _mlflow_store(original: Wrapper, registry: Any, /, *_args: Any, **_kwargs: Any) -> Any:
    """Every client gets its store here, whichever address it was given."""
    import filelock

    # The first process to come makes the default experiment, and another would find half of it.
    with filelock.FileLock(_folder("mlflow.lock")):
        return original(registry, _folder("mlflow").as_uri())


def _start_neptune(original: Wrapper, container: Any, /, **kwargs: Any) -> Any:
    if (mode := kwargs.get("mode")) is None or mode.value != "read-only":
        from neptune.types.mode import Mode

        kwargs["mode"] = Mode.DEBUG
    return original(container, **kwargs)


def _start_trackio(original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    remote = ("space_id", "server_url", "dataset_id", "bucket_id", "webhook_url")
    for variable in {f"TRACKIO_{name.upper()}" for name in remote}.intersection(os.environ):
        runs.current().cleanup.callback(os.environ.__setitem__, variable, os.environ.pop(variable))
    return _with(**dict.fromkeys(remote))(original, *args, **kwargs)


_WRAPPERS: dict[str, Wrapper] = {
    "clearml.task:Task.set_offline": _with(offline_mode=True),
    "comet_ml._online:Experiment.__init__": _with(disabled=True),
    # Even an offline experiment asks a cloud's metadata service about the host.
    "comet_ml.experiment:CometExperiment._log_cloud_details": lambda *_: None,
    "comet_ml:start": _with(online=False),
    # The place for artifacts may be a real bucket.
    "mlflow.store.tracking.file_store:FileStore.create_experiment": _with(artifact_location=None),
    "mlflow.tracking._model_registry.registry:ModelRegistryStoreRegistry.get_store": _mlflow_store,
    "mlflow.tracking._tracking_service.registry:TrackingStoreRegistry.get_store": _mlflow_store,
    "mlflow:set_tracking_uri": lambda *_, **__: None,
    "neptune.metadata_containers.metadata_container:MetadataContainer.__init__": _start_neptune,
    "swanlab:init": _start_disabled,
    "tensorboardX.event_file_writer:EventFileWriter.__init__": _write_events,
    # PyTorch's SummaryWriter writes through this.
    "tensorboard.summary.writer.event_file_writer:EventFileWriter.__init__": _write_events,
    "trackio:init": _start_trackio,
    "wandb:init": _start_disabled,
}

PATCHES = [
    *(Hook(SAFETY, tracker, _record, when=runs.blocks_uploads) for tracker in _TRACKERS),
    *(Wrap(SAFETY, name, wrapper, when=runs.blocks_uploads) for name, wrapper in _WRAPPERS.items()),
]
