"""Puts Python's file functions on the overlay.

Diverted are: everything inside a checkpoint save, whatever involves a file diverted before, and
whatever would destroy a file older than the run by removing it, renaming it or overwriting it with
binary data. Text that the program writes itself, such as a log, is real, unless it replaces a file
beside a diverted checkpoint.
"""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from typing import Any

from dryrun import patching, runs
from dryrun.files.overlay import Overlay
from dryrun.patching import SAFETY, Patch, Wrap, Wrapper

_NEVER_DIVERTED = ("/dev/", "/proc/", "/sys/")


class _Entry:
    """An os.DirEntry under the name that the program knows."""

    def __init__(self, path: str, actual: str) -> None:
        self.name, self.path, self._actual = os.path.basename(path), path, actual

    def __fspath__(self) -> str:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._actual)

    def inode(self) -> int:
        return self.stat().st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self._actual) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self._actual)

    def is_symlink(self) -> bool:
        return os.path.islink(self._actual)

    def is_junction(self) -> bool:
        return False


class _Listing(contextlib.AbstractContextManager["_Listing"]):
    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[_Entry]:
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __exit__(self, *_: object) -> None:
        pass

    def close(self) -> None:
        pass


class _FileFunctions:
    """Each method takes the original function, the canonical first path, and the arguments."""

    def __init__(self, overlay: Overlay) -> None:
        self.overlay = overlay

    def protects(self, path: str) -> bool:
        overlay = self.overlay
        return overlay.is_saving or overlay.holds_within(path) or overlay.is_hidden(path)

    def look(self, original: Wrapper, path: str, given: Any, *args: Any, **kwargs: Any) -> Any:
        return original(
            self.overlay.shadow(path) if self.overlay.holds(path) else given, *args, **kwargs
        )

    def change_metadata(
        self, original: Wrapper, path: str, given: Any, *args: Any, **kwargs: Any
    ) -> None:
        if not self.overlay.holds(path):
            original(given, *args, **kwargs)

    def _place_to_write(self, path: str, given: Any, *, truncates: bool, binary: bool) -> Any:
        overlay = self.overlay
        destroys = truncates and overlay.predates_run(path) and os.path.isfile(path)
        if (
            self.protects(path)
            or overlay.holds(os.path.dirname(path))
            or (destroys and (binary or overlay.is_beside_a_save(path)))
        ):
            return overlay.divert_write(path, keep_content=not truncates)
        overlay.note_real_write(path)
        return given

    def open(
        self, original: Wrapper, path: str, given: Any, mode: str = "r", *args: Any, **kwargs: Any
    ) -> Any:
        if not set(mode) & set("wax+"):
            return self.look(original, path, given, mode, *args, **kwargs)
        place = self._place_to_write(path, given, truncates="w" in mode, binary="b" in mode)
        return original(place, mode, *args, **kwargs)

    def os_open(
        self, original: Wrapper, path: str, given: Any, flags: int, *args: Any, **kwargs: Any
    ) -> Any:
        # Lock files are opened this way, and must stay real.
        if self.overlay.holds(os.path.dirname(path)) and flags & os.O_CREAT:
            return original(self.overlay.make_room(path), flags, *args, **kwargs)
        if self.overlay.holds(path) and flags & (os.O_WRONLY | os.O_RDWR):
            given = self.overlay.divert_write(path, keep_content=not flags & os.O_TRUNC)
            return original(given, flags | os.O_CREAT, *args, **kwargs)
        return self.look(original, path, given, flags, *args, **kwargs)

    def _is_layered(self, folder: str) -> bool:
        overlay = self.overlay
        return overlay.holds_within(folder) or overlay.hides_within(folder)

    def listdir(self, original: Wrapper, path: str, given: Any) -> Any:
        return list(self.overlay.entries(path)) if self._is_layered(path) else original(given)

    def scandir(self, original: Wrapper, path: str, given: Any) -> Any:
        if not self._is_layered(path):
            return original(given)
        entries = self.overlay.entries(path).items()
        return _Listing([_Entry(os.path.join(given, name), actual) for name, actual in entries])

    def mkdir(self, original: Wrapper, path: str, given: Any, *args: Any, **kwargs: Any) -> None:
        overlay = self.overlay
        if overlay.is_real(path) or not (
            self.protects(path) or overlay.holds(os.path.dirname(path))
        ):
            original(given, *args, **kwargs)
            overlay.note_real_folder(path)
        else:
            original(overlay.make_room(path))

    def remove(self, original: Wrapper, path: str, given: Any, *args: Any, **kwargs: Any) -> None:
        overlay = self.overlay
        place = overlay.resolve(path)
        if not (self.protects(path) or overlay.predates_run(path)) or not os.path.lexists(place):
            self.look(original, path, given, *args, **kwargs)
        elif original.__name__ == "rmdir" and overlay.entries(path):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), given)
        elif (
            original.__name__ in ("remove", "unlink")
            and os.path.isdir(place)
            and not os.path.islink(place)
        ):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), given)
        else:
            overlay.remove(path)

    def rename(self, original: Wrapper, path: str, given: Any, target: Any, **kwargs: Any) -> None:
        overlay = self.overlay
        new = _canonical(target, follow=False)
        if not any(self.protects(each) or overlay.predates_run(each) for each in (path, new)):
            original(given, target, **kwargs)
        elif new != path:
            overlay.move(path, new)

    def copyfile(self, original: Wrapper, path: str, given: Any, target: Any, **kwargs: Any) -> Any:
        new = _canonical(target, follow=True)
        if not (self.protects(path) or self.protects(new) or self.overlay.predates_run(new)):
            return original(given, target, **kwargs)
        if new == path:
            raise shutil.SameFileError(f"{given!r} and {target!r} are the same file")
        self.overlay.copy(path, new)
        return target

    def link(
        self, original: Wrapper, path: str, given: Any, name: Any, *args: Any, **kwargs: Any
    ) -> None:
        new = _canonical(name, follow=False)
        if original.__name__ == "symlink":
            path = _canonical(os.path.join(os.path.dirname(new), given), follow=True)
        if self.protects(new) or self.overlay.holds_within(path):
            self.overlay.copy(path, new)
        else:
            original(given, name, *args, **kwargs)


def _canonical(path: Any, follow: bool) -> str:
    folder, name = os.path.split(os.fsdecode(path).rstrip("/") or "/")
    if follow or name in ("", ".", ".."):
        return os.path.realpath(os.path.join(folder, name))
    return os.path.join(os.path.realpath(folder), name)


_overlays: list[Overlay] = []


def overlay() -> Overlay:
    return _overlays[0]


def save_privately(original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps a function that saves a checkpoint."""
    with overlay().saving():
        return original(*args, **kwargs)


def protect(run: runs.Run) -> None:
    _overlays.append(
        Overlay(
            str(run.scratch / "files"),
            lambda action, path: runs.current().record_diversion(action, path),
        )
    )
    run.cleanup.callback(_overlays.pop)
    run.cleanup.callback(overlay().remove_empty_save_folders)
    patching.apply(run, PATCHES)
    for abilities in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        abilities.update([getattr(os, function.__name__, function) for function in abilities])


def _route(
    target: str, method: Wrapper, *, first: str = "path", follow: bool = True, reads: bool = False
) -> Patch:
    def wrapper(original: Wrapper, *args: Any, **kwargs: Any) -> Any:
        layer = overlay()
        if layer.is_bypassed or (reads and layer.is_empty):
            return original(*args, **kwargs)
        if not args and (first in kwargs or target in ("os:listdir", "os:scandir")):
            args = (kwargs.pop(first, "."),)
        relative = any(
            kwargs.get(key) is not None for key in ("dir_fd", "src_dir_fd", "dst_dir_fd", "opener")
        )
        if relative or not args or not isinstance(args[0], str | os.PathLike):
            return original(*args, **kwargs)
        if "dst" in kwargs:
            args = (*args, kwargs.pop("dst"))
        with layer.bypassed():
            path = _canonical(args[0], follow and kwargs.get("follow_symlinks", True))
            scratch = f"{os.path.dirname(layer.root)}/"
            is_ours = path.startswith((scratch, *_NEVER_DIVERTED)) and first != "src"
            if is_ours or "/__pycache__/" in path:
                return original(*args, **kwargs)
            return method(_FileFunctions(layer), original, path, *args, **kwargs)

    return Wrap(SAFETY, target, wrapper, copies=False)


PATCHES = [
    _route("builtins:open", _FileFunctions.open, first="file"),
    _route("io:open", _FileFunctions.open, first="file"),
    _route("os:open", _FileFunctions.os_open, reads=True),
    _route("os:stat", _FileFunctions.look, reads=True),
    _route("os:access", _FileFunctions.look, reads=True),
    _route("os:listxattr", _FileFunctions.look, reads=True),
    _route("os:lstat", _FileFunctions.look, follow=False, reads=True),
    _route("os:chmod", _FileFunctions.change_metadata, reads=True),
    _route("os:utime", _FileFunctions.change_metadata, reads=True),
    _route("os:listdir", _FileFunctions.listdir, reads=True),
    _route("os:scandir", _FileFunctions.scandir, reads=True),
    _route("os:mkdir", _FileFunctions.mkdir, follow=False),
    _route("os:remove", _FileFunctions.remove, follow=False),
    _route("os:unlink", _FileFunctions.remove, follow=False),
    _route("os:rmdir", _FileFunctions.remove, follow=False),
    _route("shutil:rmtree", _FileFunctions.remove, follow=False),
    _route("os:rename", _FileFunctions.rename, first="src", follow=False),
    _route("os:replace", _FileFunctions.rename, first="src", follow=False),
    _route("os:link", _FileFunctions.link, first="src", reads=True),
    _route("os:symlink", _FileFunctions.link, first="src", reads=True),
    _route("shutil:copyfile", _FileFunctions.copyfile, first="src"),
]
