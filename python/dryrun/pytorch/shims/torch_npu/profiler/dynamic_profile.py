"""Profiling that a configuration file starts while a job runs. Nothing is recorded."""

from dryrun import runs


def step() -> None:
    runs.current().record_diversion("profiler", __name__)


def init(path: str) -> None:
    step()


def start(config_path: str | None = None) -> None:
    step()


def set_state(state_step: dict[str, int]) -> None:
    step()
