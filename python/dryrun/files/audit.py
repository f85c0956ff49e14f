"""Turns Python's audit events into the changes to files that they announce."""

import dataclasses
import os
import stat
import sys
import urllib.parse
from collections.abc import Callable, Iterator
from typing import Any

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


@dataclasses.dataclass(frozen=True)
class Change:
    event: str
    path: str
    follows: bool
    # Whether the path gets new content.
    writes: bool
    # Whether the call changes anything, given the mode of what is there, which is 0 for nothing.
    applies_to: Callable[[int], bool]
    # For the new name in a rename or a link, the old one.
    source: str


def _file_or_nothing(mode: int) -> bool:
    return not mode or stat.S_ISREG(mode)


def _nothing(mode: int) -> bool:
    return not mode


def _anything(_mode: int) -> bool:
    return True


# For each path in an audit event: the index of its argument, the index of its dir_fd argument,
# and the values of Change.follows, Change.writes and Change.applies_to.
_PATHS: dict[str, list[tuple[int, int | None, bool, bool, Callable[[int], bool]]]] = {
    "open": [(0, None, True, True, _file_or_nothing)],
    "os.chmod": [(0, 2, True, False, bool)],
    "os.chown": [(0, 3, True, False, bool)],
    "os.link": [(0, 2, False, False, bool), (1, 3, False, True, _nothing)],
    "os.mkdir": [(0, 2, False, False, _nothing)],
    "os.remove": [(0, 1, False, False, bool)],
    "os.removexattr": [(0, None, True, False, bool)],
    "os.rename": [(0, 2, False, False, bool), (1, 3, False, True, _anything)],
    "os.rmdir": [(0, 1, False, False, bool)],
    "os.setxattr": [(0, None, True, False, bool)],
    "os.symlink": [(1, 2, False, True, _nothing)],
    "os.truncate": [(0, None, True, False, bool)],
    "os.utime": [(0, 3, True, False, bool)],
    "socket.bind": [(1, None, False, False, _nothing)],
    "sqlite3.connect": [(0, None, True, False, _file_or_nothing)],
}
_listeners: list[Callable[[Change], None]] = []


def listen(listener: Callable[[Change], None]) -> None:
    """Only the first call counts. Python cannot remove a hook, and each one slows it a little."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _PATHS:
            for change in _changes(event, arguments):
                listener(change)

    if not _listeners:
        _listeners.append(listener)
        sys.addaudithook(hook)


def _changes(event: str, arguments: tuple[Any, ...]) -> Iterator[Change]:
    if event == "open" and not arguments[2] & WRITE_FLAGS:
        return
    source = ""
    for position, folder, follows, writes, applies_to in _PATHS[event]:
        name = arguments[position]
        if isinstance(name, int):
            # Writing needs a descriptor that was opened for it, and so was checked then.
            name = "" if event in ("open", "os.truncate") else path_of(name)
        elif event == "sqlite3.connect":
            name = database_file(name)
        if isinstance(name, str | bytes | os.PathLike) and (name := os.fsdecode(name)):
            start = -1 if folder is None else arguments[folder]
            if "\0" not in name:
                path = os.path.join(path_of(start), name) if start >= 0 else name
                yield Change(event, path, follows, writes, applies_to, source)
                source = path


def database_file(name: Any) -> str:
    """The file that SQLite may write for `name`. Empty if there is none."""
    name = os.fsdecode(name)
    if name.startswith("file:"):
        address = urllib.parse.urlsplit(name)
        only_reads = {"mode=ro", "mode=memory", "immutable=1"} & set(address.query.split("&"))
        name = "" if only_reads else urllib.parse.unquote(address.path)
    return "" if name == ":memory:" else str(name)


def path_of(descriptor: int, readlink: Callable[[str], str] = os.readlink) -> str:
    """Empty for a pipe, a file without a name, and the like."""
    try:
        path = readlink(f"/proc/self/fd/{descriptor}")
    except OSError:
        return ""
    return path if path.startswith("/") and not path.endswith(" (deleted)") else ""


def real_path(path: str, follow: bool) -> str:
    if path.startswith(("/dev/std", "/dev/fd/", "/proc/self/fd/")):
        # The user redirected these.
        return path
    folder, name = os.path.split(path.rstrip("/"))
    if follow or name in ("", ".", ".."):
        return os.path.realpath(path)
    return os.path.join(os.path.realpath(folder), name)
