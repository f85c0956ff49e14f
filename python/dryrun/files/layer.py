"""The Python layer: where there is no kernel view, it takes the changes to older files.

New files are real, so that native code and other programs find them. Two trees in the job's state
folder mirror the file system, and bindings/preload/file_layer.cc reads and writes them too:

    made/FOLDER  holds .dryrun-made, which has an empty file for each name that the job made in
                 FOLDER. Other files there are somebody else's, even if the job made FOLDER.
    shadow/PATH  what the job sees in place of PATH. A FIFO means that it was removed, and a link
                 that starts with /proc/self/root is an older file under a new name.

Every method must be called while the patches are bypassed.
"""

import contextlib
import dataclasses
import errno
import os
import re
import stat
from collections.abc import Callable, Iterator

from dryrun.files import disk
from dryrun.files.state import State

_ALIAS = "/proc/self/root"
_MOST_LINKS = 40
_MARKERS = "/.dryrun-made"
_PARTS = (re.compile(r"(.*[^/])-(wal|shm|journal)$"), re.compile(r"(.*?/\.git)/"))


def wholes(path: str) -> list[str]:
    """The SQLite database or Git repository that a new file at `path` would change."""
    return [match[1] for part in _PARTS if (match := part.match(path)) and disk.mode_of(match[1])]


@dataclasses.dataclass(frozen=True)
class Place:
    # Absolute, and with no link before its last name.
    path: str
    # What answers for it on the real file system.
    actual: str
    # Whether the name that the program gave would lead the kernel elsewhere.
    is_rerouted: bool = False

    @property
    def mode(self) -> int:
        return disk.mode_of(self.actual)


class Layer:
    def __init__(self, state: State) -> None:
        self.exempt = state.read("exempt")
        self._state = state
        self._allowed = state.read("allowed")
        self._shadow, self._made = f"{state.folder}/shadow", f"{state.folder}/made"
        self._nothing = f"{state.folder}/removed/file"

    def is_empty(self, access: Callable[[str, int], bool] = os.access) -> bool:
        """Needs no bypass. Asks the disk, because another process may have written there."""
        return not access(self._shadow, os.F_OK)

    def known_as(self, actual: str) -> str:
        is_shadow = actual.startswith(f"{self._shadow}/")
        return actual.removeprefix(self._shadow) if is_shadow else actual

    def locate(self, name: str, follow: bool = True) -> Place:
        """Resolves `name` as the kernel would, if the layer's changes were real."""
        name = self.known_as(name if name.startswith("/") else f"{os.getcwd()}/{name}")
        pending, links, rerouted = name.split("/")[::-1], 0, False
        trail = [Place("", "")]
        while pending:
            part = pending.pop()
            if part == ".." and len(trail) > 1:
                trail.pop()
            elif part not in ("", ".", ".."):
                place = self._child(trail[-1], part)
                rerouted |= place.actual != place.path
                is_last = not any(pending)
                if place.path == "/proc" or (place.actual == self._nothing and not is_last):
                    rest = "/".join(["", *pending[::-1]])
                    return Place(place.path + rest, place.actual + rest, rerouted)
                if (follow or not is_last) and stat.S_ISLNK(place.mode):
                    if (links := links + 1) > _MOST_LINKS:
                        raise disk.error(errno.ELOOP, name)
                    target = self.known_as(os.readlink(place.actual))
                    pending += target.split("/")[::-1]
                    del trail[1 if target.startswith("/") else len(trail) :]
                else:
                    trail.append(place)
        return Place(trail[-1].path or "/", trail[-1].actual or "/", rerouted)

    def _child(self, parent: Place, name: str) -> Place:
        path = f"{parent.path.rstrip('/')}/{name}"
        shadow = self._shadow + path
        mode = disk.mode_of(shadow)
        if stat.S_ISFIFO(mode):
            return Place(path, self._nothing, True)
        if stat.S_ISLNK(mode) and (target := os.readlink(shadow)).startswith(_ALIAS):
            return Place(path, target.removeprefix(_ALIAS), True)
        is_real = not mode or (stat.S_ISDIR(mode) and disk.is_folder(path))
        if is_real and parent.actual == parent.path:
            return Place(path, path)
        return Place(path, shadow, True)

    def entries(self, folder: Place) -> list[Place]:
        names = {*os.listdir(folder.actual), *disk.names_in(self._shadow + folder.path)}
        return [place for name in sorted(names) if (place := self._child(folder, name)).mode]

    def is_layered(self, place: Place) -> bool:
        return place.is_rerouted or bool(disk.mode_of(self._shadow + place.path))

    def is_exempt(self, path: str) -> bool:
        is_system = path.startswith(("/dev/", "/proc/", "/sys/")) and "/dev/shm/" not in path
        return is_system or "/__pycache__/" in path or disk.is_within(path, self.exempt)

    def _marker(self, path: str) -> str:
        folder, _, name = path.rpartition("/")
        return f"{self._made}{folder}{_MARKERS}/{name}"

    def _is_made(self, path: str) -> bool:
        return stat.S_ISREG(disk.mode_of(self._marker(path)))

    def made(self) -> Iterator[str]:
        """What the job made, and is still there."""
        for marker in disk.tree(self._made):
            folder, is_marker, name = marker.removeprefix(self._made).rpartition(f"{_MARKERS}/")
            if is_marker and disk.mode_of(path := f"{folder}/{name}"):
                yield path

    def claim(self, path: str) -> bool:
        """Whether the job may really change or make `path`. If so, notes that it does."""
        exists = disk.mode_of(path)
        if self.is_exempt(path) or self._is_made(path):
            return True
        if not exists:
            for whole in wholes(path):
                if not (self._is_made(whole) or disk.is_within(whole, self._allowed)):
                    return False
            if os.path.isdir(os.path.dirname(path)):
                os.makedirs(os.path.dirname(self._marker(path)), exist_ok=True)
                os.close(os.open(self._marker(path), os.O_WRONLY | os.O_CREAT))
            return True
        if is_allowed := disk.is_within(path, self._allowed):
            self._state.add("changed", path)
        return is_allowed

    def _release(self, path: str) -> None:
        """The job removed `path`, and the next file of that name may be somebody else's."""
        # Other processes of the job race for a lock file.
        if not path.endswith(".lock"):
            with contextlib.suppress(OSError):
                os.unlink(self._marker(path))

    def _is_real(self, place: Place) -> bool:
        return place.actual == place.path and self.claim(place.path)

    def _is_own(self, place: Place) -> bool:
        """Real, and not the user's."""
        path = place.path
        return place.actual == path and (self._is_made(path) or self.is_exempt(path))

    def room(self, place: Place) -> str:
        """The path in the shadow that answers for `place`, emptied."""
        folder = self.locate(os.path.dirname(place.path))
        if not stat.S_ISDIR(folder.mode):
            raise disk.error(errno.ENOTDIR if folder.mode else errno.ENOENT, place.path)
        os.makedirs(self._shadow + folder.path.rstrip("/"), exist_ok=True)
        disk.remove_tree(self._shadow + place.path)
        return self._shadow + place.path

    def to_create(self, place: Place) -> str:
        """Where to make a file, link or folder. If there is one already, making it there fails."""
        return place.actual if place.mode or self._is_real(place) else self.room(place)

    def to_write(self, place: Place, *, keeps_content: bool, creates: bool = True) -> str:
        shadow = self._shadow + place.path
        if not place.mode:
            return self.to_create(place) if creates else place.actual
        if place.actual == shadow or not stat.S_ISREG(place.mode) or self._is_real(place):
            return place.actual
        if not os.access(place.actual, os.W_OK):
            raise disk.error(errno.EACCES, place.path)
        if place.actual != place.path:
            self.room(place)
        os.makedirs(os.path.dirname(shadow), exist_ok=True)
        with disk.name_beside(self._shadow) as draft, contextlib.suppress(FileExistsError):
            if keeps_content:
                disk.copy(place.actual, draft)
            else:
                os.close(os.open(draft, os.O_WRONLY | os.O_CREAT, stat.S_IMODE(place.mode)))
            # Of two processes that get here at once, both use the first one's copy.
            os.link(draft, shadow)
        return shadow

    def to_describe(self, place: Place) -> str | None:
        """Where to change a mode, an owner or a time. None if it is not worth a copy."""
        if not place.mode or place.actual == self._shadow + place.path or self._is_real(place):
            return place.actual
        is_small = stat.S_ISREG(place.mode) and os.path.getsize(place.actual) < disk.LARGE_BYTES
        if is_small and os.access(place.actual, os.R_OK | os.W_OK):
            return self.to_write(place, keeps_content=True)
        return None

    def make_folder(self, place: Place, mode: int = 0o777) -> None:
        if place.actual == self._nothing and disk.is_folder(place.path):
            # An older folder comes back, without what it held.
            os.mkdir(shadow := self.room(place))
            for name in os.listdir(place.path):
                os.mkfifo(f"{shadow}/{name}")
        else:
            os.mkdir(self.to_create(place), mode)

    def remove(self, place: Place, *, folder: bool) -> None:
        if stat.S_ISDIR(os.lstat(place.actual).st_mode) != folder:
            raise disk.error(errno.ENOTDIR if folder else errno.EISDIR, place.path)
        if folder and self.entries(place):
            raise disk.error(errno.ENOTEMPTY, place.path)
        # A folder that looks empty may still hold somebody else's files.
        if self._is_real(place) and not (folder and disk.names_in(place.path)):
            (os.rmdir if folder else os.unlink)(place.path)
            disk.remove_tree(self._shadow + place.path)
            self._release(place.path)
        else:
            self._hide(place)

    def _hide(self, place: Place) -> None:
        shadow = self.room(place)
        parent = self.locate(os.path.dirname(place.path))
        if parent.actual == parent.path and disk.mode_of(place.path):
            os.mkfifo(shadow)

    def link(self, source: Place, target: Place) -> None:
        os.lstat(source.actual)
        if target.mode:
            raise disk.error(errno.EEXIST, target.path)
        if self._is_own(source) and self._is_real(target):
            os.link(source.actual, target.actual, follow_symlinks=False)
        else:
            self._share(source, self.room(target))

    def _share(self, source: Place, shadow: str) -> None:
        if source.actual.startswith(self._shadow):
            os.link(source.actual, shadow, follow_symlinks=False)
        elif self._is_own(source):
            disk.copy(source.actual, shadow)
        else:
            os.symlink(_ALIAS + source.actual, shadow)

    def move(self, source: Place, target: Place) -> None:
        is_folder = stat.S_ISDIR(os.lstat(source.actual).st_mode)
        if source.path == target.path:
            return
        if target.mode and stat.S_ISDIR(target.mode) != is_folder:
            raise disk.error(errno.ENOTDIR if is_folder else errno.EISDIR, target.path)
        if is_folder and target.mode and self.entries(target):
            raise disk.error(errno.ENOTEMPTY, target.path)
        if disk.is_within(target.path, [source.path]):
            raise disk.error(errno.EINVAL, target.path)
        is_plain = not any(disk.mode_of(self._shadow + each.path) for each in (source, target))
        if is_plain and self._is_real(source) and self._is_real(target):
            os.rename(source.path, target.path)
            self._release(source.path)
            if is_folder and disk.mode_of(self._made + source.path):
                disk.remove_tree(markers := self._made + target.path)
                os.makedirs(os.path.dirname(markers), exist_ok=True)
                os.rename(self._made + source.path, markers)
        elif is_folder:
            if not target.mode:
                self.make_folder(target, stat.S_IMODE(source.mode))
            target = self.locate(target.path)
            for entry in self.entries(source):
                self.move(entry, self._child(target, os.path.basename(entry.path)))
            self.remove(source, folder=True)
        else:
            if target.mode and self._is_made(target.path):
                self.remove(target, folder=False)
            if self._is_own(source):
                disk.move(source.path, self.room(target))
                self._release(source.path)
            else:
                self._share(source, self.room(target))
                self._hide(source)
