"""This process's part in the protection, and what patches of savers and loaders call."""

import contextlib
import ctypes
import dataclasses
import os
import stat
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from dryrun.files import audit, checkpoints, disk, kernel
from dryrun.files.layer import Layer
from dryrun.files.state import State

AnyPath = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class Protection:
    state: State
    # None under the kernel's view.
    layer: Layer | None


class _Thread(threading.local):
    is_saving = False
    is_bypassed = False


protections: list[Protection] = []
thread = _Thread()
# Of bindings/preload/file_guard.cc, where that is loaded.
_bypass_guard = getattr(ctypes.PyDLL(None), "DryrunBypassFileGuard", lambda _on: None)
is_guarded = getattr(ctypes.PyDLL(None), "DryrunFileGuardIsOn", lambda: 0)


def active_layer() -> Layer | None:
    return protections[-1].layer if protections and not thread.is_bypassed else None


def misses_native_code(_run: object) -> bool:
    """Whether only Python's own file functions are on the layer."""
    return bool(active_layer()) and not is_guarded()


@contextlib.contextmanager
def bypassed(on: bool = True) -> Iterator[None]:
    """While this thread is inside, the Python layer neither diverts nor tracks what it does."""
    before, thread.is_bypassed = thread.is_bypassed, on
    _bypass_guard(int(on))
    try:
        yield
    finally:
        thread.is_bypassed = before
        _bypass_guard(int(before))


@contextlib.contextmanager
def saving() -> Iterator[None]:
    """All that this thread writes while it is inside is part of a checkpoint."""
    audit.listen(on_change)
    before, thread.is_saving = thread.is_saving, True
    try:
        yield
    finally:
        thread.is_saving = before


def save_privately(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Wraps a function that saves a checkpoint."""
    with saving():
        return original(*args, **kwargs)


def readable(path: AnyPath) -> str:
    """Where native code finds what the program calls `path`."""
    if not (layer := active_layer()) or layer.is_empty():
        return os.fspath(path)
    with bypassed():
        place = layer.locate(os.fsdecode(path))
    return place.actual if place.is_rerouted else os.fspath(path)


def writable(path: AnyPath, *, checkpoint: bool = True, keeps_content: bool = False) -> str:
    """Where native code must write in place of `path`."""
    target = os.fsdecode(path)
    if not keeps_content and os.path.realpath(target).startswith(kernel.REAL_FILES):
        os.unlink(target)
    if layer := active_layer():
        with bypassed():
            place = layer.locate(os.fsdecode(path))
            actual = layer.to_write(place, keeps_content=keeps_content)
        target = actual if place.is_rerouted or actual != place.path else target
    if checkpoint or thread.is_saving:
        note_checkpoint(target)
    if checkpoint and not keeps_content:
        # A tensor that was loaded from the file may still map it, and would fault if it shrank.
        with bypassed(), contextlib.suppress(OSError):
            if stat.S_ISREG(disk.mode_of(real := audit.real_path(target, follow=True))):
                mode = disk.mode_of(real)
                os.unlink(real)
                os.close(os.open(real, os.O_WRONLY | os.O_CREAT, stat.S_IMODE(mode)))
    return target


def note_open_checkpoint(file: Any) -> bool:
    """A checkpoint is about to be written to `file`. Returns whether that is a file on disk."""
    try:
        path = audit.path_of(file.fileno())
    except (AttributeError, OSError):
        return False
    if is_on_disk := os.path.isfile(path):
        note_checkpoint(path)
    return is_on_disk


def open_to_map(path: AnyPath) -> IO[bytes]:
    """Opens a copy, where that is cheap, so that a mapping outlasts the next save to `path`."""
    status = os.stat(path)
    if status.st_blocks * 512 >= disk.LARGE_BYTES:
        return open(path, "rb")
    with disk.name_beside(protections[-1].state.folder) as copy:
        disk.copy_content(os.fsdecode(path), copy)
        return open(copy, "rb")


def private_file(path: AnyPath) -> Path:
    """Where to write a file that the job sees at `path` and that never stays. Makes its folder."""
    os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
    known = target = audit.real_path(os.fspath(path), follow=False)
    with bypassed():
        protections[-1].state.add("private", known)
        if layer := protections[-1].layer:
            target = layer.room(layer.locate(known, follow=False))
        else:
            disk.remove_tree(target)
    return Path(target)


def exempt(path: AnyPath) -> None:
    """Leaves a file or folder of a tool's own, such as pytest's cache, outside the Python layer."""
    if layer := active_layer():
        with bypassed():
            if (real := os.path.realpath(path)) not in layer.exempt:
                layer.exempt.append(real)
                protections[-1].state.add("exempt", real)


def note_checkpoint(path: str, follow: bool = True) -> None:
    state, layer = protections[-1].state, protections[-1].layer
    audit.listen(on_change)
    was_saving, thread.is_saving = thread.is_saving, False
    try:
        with bypassed():
            path = audit.real_path(path, follow)
            path = layer.known_as(path) if layer else path
            is_ours = disk.is_within(path, [os.path.dirname(state.folder)])
            if not (is_ours or "/__pycache__/" in path or disk.is_folder(path)):
                state.add("checkpoints", path)
    finally:
        thread.is_saving = was_saving


def follow_checkpoints(source: str, target: str) -> None:
    """Notes those that are moved or copied to a download cache, where they would pass as real."""
    with bypassed():
        target = audit.real_path(target, follow=False)
        if checkpoints.DOWNLOADS.search(f"{target}/"):
            state, source = protections[-1].state, audit.real_path(source, follow=False)
            saved = [at for at in state.read("checkpoints") if disk.is_within(at, [source])]
            state.add("checkpoints", *(target + at.removeprefix(source) for at in saved))


def on_change(change: audit.Change) -> None:
    """Python is about to make a change, by whichever reference to a function."""
    if thread.is_saving and change.writes and protections:
        note_checkpoint(change.path, change.follows)
    elif change.source and protections:
        follow_checkpoints(change.source, change.path)
    if (layer := active_layer()) and not is_guarded():
        with bypassed():
            path = audit.real_path(change.path, change.follows)
            if change.applies_to(disk.mode_of(path)) and not layer.claim(path):
                raise PermissionError(
                    f"dryrun cannot divert this {change.event} of {path}, which is older than the "
                    f"dry run. To let it really change, pass --allow-writes {path}"
                )
