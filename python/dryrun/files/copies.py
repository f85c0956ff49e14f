"""Patches that keep large files from being copied, and renames working between overlays."""

import errno
import os
import shutil
import stat
from typing import Any

from dryrun.files import disk, kernel, process
from dryrun.patching import SPEED, Wrap, Wrapper


def _copy_file(original: Wrapper, src: Any, dst: Any, **kwargs: Any) -> Any:
    """A plain copy would fill in the holes of a checkpoint."""
    if not isinstance(src, int) and not isinstance(dst, int):
        process.follow_checkpoints(os.fsdecode(src), os.fsdecode(dst))
    is_plain = kwargs.get("follow_symlinks", True) or not os.path.islink(src)
    if not (is_plain and os.path.isfile(src) and disk.is_sparse(os.stat(src))):
        return original(src, dst, **kwargs)
    if os.path.exists(dst) and os.path.samefile(src, dst):
        raise shutil.SameFileError(f"{src!r} and {dst!r} are the same file")
    disk.copy_content(src, dst)
    return dst


def _real_file(path: Any) -> str | None:
    """The read-only original of a large older file, which overlayfs would copy to change it."""
    if isinstance(path, int) or not (signature := disk.signature(path)):
        return None
    if signature[0] < disk.LARGE_BYTES or not stat.S_ISREG(disk.mode_of(path)):
        return None
    real = kernel.REAL_FILES + os.path.realpath(os.fsdecode(path))
    return real if disk.signature(real) == signature else None


def _describe(original: Wrapper, path: Any, *args: Any, **kwargs: Any) -> None:
    if kwargs.get("dir_fd") is not None or not _real_file(path):
        original(path, *args, **kwargs)


def _rename(original: Wrapper, src: Any, dst: Any, **kwargs: Any) -> None:
    if process.thread.is_bypassed or any(folder is not None for folder in kwargs.values()):
        return original(src, dst, **kwargs)  # type: ignore[no-any-return]
    source, target = os.fsdecode(src), os.fsdecode(dst)
    if (real := _real_file(source)) and real != _real_file(target):
        with disk.name_beside(target) as link:
            os.symlink(real, link)
            original(link, target)
        return os.unlink(source)
    try:
        return original(src, dst)  # type: ignore[no-any-return]
    except OSError as error:
        # Each overlay is a disk of its own, and none can rename an older folder.
        if error.errno != errno.EXDEV:
            raise
    if not disk.is_folder(source):
        with process.bypassed():
            return disk.move(source, target)
    if disk.mode_of(target):
        os.rmdir(target)
    os.mkdir(target, stat.S_IMODE(disk.mode_of(source)))
    for name in os.listdir(source):
        _rename(original, os.path.join(source, name), os.path.join(target, name))
    return os.rmdir(source)


PATCHES = [Wrap(SPEED, "shutil:copyfile", _copy_file, copies=False)]
KERNEL_PATCHES = [
    *(Wrap(SPEED, f"os:{name}", _rename, copies=False) for name in ("rename", "replace")),
    *(Wrap(SPEED, f"os:{name}", _describe, copies=False) for name in ("chmod", "utime")),
]
