"""Small file operations. Paths are absolute strings, which cost least on every `open`."""

import contextlib
import errno
import os
import shutil
import stat
import uuid
from collections.abc import Iterable, Iterator

# An older file of this size is not copied merely to give it another name or mode.
LARGE_BYTES = 2**26


def mode_of(path: str) -> int:
    """Zero if there is nothing at `path`. A link is not followed."""
    try:
        return os.lstat(path).st_mode
    except OSError:
        return 0


def is_folder(path: str) -> bool:
    return stat.S_ISDIR(mode_of(path))


def is_within(path: str, folders: Iterable[str]) -> bool:
    return any(f"{path}/".startswith(folder.rstrip("/") + "/") for folder in folders)


def ancestors(path: str) -> Iterator[str]:
    """The nearest first."""
    while path != (parent := os.path.dirname(path)):
        yield (path := parent)


def names_in(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def tree(path: str) -> Iterator[str]:
    """`path` and all that is in it, each folder before its contents."""
    if mode := mode_of(path):
        yield path
        for name in names_in(path) if stat.S_ISDIR(mode) else ():
            yield from tree(os.path.join(path, name))


def signature(path: str) -> tuple[int, int] | None:
    """What stays the same when a file is moved, even to another disk."""
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def error(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)


def is_sparse(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and status.st_blocks * 512 + 2**20 < status.st_size


def copy_content(source: str, target: str) -> None:
    """Holes stay holes."""
    with open(source, "rb", buffering=0) as old, open(target, "wb", buffering=0) as new:
        size, position = os.fstat(old.fileno()).st_size, 0
        while position < size:
            try:
                position = new.seek(old.seek(position, os.SEEK_DATA))
            except OSError as failure:
                if failure.errno != errno.ENXIO:
                    raise
                break
            end = old.seek(position, os.SEEK_HOLE)
            while sent := os.sendfile(new.fileno(), old.fileno(), position, end - position):
                position += sent
        new.truncate(size)


@contextlib.contextmanager
def name_beside(path: str) -> Iterator[str]:
    """For a file that must appear at `path` whole or not at all."""
    temporary = os.path.join(os.path.dirname(path), f".dryrun-{uuid.uuid4().hex}")
    try:
        yield temporary
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary)


def copy(source: str, target: str) -> None:
    """Copies a file or a link, with its mode and times."""
    status = os.lstat(source)
    with name_beside(target) as temporary:
        if stat.S_ISLNK(status.st_mode):
            os.symlink(os.readlink(source), temporary)
        else:
            copy_content(source, temporary)
            os.chmod(temporary, stat.S_IMODE(status.st_mode))
        os.utime(temporary, ns=(status.st_atime_ns, status.st_mtime_ns), follow_symlinks=False)
        os.replace(temporary, target)


def move(source: str, target: str) -> None:
    """Moves a file or a link, to another disk if need be."""
    try:
        os.replace(source, target)
    except OSError as failure:
        if failure.errno != errno.EXDEV:
            raise
        copy(source, target)
        os.unlink(source)


def remove_tree(path: str) -> None:
    """Removes something of dryrun's own, whatever the modes of its folders."""
    if not is_folder(path):
        with contextlib.suppress(OSError):
            os.unlink(path)
        return
    for folder in filter(is_folder, tree(path)):
        with contextlib.suppress(OSError):
            os.chmod(folder, 0o700)
    shutil.rmtree(path, ignore_errors=True)
