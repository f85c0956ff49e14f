"""The life of a job's view of the files: made, entered, joined by each process, and closed."""

import contextlib
import copy
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dryrun import cache, patching, runs
from dryrun.errors import SetupError
from dryrun.files import audit, copies, disk, functions, kernel, process, settle, state
from dryrun.files.layer import Layer

PROTECTION_VARIABLE = "DRYRUN_FILE_PROTECTION"
_MOST_LISTED = 100
_NO_JOB = "only `dryrun run` has a kernel view; native code and other programs are not covered"
# Waits in the background for a line. If the pipe closes without one, its owner has died.
_WATCH = 'trap "" HUP INT TERM; exec 3<&0; (read -r line <&3 || exec "$@") &'
_TIDY = "import sys; from dryrun.files import view; view.tidy(sys.argv[1])"


class View:
    """Made and closed outside the job. `scratch` is the job's own folder, and stays real."""

    def __init__(self, scratch: Path, allow_writes: Sequence[process.AnyPath] = ()) -> None:
        self._choice = os.environ.get(PROTECTION_VARIABLE, "")
        if self._choice not in ("", "python"):
            raise SetupError(f"{PROTECTION_VARIABLE} can only be 'python', not {self._choice!r}")
        if isinstance(allow_writes, str | os.PathLike):
            allow_writes = [allow_writes]
        for path in allow_writes:
            if not os.path.exists(path):
                raise SetupError(f"--allow-writes names {os.fspath(path)!r}, which does not exist")
        if disk.is_within(os.path.realpath("."), [os.path.realpath(cache.folder())]):
            raise SetupError(
                f"the working folder is in dryrun's cache, {cache.folder()}, where files are not "
                "protected; set DRYRUN_CACHE_DIR to another folder"
            )
        self.state = state.State(os.path.realpath(scratch / "files"))
        self._watcher: int | None = None
        os.mkdir(self.state.folder)
        self.state.add("allowed", *map(os.path.realpath, allow_writes))
        self.state.add("exempt", *map(os.path.realpath, (scratch, cache.folder())))

    def enter(self) -> None:
        """Call it once, in the job's first process, while that has one thread."""
        os.environ[state.VARIABLE] = self.state.folder
        try:
            if self._choice:
                raise kernel.UnavailableError(f"{PROTECTION_VARIABLE} is {self._choice}")
            kernel.enter(self.state)
        except (kernel.UnavailableError, OSError) as error:
            disk.remove_tree(f"{self.state.folder}/layers")
            self.state.add("refusal", f"{error}; statically linked programs are not covered")

    def watch(self) -> None:
        """Has the view closed even if this process is killed."""
        reader, self._watcher = os.pipe()
        command = ["sh", "-c", _WATCH, "sh", sys.executable, "-c", _TIDY, self.state.folder]
        variables = {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "DRYRUN_CACHE_DIR": str(cache.folder()),
            "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", ""),
        }
        actions = [(os.POSIX_SPAWN_DUP2, reader, 0)]
        shell = os.posix_spawn("/bin/sh", command, variables, file_actions=actions, setpgroup=0)
        os.close(reader)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(shell, 0)

    def close(self, report: Any, keep: bool = True) -> None:
        """Call it when every process is dead. Without `keep`, no new file stays."""
        is_kernel, refusal = bool(self.state.layers), self.state.read("refusal")
        with process.bypassed():
            outcome = _close(self.state, keep)
        if self._watcher is not None:
            with contextlib.suppress(BrokenPipeError):
                os.write(self._watcher, b"\n")
            os.close(self._watcher)
        for action, path in outcome.diverted[:_MOST_LISTED]:
            report.diverted.add(action=action, target=runs.printable(path))
        if more := outcome.diverted[_MOST_LISTED:]:
            report.diverted.add(action="write or removal", target=f"{len(more):,} more files")
        report.files.protection = "kernel" if is_kernel else "python"
        report.files.why_not_kernel = runs.printable("".join(refusal))
        report.files.left.extend(map(runs.printable, outcome.left[:_MOST_LISTED]))
        report.files.more_left = len(outcome.left[_MOST_LISTED:])
        report.files.changed.extend(map(runs.printable, outcome.changed))


def _close(shared: state.State, keep: bool) -> settle.Outcome:
    try:
        return settle.settle(shared, keep) if os.path.isdir(shared.folder) else settle.Outcome()
    finally:
        for folder in (*kernel.stores(shared), shared.folder):
            disk.remove_tree(folder)


def tidy(folder: str) -> None:
    """Closes the view of a process that was killed, and removes its scratch folder."""
    _close(state.State(folder), keep=True)
    disk.remove_tree(os.path.dirname(folder))


def protect(run: runs.Run) -> None:
    """Joins the job's view, or else gives `run` a Python layer of its own."""
    folders = (str(run.scratch / "files"), os.environ.get(state.VARIABLE, ""))
    shared = state.State(next(filter(os.path.isdir, folders), ""))
    if shared.folder:
        layer = None if shared.layers else Layer(shared)
        # Threads and exit handlers may write after the run has reported.
        run = copy.copy(run)
        run.cleanup = contextlib.ExitStack()
    else:
        view = View(run.scratch, run.options.allow_writes)
        shared = view.state
        shared.add("refusal", _NO_JOB)
        layer = Layer(shared)
        view.watch()
        run.set_variable(state.VARIABLE, shared.folder)
        run.amend_report.append(view.close)
    process.protections.append(process.Protection(shared, layer))
    run.cleanup.callback(process.protections.pop)
    # A process that joins another's layer has made a scratch folder of its own, and must remove it.
    process.exempt(run.scratch)
    patches: list[patching.Patch] = list(copies.PATCHES)
    if not layer:
        patches += [*copies.KERNEL_PATCHES, *functions.own_references()]
    elif not process.is_guarded():
        audit.listen(process.on_change)
        patches += [*functions.PATCHES, *functions.own_references()]
    patching.apply(run, patches)
    for abilities in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        abilities.update([getattr(os, function.__name__, function) for function in abilities])
