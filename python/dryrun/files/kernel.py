"""The kernel's copy-on-write view: a mount namespace with an overlay on every writable folder.

A helper process builds the namespace, and the job joins it only once it is whole. So a refusal at
any point leaves the job's process as it was.
"""

import contextlib
import ctypes
import os
import re
import shutil
import socket
import stat
import sys
import tempfile
from collections.abc import Iterator

from dryrun import cache
from dryrun.files import disk
from dryrun.files.state import State

# Where the view shows the real files, read-only, if renaming one would otherwise copy it.
REAL_FILES = "/.dryrun-real"

_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _MOVE, _RECURSIVE, _PRIVATE = 1, 32, 4096, 8192, 16384, 1 << 18
_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE = 442, -100, 0x8000
_CAPABILITY_VERSION = 0x20080522
_SHARED_MEMORY = "/dev/shm"
# Limits on a folder that is rebuilt entry by entry.
_MOST_ENTRIES, _LARGEST_COPIED = 500, 2**20
# For new files that belong on another disk.
_LEAST_ROOM = 2**33

_libc = ctypes.CDLL(None, use_errno=True)


class UnavailableError(Exception):
    """There can be no view here. The message says why."""


def stores(state: State) -> list[str]:
    """The folders that may hold the job's changes."""
    name = os.path.basename(os.path.dirname(state.folder))
    places = (os.path.realpath(cache.folder()), _SHARED_MEMORY)
    return [f"{state.folder}/changes", *(f"{place}/.{name}-changes" for place in places)]


def enter(state: State) -> None:
    """Moves this process, which must have one thread, into a new view."""
    if len(os.listdir("/proc/self/task")) > 1:
        raise UnavailableError("the process already has several threads")
    folder = os.getcwd()
    places = _likely_places()
    ours, theirs = socket.socketpair()
    if (helper := os.fork()) == 0:
        try:
            ours.close()
            _help(state, places, theirs)
        finally:
            os._exit(0)
    theirs.close()
    try:
        answer = ours.recv(4096)
        if has_new_user := answer == b"map":
            _map_ids(helper)
            ours.send(b"mapped")
            answer = ours.recv(4096)
        if answer != b"ready":
            raise UnavailableError(os.fsdecode(answer) or "the attempt to make a view was killed")
        for kind in ("user", "mnt") if has_new_user else ("mnt",):
            with open(f"/proc/{helper}/ns/{kind}", "rb") as namespace:
                _call("setns", namespace.fileno(), 0)
    finally:
        ours.close()
        os.waitpid(helper, 0)
    os.chdir(folder)
    if has_new_user and os.geteuid():
        # The namespace's capabilities would let the program ignore the modes of files.
        _libc.capset((ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)())


def _help(state: State, places: set[str], parent: socket.socket) -> None:
    try:
        foreign: set[str] = set()
        if _libc.unshare(_NEW_MOUNTS):
            foreign = _foreign_folders(places) if os.geteuid() else foreign
            if _libc.unshare(_NEW_USER | _NEW_MOUNTS):
                reason = os.strerror(ctypes.get_errno())
                raise UnavailableError(f"this system refuses user namespaces ({reason})")
            parent.send(b"map")
            parent.recv(16)
        _Builder(state, places, foreign).build()
        parent.send(b"ready")
        parent.recv(1)
    except (OSError, UnavailableError) as error:
        parent.send(os.fsencode(str(error)))


def _map_ids(helper: int) -> None:
    """Root keeps every id. Anyone else may map only their own."""

    def write(name: str, text: str) -> None:
        with open(f"/proc/{helper}/{name}", "w") as file:
            file.write(text)

    for name, own in (("uid_map", os.geteuid()), ("gid_map", os.getegid())):
        with open(f"/proc/self/{name}") as file:
            ranges = [line.split() for line in file]
        try:
            write(name, "".join(f"{first} {first} {count}\n" for first, _, count in ranges))
        except PermissionError:
            write("setgroups", "deny")
            write(name, f"{own} {own} 1")


def _likely_places() -> set[str]:
    """The existing folders that the command line and the environment lead to."""
    words = [".", "~", "/tmp", "/var/tmp", tempfile.gettempdir()]
    words += [word.rpartition("=")[2] for word in sys.argv[1:]]
    words += [value for value in os.environ.values() if value.startswith("/") and ":" not in value]
    paths = {os.path.realpath(os.path.expanduser(word)) for word in words}
    return {next(filter(os.path.isdir, (path, *disk.ancestors(path)))) for path in paths}


def _foreign_folders(places: set[str]) -> set[str]:
    """Those on the way to `places` whose owner or group a user namespace cannot name.

    The kernel will neither copy nor change such a file or folder.
    """

    def is_foreign(path: str) -> bool:
        status = os.lstat(path)
        return (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid())

    def is_public(folder: str) -> bool:
        return bool(disk.mode_of(folder) & stat.S_ISVTX)

    nearby = [] if is_public(".") else map(os.path.abspath, disk.names_in(".")[:_MOST_ENTRIES])
    for path in (*sorted(places), *nearby):
        is_shared = os.access(path, os.W_OK) and not os.path.islink(path) and is_foreign(path)
        if is_shared and not is_public(path):
            raise UnavailableError(f"{path} belongs to another user or group")
    return {
        path for place in places for path in (place, *disk.ancestors(place)) if is_foreign(path)
    }


class _Builder:
    def __init__(self, state: State, places: set[str], foreign: set[str]) -> None:
        self._state, self._places, self._foreign = state, places, foreign
        self._root = f"{state.folder}/root"
        self._mounts = _mount_points()
        self._layers: dict[str, str] = {}
        self._overlays = 0
        self._stores = [store for store in stores(state) if _takes_attribute(store, "user")]
        self._options = "userxattr"
        if trusted := [store for store in stores(state) if _takes_attribute(store, "trusted")]:
            # redirect_dir and metacopy rename without copying, but leave the content out of the
            # upper layer. --allow-writes needs that content, so it turns them off.
            copies = "off" if state.read("allowed") else "on"
            self._stores, self._options = trusted, f"redirect_dir={copies},metacopy={copies}"

    def build(self) -> None:
        _mount("none", "/", _RECURSIVE | _PRIVATE)
        os.mkdir(self._root)
        self._cover("/")
        for path in _bound_sockets():
            with contextlib.suppress(OSError):
                _mount(path, self._root + path, _BIND)
        for path in filter(os.path.isdir, self._state.read("exempt")):
            _mount(path, self._root + path, _BIND)
        if self._options == "userxattr" and not self._state.read("allowed"):
            self._show_real_files()
        os.stat(self._root + os.getcwd())
        self._state.add("layers", *(path for layer in self._layers.items() for path in layer))
        os.chdir(self._root)
        _mount(".", "/", _MOVE)

    def _cover(self, path: str) -> None:
        """Shows `path`, and all that is mounted in it, at the same place under the new root."""
        target = self._root + path
        inside = [
            point for point in self._mounts if point != path and disk.is_within(point, [path])
        ]
        if path in ("/dev", "/proc", "/sys"):
            _mount(path, target, _BIND | _RECURSIVE)
            inside = [_SHARED_MEMORY] if path == "/dev" and disk.is_folder(_SHARED_MEMORY) else []
        elif not disk.is_folder(path) or not os.access(path, os.X_OK) or _is_read_only(path):
            _bind_read_only(path, target)
        else:
            try:
                self._overlay(path, path)
            except OSError as error:
                # In a user namespace a folder with mounts in it cannot be a layer.
                if inside:
                    self._rebuild(path)
                    return
                if self._is_likely_written(path):
                    reason = f"{path} cannot be overlaid ({error.strerror})"
                    raise UnavailableError(reason) from error
                _bind_read_only(path, target)
        for point in inside:
            if not any(folder in inside for folder in disk.ancestors(point)) and disk.mode_of(
                point
            ):
                self._cover(point)

    def _rebuild(self, folder: str) -> None:
        """Overlays a stand-in for `folder`, then mounts each entry that was not copied into it."""
        paths = [os.path.join(folder, name) for name in disk.names_in(folder)]
        if len(paths) > _MOST_ENTRIES:
            raise UnavailableError(f"{folder} holds both a mount and {len(paths)} entries")
        likeness = tempfile.mkdtemp(dir=self._state.folder)
        mounted = []
        for path in paths:
            mode, entry = disk.mode_of(path), f"{likeness}/{os.path.basename(path)}"
            is_small = stat.S_ISREG(mode) and os.path.getsize(path) <= _LARGEST_COPIED
            if stat.S_ISLNK(mode) or (is_small and os.access(path, os.R_OK | os.W_OK)):
                disk.copy(path, entry)
            elif mode:
                (os.mkdir if stat.S_ISDIR(mode) else os.mknod)(entry)
                mounted.append(path)
        try:
            self._overlay(folder, likeness)
        except OSError as error:
            raise UnavailableError(f"this system refuses overlays ({error.strerror})") from error
        for path in mounted:
            self._cover(path)

    def _overlay(self, path: str, lower: str) -> None:
        self._overlays += 1
        layer = f"{self._store_for(path)}/{self._overlays}"
        upper, work = f"{layer}/upper", f"{layer}/work"
        os.makedirs(work)
        # A folder that is in the upper layer from the start needs no copying.
        ways = {at for folder in self._foreign for at in (folder, *disk.ancestors(folder))}
        ready = {at for at in ways if disk.is_within(at, [path]) and lower == path}
        for folder in sorted({path, *ready}):
            _make_like(folder, os.path.normpath(f"{upper}/{os.path.relpath(folder, path)}"))
        # Descriptors, because a comma or a colon in a name would split the options.
        descriptors = [os.open(folder, os.O_PATH) for folder in (lower, upper, work)]
        layers = "lowerdir={},upperdir={},workdir={}".format(
            *(f"/proc/self/fd/{descriptor}" for descriptor in descriptors)
        )
        options = f"{layers},{self._options},index=off"
        try:
            # Without `volatile`, the job's end waits until the whole disk is flushed.
            _mount("overlay", self._root + path, 0, "overlay", f"{options},volatile")
        except OSError:
            _mount("overlay", self._root + path, 0, "overlay", options)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        self._layers[path] = upper

    def _store_for(self, path: str) -> str:
        """One on the same disk, from which a new file is kept by renaming it, or the roomiest."""
        device = os.stat(path).st_dev
        if same := [store for store in self._stores if os.stat(store).st_dev == device]:
            return same[0]
        on_disk = [store for store in self._stores if not store.startswith(_SHARED_MEMORY)]
        if not on_disk:
            raise UnavailableError("the temporary folder's file system cannot hold an overlay")
        store = max(on_disk, key=_room_in)
        if self._is_likely_written(path) and _room_in(store) < min(_room_in(path), _LEAST_ROOM):
            raise UnavailableError(f"the temporary folder has too little room to stand for {path}")
        return store

    def _is_likely_written(self, path: str) -> bool:
        return any(disk.is_within(at, [path]) and os.access(at, os.W_OK) for at in self._places)

    def _show_real_files(self) -> None:
        target = self._root + REAL_FILES
        with contextlib.suppress(OSError):
            os.mkdir(target)
            _mount("/", target, _BIND | _RECURSIVE)
            attributes = (ctypes.c_uint64 * 4)(_READ_ONLY)
            arguments = map(ctypes.c_long, (_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE, 32))
            number, start, flags, size = arguments
            if _libc.syscall(number, start, os.fsencode(target), flags, attributes, size):
                raise UnavailableError("this kernel is older than Linux 5.12")


def _room_in(folder: str) -> int:
    return shutil.disk_usage(folder).free


def _make_like(real: str, folder: str) -> None:
    """Where the owner cannot be the same, the mode gives us the rights that we really have."""
    status = os.stat(real)
    mode = stat.S_IMODE(status.st_mode)
    os.mkdir(folder)
    if os.geteuid() == 0:
        with contextlib.suppress(OSError):
            os.chown(folder, status.st_uid, status.st_gid)
    elif not os.access(real, os.W_OK):
        mode &= ~0o222
    os.chmod(folder, mode)


def _takes_attribute(store: str, namespace: str) -> bool:
    """Whether `store` can be an upper layer. Makes it."""
    try:
        os.makedirs(store, mode=0o700, exist_ok=True)
        os.setxattr(store, f"{namespace}.dryrun", b"")
        device = os.stat(store).st_dev
        kind = _file_systems().get(f"{os.major(device)}:{os.minor(device)}", "btrfs")
        return kind in ("btrfs", "ext2", "ext3", "ext4", "f2fs", "tmpfs", "xfs")
    except OSError:
        return False


def _mount_table() -> list[list[str]]:
    with open("/proc/self/mountinfo", errors="surrogateescape") as file:
        return [line.split(" ") for line in file]


def _file_systems() -> dict[str, str]:
    """By device. Only the subvolumes of btrfs have devices that are not listed."""
    return {fields[2]: fields[fields.index("-") + 1] for fields in _mount_table()}


def _mount_points() -> list[str]:
    escaped = {fields[4] for fields in _mount_table()}
    return sorted(re.sub(r"\\(\d{3})", lambda code: chr(int(code[1], 8)), at) for at in escaped)


def _bound_sockets() -> Iterator[str]:
    """Seen through an overlay, the socket of a service outside the job would lead nowhere."""
    with contextlib.suppress(OSError), open("/proc/net/unix", errors="surrogateescape") as file:
        for path in {line.rstrip("\n").split(None, 7)[-1] for line in file}:
            if path.startswith("/") and stat.S_ISSOCK(disk.mode_of(path)):
                yield os.path.realpath(path)


def _is_read_only(path: str) -> bool:
    return bool(os.statvfs(path).f_flag & os.ST_RDONLY)


def _bind_read_only(path: str, target: str) -> None:
    _mount(path, target, _BIND | _RECURSIVE)
    # A user namespace may not drop these flags.
    kept = os.statvfs(target).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
    _mount("none", target, _REMOUNT | _BIND | _READ_ONLY | kept)


def _mount(source: str, target: str, flags: int, kind: str = "", options: str = "") -> None:
    names = map(os.fsencode, (source, target, kind))
    _call("mount", *names, ctypes.c_ulong(flags), options.encode() or None)


def _call(name: str, *arguments: object) -> None:
    if getattr(_libc, name)(*arguments):
        raise disk.error(ctypes.get_errno(), name)
