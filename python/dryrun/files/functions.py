"""Puts Python's file functions on the Python layer."""

import contextlib
import io
import os
import stat
import sys
from collections.abc import Callable, Iterator
from typing import Any

from dryrun.files import audit, disk, process
from dryrun.files.layer import Layer, Place
from dryrun.patching import SAFETY, SPEED, Patch, Replace, Wrap, Wrapper


class _Call:
    """One call of a file function. Its methods are the ways to carry it out."""

    def __init__(self, layer: Layer, original: Wrapper, args: list[Any], kwargs: Any) -> None:
        self.layer, self.original, self.args, self.kwargs = layer, original, args, kwargs

    def place(self, position: int = 0, *, follow: bool = True, folder: str = "dir_fd") -> Place:
        name, start = self.args[position], self.kwargs.get(folder)
        name = audit.path_of(name) if isinstance(name, int) else os.fsdecode(name)
        if start is not None:
            name = os.path.join(audit.path_of(start), name)
        return self.layer.locate(name, follow and self.kwargs.get("follow_symlinks", True))

    def at(self, place: Place, actual: str, position: int = 0) -> Any:
        """Calls the original, with the program's own name for the file if that leads there."""
        if place.is_rerouted or actual != place.path:
            self.args[position] = actual
        return self.original(*self.args, **self.kwargs)

    def look(self, follow: bool = True) -> Any:
        place = self.place(follow=follow)
        return self.at(place, place.actual)

    def look_at_link(self) -> Any:
        return self.look(follow=False)

    def _open(self, *, writes: bool, creates: bool, truncates: bool, exclusive: bool) -> Any:
        place = self.place(follow=not exclusive)
        if exclusive:
            return self.at(place, self.layer.to_create(place))
        if not writes:
            return self.at(place, place.actual)
        actual = self.layer.to_write(place, keeps_content=not truncates, creates=creates)
        return self.at(place, actual)

    def open(self) -> Any:
        mode = set(self.args[1] if len(self.args) > 1 else self.kwargs.get("mode", "r"))
        return self._open(
            writes=bool(mode & set("wa+")),
            creates="r" not in mode,
            truncates="w" in mode,
            exclusive="x" in mode,
        )

    def os_open(self) -> Any:
        flags = self.args[1] if len(self.args) > 1 else self.kwargs["flags"]
        return self._open(
            writes=bool(flags & audit.WRITE_FLAGS),
            creates=bool(flags & os.O_CREAT),
            truncates=bool(flags & os.O_TRUNC),
            exclusive=bool(flags & os.O_CREAT and flags & os.O_EXCL),
        )

    def truncate(self) -> Any:
        keeps = bool(self.args[1] if len(self.args) > 1 else self.kwargs["length"])
        return self._open(writes=True, creates=False, truncates=not keeps, exclusive=False)

    def connect(self) -> Any:
        name = os.fsdecode(self.args[0])
        if name.startswith("file:") or not audit.database_file(name):
            return _watched(self.original)(*self.args, **self.kwargs)
        place, log = self.place(), self.layer.locate(f"{name}-wal")
        actual = self.layer.to_write(place, keeps_content=True)
        if actual != place.actual and log.mode:
            self.layer.to_write(log, keeps_content=True)
        return self.at(place, actual)

    def describe(self) -> Any:
        place = self.place()
        actual = self.layer.to_describe(place)
        return actual and self.at(place, actual)

    def create(self, position: int = 0) -> Any:
        place = self.place(position, follow=False)
        return self.at(place, self.layer.to_create(place), position)

    def symlink(self) -> Any:
        return self.create(1)

    def mkdir(self) -> None:
        mode = self.args[1] if len(self.args) > 1 else self.kwargs.get("mode", 0o777)
        self.layer.make_folder(self.place(follow=False), mode)

    def unlink(self) -> None:
        self.layer.remove(self.place(follow=False), folder=False)

    def rmdir(self) -> None:
        self.layer.remove(self.place(follow=False), folder=True)

    def _both(self) -> tuple[Place, Place]:
        source = self.place(0, follow=False, folder="src_dir_fd")
        return source, self.place(1, follow=False, folder="dst_dir_fd")

    def rename(self) -> None:
        self.layer.move(*self._both())

    def link(self) -> None:
        self.layer.link(*self._both())

    def listdir(self) -> Any:
        entries = self._entries()
        return self.original(*self.args) if entries is None else [each.name for each in entries]

    def scandir(self) -> Any:
        entries = self._entries()
        return self.original(*self.args) if entries is None else _Listing(entries)

    def _entries(self) -> "list[_Entry] | None":
        if not self.layer.is_layered(place := self.place()):
            return None
        folder = "" if isinstance(self.args[0], int) else os.fspath(self.args[0])
        return [_Entry(folder, entry.path) for entry in self.layer.entries(place)]


class _Entry:
    """An os.DirEntry that asks the layer."""

    def __init__(self, folder: Any, known: str) -> None:
        name = os.path.basename(known)
        self.name = os.fsencode(name) if isinstance(folder, bytes) else name
        self.path, self._known = os.path.join(folder, self.name), known

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._known, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self._known).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self._known) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self._known) and (follow_symlinks or not self.is_symlink())

    def is_symlink(self) -> bool:
        return stat.S_ISLNK(disk.mode_of(self._known))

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


def _watched(function: Wrapper) -> Wrapper:
    """For a call that runs the program's own code, or that only the audit hook can judge."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with process.bypassed(on=False):
            return function(*args, **kwargs)

    return call


_READS = (_Call.look, _Call.look_at_link, _Call.listdir, _Call.scandir)
_TAKE_DESCRIPTORS = (_Call.listdir, _Call.scandir, _Call.describe)


def _route(target: str, method: Callable[[_Call], Any], *names: str) -> Patch:
    """`names` are those of the leading parameters, which are paths."""
    names = names or ("path",)

    def wrapper(original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
        layer = process.active_layer()
        if not layer or (method in _READS and layer.is_empty()):
            return original(*args, **kwargs)
        given = [*args, *(kwargs.pop(name) for name in names[len(args) :] if name in kwargs)]
        if method in (_Call.listdir, _Call.scandir) and given in ([], [None]):
            given = ["."]
        if len(given) < len(names) or not all(map(is_path, given[: len(names)])):
            return original(*given, **kwargs)
        if kwargs.get("opener"):
            original = _watched(original)
        with process.bypassed():
            return method(_Call(layer, original, given, kwargs))

    def is_path(name: Any) -> bool:
        if isinstance(name, int):
            return method in _TAKE_DESCRIPTORS and bool(audit.path_of(name))
        return isinstance(name, str | bytes | os.PathLike) and bool(os.fspath(name))

    return Wrap(SAFETY, target, wrapper, copies=False)


def _forward(target: str, module: Any, name: str) -> Patch:
    """Points a reference that the standard library took early at the patched function."""

    def function(*args: Any, **kwargs: Any) -> Any:
        return getattr(module, name)(*args, **kwargs)

    # If it is missing, the audit hook refuses what would have been diverted.
    return Replace(SPEED, target, staticmethod(function))


def own_references() -> list[Patch]:
    """Those of this release of Python."""
    patches = [_forward("tarfile:bltn_open", io, "open"), _forward("bz2:_builtin_open", io, "open")]
    if sys.version_info < (3, 11):
        names = "stat listdir scandir chmod mkdir unlink link rmdir rename replace symlink readlink"
        patches += [_forward(f"pathlib:_NormalAccessor.{name}", os, name) for name in names.split()]
        patches.append(_forward("pathlib:_NormalAccessor.open", io, "open"))
    if sys.version_info[:2] == (3, 13):
        patches += [_forward(f"glob:_StringGlobber.{n}", os, n) for n in ("lstat", "scandir")]
    return patches


PATCHES = [
    *(_route(f"{module}:open", _Call.open, "file") for module in ("builtins", "io")),
    _route("os:open", _Call.os_open),
    _route("os:truncate", _Call.truncate),
    *(_route(f"{at}:connect", _Call.connect, "database") for at in ("sqlite3", "sqlite3.dbapi2")),
    *(_route(f"os:{name}", _Call.look) for name in ("stat", "access", "chdir")),
    *(_route(f"os:{name}", _Call.look) for name in ("listxattr", "getxattr")),
    *(_route(f"os:{name}", _Call.look_at_link) for name in ("lstat", "readlink")),
    *(_route(f"os:{name}", _Call.describe) for name in ("chmod", "chown", "utime", "setxattr")),
    *(_route(f"os:{name}", _Call.create) for name in ("mkfifo", "mknod")),
    *(_route(f"os:{name}", _Call.unlink) for name in ("remove", "unlink")),
    *(_route(f"os:{name}", _Call.rename, "src", "dst") for name in ("rename", "replace")),
    _route("os:listdir", _Call.listdir),
    _route("os:scandir", _Call.scandir),
    _route("os:mkdir", _Call.mkdir),
    _route("os:rmdir", _Call.rmdir),
    _route("os:link", _Call.link, "src", "dst"),
    _route("os:symlink", _Call.symlink, "src", "dst"),
]
