"""A private layer over the file system. What is written or removed in it, only this run sees.

A diverted path lives at the same path under a scratch folder. A real path that the run removed is
hidden. This class only does the bookkeeping; dryrun.files.functions decides what to divert.
"""

import contextlib
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator

_exists = os.access  # as it was before any patch


class Overlay:
    def __init__(self, root: str, on_diverted: Callable[[str, str], None]) -> None:
        self.root = root
        self._on_diverted = on_diverted
        self._hidden: set[str] = set()
        self._thread = threading.local()
        # File times come from a clock that lags, so any doubt makes a file the user's.
        self._started_ns = time.time_ns()
        # Real files that were there before, and that the run has appended to or rewritten.
        self._touched: set[str] = set()
        self._made_folders: set[str] = set()
        self._save_folders: set[str] = set()

    @contextlib.contextmanager
    def _flag(self, name: str) -> Iterator[None]:
        before = getattr(self._thread, name, False)
        setattr(self._thread, name, True)
        try:
            yield
        finally:
            setattr(self._thread, name, before)

    def saving(self) -> contextlib.AbstractContextManager[None]:
        """While this thread is inside, all that it writes or removes is diverted."""
        return self._flag("saving")

    def bypassed(self) -> contextlib.AbstractContextManager[None]:
        """While this thread is inside, it sees the real file system. Most methods need this."""
        return self._flag("bypassed")

    @property
    def is_saving(self) -> bool:
        return getattr(self._thread, "saving", False)

    @property
    def is_bypassed(self) -> bool:
        return getattr(self._thread, "bypassed", False)

    @property
    def is_empty(self) -> bool:
        # Asks the disk, because a forked worker may have written there.
        return not self._hidden and not _exists(self.root, os.F_OK)

    def readable(self, path: "str | os.PathLike[str]") -> str:
        """Where native code, which sees the real files, finds what the program calls `path`."""
        with self.bypassed():
            real = os.path.realpath(path)
            return self.shadow(real) if self.holds(real) else os.fspath(path)

    def writable(self, path: "str | os.PathLike[str]") -> str:
        """Where native code must write in place of `path`."""
        with self.bypassed():
            real = os.path.realpath(path)
            is_ours = real.startswith(os.path.dirname(self.root) + "/") or real.startswith("/dev/")
            return real if is_ours else self.divert_write(real)

    def shadow(self, path: str) -> str:
        return self.root + path

    def is_hidden(self, path: str) -> bool:
        while self._hidden and path != "/":
            if path in self._hidden:
                return True
            path = os.path.dirname(path)
        return False

    def hides_within(self, folder: str) -> bool:
        return self.is_hidden(folder) or folder in map(os.path.dirname, self._hidden)

    def holds_within(self, path: str) -> bool:
        return os.path.lexists(self.shadow(path))

    def is_real(self, path: str) -> bool:
        return os.path.lexists(path) and not self.is_hidden(path)

    def holds(self, path: str) -> bool:
        """Whether the layer, and not the real file system, answers for `path`."""
        shadow = self.shadow(path)
        if os.path.isdir(shadow):
            return not self.is_real(path)
        return os.path.lexists(shadow) or self.is_hidden(path)

    def resolve(self, path: str) -> str:
        return self.shadow(path) if self.holds(path) else path

    def predates_run(self, path: str) -> bool:
        if not self.is_real(path):
            return False
        status = os.lstat(path)
        if os.path.isdir(path) and not os.path.islink(path):
            # A folder's own time moves with every entry.
            return path not in self._made_folders and (
                status.st_ctime_ns < self._started_ns
                or any(self.predates_run(os.path.join(path, name)) for name in os.listdir(path))
            )
        return path in self._touched or status.st_ctime_ns < self._started_ns

    def is_beside_a_save(self, path: str) -> bool:
        folder = os.path.dirname(path)
        return any(folder in (saved, os.path.dirname(saved)) for saved in self._save_folders)

    def note_real_write(self, path: str) -> None:
        if self.predates_run(path):
            self._touched.add(path)

    def note_real_folder(self, path: str) -> None:
        self._made_folders.add(path)

    def entries(self, folder: str) -> dict[str, str]:
        """The folder's names as the run sees them, each with the path that answers for it."""
        places = [self.shadow(folder)] if os.path.isdir(self.shadow(folder)) else []
        if self.is_real(folder) or not places:
            places.append(self.resolve(folder))
        names = {name for place in places for name in os.listdir(place)}
        found = {name: self.resolve(os.path.join(folder, name)) for name in names}
        return {name: path for name, path in found.items() if os.path.lexists(path)}

    def make_room(self, path: str) -> str:
        """Returns the path's place in the layer. Fails as the real thing would with no parent."""
        parent = os.path.dirname(path)
        if not os.path.isdir(self.resolve(parent)):
            raise FileNotFoundError(2, f"Parent directory {parent} does not exist", path)
        os.makedirs(self.shadow(parent), exist_ok=True)
        return self.shadow(path)

    def divert_write(self, path: str, keep_content: bool = False) -> str:
        source = os.path.realpath(self.resolve(path))
        shadow = self.make_room(path)
        if os.path.isdir(source):
            raise IsADirectoryError(21, os.strerror(21), path)
        if not (keep_content and source == shadow):
            # It may be a link to a real file.
            with contextlib.suppress(FileNotFoundError):
                os.unlink(shadow)
            if keep_content and os.path.exists(source):
                shutil.copyfile(source, shadow)
        self._save_folders.add(os.path.dirname(path))
        self._on_diverted("write", path)
        return shadow

    def remove(self, path: str) -> None:
        shadow = self.shadow(path)
        if self.is_real(path):
            self._hidden.add(path)
            self._on_diverted("removal", path)
        if os.path.isdir(shadow) and not os.path.islink(shadow):
            shutil.rmtree(shadow)
        elif os.path.lexists(shadow):
            os.unlink(shadow)

    def copy(self, source: str, target: str) -> None:
        """Shares the content, which costs no space however large it is."""
        origin = self.resolve(source)
        if os.path.isdir(origin) and not os.path.islink(origin):
            os.makedirs(self.make_room(target), exist_ok=True)
            for name in self.entries(source):
                self.copy(os.path.join(source, name), os.path.join(target, name))
        elif origin == source:
            os.lstat(source)
            os.symlink(source, self.divert_write(target))
        else:
            os.lstat(origin)
            os.link(origin, self.divert_write(target), follow_symlinks=False)

    def move(self, source: str, target: str) -> None:
        if os.path.isfile(source) and not (self.holds(source) or self.predates_run(source)):
            # The run made it, as a step towards `target`, and it must not stay behind.
            shutil.move(source, self.divert_write(target))
        else:
            self.copy(source, target)
            self.remove(source)

    def remove_empty_save_folders(self) -> None:
        """An empty checkpoint folder would be the newest one that a later real run finds."""
        for folder in sorted(self._made_folders, reverse=True):
            if os.path.isdir(self.shadow(folder)):
                with contextlib.suppress(OSError):
                    os.rmdir(folder)
