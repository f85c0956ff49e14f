"""Where the parts that are compiled on first use are kept, and how their damage is noticed."""

import hashlib
import os
import platform
from contextlib import AbstractContextManager
from pathlib import Path

import platformdirs

_SEAL_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    return Path(os.environ.get("DRYRUN_CACHE_DIR") or platformdirs.user_cache_dir("npu-dryrun"))


def machine() -> str:
    """Part of every key, because unlike hosts and containers may share a home folder."""
    return f"{platform.machine()} {os.confstr('CS_GNU_LIBC_VERSION')}"


def lock(path: Path) -> AbstractContextManager[object]:
    """Keeps two processes from building at once."""
    import filelock  # Only a build should wait for this import.

    path.parent.mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(path)


def seal(library: Path) -> None:
    """Appends a checksum, which the loader ignores. Loading a damaged library would crash."""
    with library.open("r+b") as file:
        file.write(hashlib.sha256(file.read()).digest())


def is_whole(library: Path) -> bool:
    try:
        content = library.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-_SEAL_BYTES]).digest() == content[-_SEAL_BYTES:]
