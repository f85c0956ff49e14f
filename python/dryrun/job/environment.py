"""What a job's processes inherit from its supervisor: one variable, and the folder that it names.

The folder holds the settings, each process's record, and `startup/`. PYTHONPATH points at
`startup/`, so that Python loads our sitecustomize. LD_PRELOAD loads a library from there, which
restores the job's variable, PYTHONPATH and LD_PRELOAD at every exec.
"""

import ctypes
import dataclasses
import json
import os
import sys
from pathlib import Path
from typing import NoReturn

from dryrun import JOB_VARIABLE, LEVEL_VARIABLE, _core
from dryrun.runs import Options

PRELOAD = Path(_core.__file__).parent / "_native/preload/libdryrun_preload.so"
# Where a rank is in its launcher's cluster, as JSON.
RANK_VARIABLE = "DRYRUN_RANK"

# As it was before any patch.
_exit_now = os._exit


@dataclasses.dataclass(frozen=True)
class Settings:
    folder: Path
    options: Options
    # The process that outlives all the others.
    keeper: int
    # Those of snapshot, events, html and trace that the user asked for.
    outputs: list[str]

    @property
    def refusal(self) -> Path:
        """Made, with the reason, by a process that must not go on."""
        return self.folder / "refusal"

    @property
    def step_limit_mark(self) -> Path:
        return self.folder / "step-limit"

    @property
    def load_served_mark(self) -> Path:
        """Lists the processes that the engine descends from."""
        return self.folder / "load-served"

    def refuse(self, message: str) -> NoReturn:
        """Ends this process, and has the keeper end the job with `message`."""
        self.refusal.write_text(message, encoding="utf-8", errors="backslashreplace")
        _exit_now(2)

    @classmethod
    def inherited(cls) -> "Settings":
        folder = Path(os.environ[JOB_VARIABLE])
        options, keeper, outputs = json.loads((folder / "settings").read_bytes())
        return cls(folder, Options(**options), keeper, outputs)

    def publish(self) -> None:
        saved = [dataclasses.asdict(self.options), self.keeper, self.outputs]
        (self.folder / "settings").write_text(json.dumps(saved, default=os.fspath))
        (self.folder / "processes").mkdir()
        (startup := self.folder / "startup").mkdir()
        (startup / "sitecustomize.py").symlink_to(
            Path(__file__).parent / "startup/sitecustomize.py"
        )
        (startup / "preload.so").symlink_to(PRELOAD)

    def enter(self) -> None:
        """Makes this process, and all that it starts, the job's."""
        os.environ[JOB_VARIABLE] = str(self.folder)
        os.environ[LEVEL_VARIABLE] = str(self.options.level)
        os.environ.pop(RANK_VARIABLE, None)
        _put_first("PYTHONPATH", self.folder / "startup")
        _put_first("LD_PRELOAD", self.folder / "startup/preload.so")
        # `python` and `torchrun` are then this environment's, even if it was not activated.
        programs = Path(sys.executable).parent
        if str(programs) not in os.get_exec_path():
            _put_first("PATH", programs)
        if is_preloaded():
            ctypes.CDLL(None).DryrunJoinJob(bytes(self.folder))


def is_preloaded() -> bool:
    return hasattr(ctypes.CDLL(None), "DryrunJoinJob")


def restart_preloaded() -> None:
    """Starts this command again with the preloaded library, which its forks will then have."""
    if not is_preloaded() and "LD_PRELOAD" not in os.environ:
        # The loader cannot be given a path with a space in it.
        os.set_inheritable(library := os.open(PRELOAD, os.O_RDONLY), True)
        os.environ["LD_PRELOAD"] = f"/proc/{os.getpid()}/fd/{library}"
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
    if os.environ.get("LD_PRELOAD", "").startswith(f"/proc/{os.getpid()}/fd/"):
        del os.environ["LD_PRELOAD"]


def _put_first(variable: str, entry: Path) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [str(entry), os.environ.get(variable)]))
