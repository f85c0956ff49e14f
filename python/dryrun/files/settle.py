"""After a job: leaves on disk the new files that may stay, and says what became of the rest."""

import collections
import contextlib
import dataclasses
import os
import re
import stat

from dryrun.files import checkpoints, disk, kernel, layer
from dryrun.files.state import State

_UNLISTED = re.compile(r"/__pycache__(/|$)|\.lock$|/\.locks/")
# What a killed process leaves of its semaphores and shared tensors.
_SHARED_MEMORY = re.compile(r"/dev/shm/(sem\.|psm_|torch_|__KMP_)")
# A tool's cache. More than a few files in one are listed as the folder.
_TOOL_CACHE = re.compile(r".*?/(\.cache/[^/]+|var/cache/[^/]+|\.ccache)(?=/)")
_FEW = 3


@dataclasses.dataclass
class Outcome:
    left: list[str] = dataclasses.field(default_factory=list)
    changed: list[str] = dataclasses.field(default_factory=list)
    # Pairs of an action and a path.
    diverted: list[tuple[str, str]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class _Changes:
    """Each dictionary gives, for a path, the place that now holds what the job sees there."""

    new: dict[str, str] = dataclasses.field(default_factory=dict)
    replaced: dict[str, str] = dataclasses.field(default_factory=dict)
    removed: list[str] = dataclasses.field(default_factory=list)


def settle(state: State, keep: bool) -> Outcome:
    outcome = (_settle_overlays if state.layers else _settle_python_layer)(state, keep)
    diverted = {entry for entry in outcome.diverted if not _UNLISTED.search(entry[1])}
    caches = collections.Counter(
        (action, match[0]) for action, path in diverted if (match := _TOOL_CACHE.match(path))
    )
    diverted.update(entry for entry, count in caches.items() if count > _FEW)
    return Outcome(
        sorted(path for path in outcome.left if not _UNLISTED.search(path)),
        sorted({path for path in outcome.changed if not _UNLISTED.search(path)}),
        sorted(
            (action, path)
            for action, path in diverted
            if diverted.isdisjoint((action, folder) for folder in disk.ancestors(path))
        ),
    )


def _unwanted(state: State, changes: _Changes, others: set[str], keep: bool) -> set[str]:
    """The new paths that do not stay: `others`, checkpoints, and folders that held only those."""
    new = changes.new
    if not keep:
        return {path for path in new if "/__pycache__" not in path or path in others}
    saved = state.read("checkpoints")
    dropped = others | checkpoints.find(new, changes.replaced, saved)
    dropped.update(state.read("private"), filter(_SHARED_MEMORY.match, new))
    emptied = {at for path in (*dropped, *saved, *changes.replaced) for at in disk.ancestors(path)}
    needed: set[str] = set()
    for path in sorted(new, reverse=True):
        if disk.is_folder(new[path]):
            if path in needed:
                dropped.discard(path)
            elif path in emptied or checkpoints.is_checkpoint_folder(path):
                dropped.add(path)
        if path not in dropped:
            needed.add(os.path.dirname(path))
    return dropped & new.keys()


def _has_changed(path: str, since_ns: int) -> bool:
    try:
        return os.lstat(path).st_ctime_ns >= since_ns
    except OSError:
        return True


def _parts_of_older(changes: _Changes, allowed: list[str], spared: set[str]) -> set[str]:
    """The new paths that would change a database or repository which must stay as it is."""
    return {
        path
        for path in changes.new
        for whole in layer.wholes(path)
        if whole not in changes.new and (whole in spared or not disk.is_within(whole, allowed))
    }


def _settle_python_layer(state: State, keep: bool) -> Outcome:
    """New files are already real, so the unwanted ones are removed."""
    changed, started = set(state.read("changed")), state.started_ns
    changes = _Changes(new={path: path for path in layer.Layer(state).made()})
    outcome = Outcome(changed=[path for path in changed if _has_changed(path, started)])
    shadow, exempt = f"{state.folder}/shadow", state.read("exempt")
    for at in disk.tree(shadow):
        mode, path = disk.mode_of(at), at.removeprefix(shadow)
        if stat.S_ISFIFO(mode):
            changes.removed.append(path)
        elif not stat.S_ISDIR(mode) and disk.signature(at) != disk.signature(path):
            changes.replaced[path] = at
    saved = set(state.read("checkpoints"))
    for path in list(changes.new):
        # One of the user's files may really have been renamed.
        is_older = not disk.is_folder(path) and (disk.signature(path) or (0, 0))[1] < started
        if (is_older and path not in saved) or path in changed or disk.is_within(path, exempt):
            del changes.new[path]
            outcome.left += [path] if is_older and path not in changed else []
    parts = _parts_of_older(changes, state.read("allowed"), set())
    for path in sorted(_unwanted(state, changes, parts, keep), reverse=True):
        with contextlib.suppress(OSError):
            (os.rmdir if disk.is_folder(path) else os.unlink)(path)
            outcome.diverted.append(("write", path))
    outcome.left += [
        path for path in changes.new if disk.mode_of(path) and not disk.is_folder(path)
    ]
    private = set(state.read("private"))
    outcome.diverted += [("write", path) for path in changes.replaced if path not in private]
    outcome.diverted += [("removal", path) for path in changes.removed]
    return outcome


def _settle_overlays(state: State, keep: bool) -> Outcome:
    """Nothing is real yet, so the wanted files are moved into place."""
    changes, outcome = _Changes(), Outcome()
    for folder, upper in state.layers.items():
        _read_overlay(folder, upper, changes, is_new=False, is_opaque=False)
    allowed = state.read("allowed") if keep else []
    spared = _spared_files(changes, allowed, state.started_ns)
    moved, stranded = _moved_files(changes, allowed, spared)
    unwanted = _unwanted(state, changes, moved | _parts_of_older(changes, allowed, spared), keep)
    # An older file that really loses its name must get the new one.
    unwanted -= {at for path in stranded for at in (path, *disk.ancestors(path))}
    private = set(state.read("private"))
    for path in changes.removed:
        if disk.is_within(path, allowed):
            for each in sorted(set(disk.tree(path)) - spared, reverse=True):
                with contextlib.suppress(OSError):
                    (os.rmdir if disk.is_folder(each) else os.unlink)(each)
                    outcome.changed += [] if spared.isdisjoint(disk.ancestors(each)) else [each]
        if disk.mode_of(path):
            outcome.diverted.append(("removal", path))
        else:
            outcome.changed.append(path)
    for path, at in changes.replaced.items():
        is_allowed = disk.is_within(path, allowed) and path not in private
        is_bytecode = "/__pycache__/" in path and not disk.is_folder(path)
        if (is_allowed or is_bytecode) and path not in spared and _make_real(at, path):
            outcome.changed.append(path)
        else:
            outcome.diverted.append(("write", path))
    for path, at in sorted(changes.new.items()):
        if path not in unwanted and not disk.mode_of(path) and _make_real(at, path):
            outcome.left += [] if disk.is_folder(path) else [path]
        elif path not in private and not _SHARED_MEMORY.match(path):
            outcome.diverted.append(("write", path))
    return outcome


def _read_overlay(
    folder: str, upper: str, changes: _Changes, is_new: bool, is_opaque: bool
) -> None:
    os.chmod(upper, stat.S_IMODE(disk.mode_of(upper)) | stat.S_IRWXU)
    names = disk.names_in(upper)
    if is_opaque and not is_new:
        changes.removed += [f"{folder}/{n}" for n in set(disk.names_in(folder)).difference(names)]
    for name in names:
        path, at = os.path.join(folder, name), f"{upper}/{name}"
        mode, real = disk.mode_of(at), 0 if is_new else disk.mode_of(path)
        if path == kernel.REAL_FILES or stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode):
            continue
        if stat.S_ISCHR(mode):
            changes.removed += [path] if real else []
        elif not real:
            changes.new[path] = at
            if stat.S_ISDIR(mode):
                _read_overlay(path, at, changes, is_new=True, is_opaque=False)
        elif stat.S_ISDIR(mode) and stat.S_ISDIR(real):
            hides = is_opaque or "opaque" in _overlay_attributes(at).values()
            _read_overlay(path, at, changes, is_new=False, is_opaque=hides)
        elif (mode, disk.signature(at)) != (real, disk.signature(path)):
            changes.replaced[path] = at


def _spared_files(changes: _Changes, allowed: list[str], started_ns: int) -> set[str]:
    """The real paths that must stay as they are, although the job is allowed to change them."""
    tops = [top for top in (*changes.removed, *changes.replaced) if disk.is_within(top, allowed)]
    real = {path: disk.signature(path) for top in tops for path in disk.tree(top)}
    # Another process wrote these meanwhile.
    found = {path for path in real if _has_changed(path, started_ns)}
    spared: set[str] = set()
    while True:
        spared |= found | {at for path in found for at in disk.ancestors(path) if at in real}
        diverted = {
            disk.signature(each)
            for path, at in changes.replaced.items()
            if path in spared or path not in real
            for each in disk.tree(at)
            if not disk.is_folder(each)
        }
        # These were moved onto a file that stays as it is, and would be nowhere.
        if not (found := {path for path in real.keys() - spared if real[path] in diverted}):
            return spared


def _moved_files(
    changes: _Changes, allowed: list[str], spared: set[str]
) -> tuple[set[str], set[str]]:
    """The new paths that are older files renamed: those that keep their old name, and the rest."""
    displaced = {
        disk.signature(path): disk.is_within(path, allowed) and path not in spared
        for top in (*changes.removed, *changes.replaced)
        for path in disk.tree(top)
        if not disk.is_folder(path)
    }
    moved: set[str] = set()
    stranded: set[str] = set()
    for path, at in changes.new.items():
        marks = set(_overlay_attributes(at).values())
        if os.path.islink(at) and os.readlink(at).startswith(kernel.REAL_FILES):
            moved.add(path)
        elif not disk.is_folder(at) and disk.signature(at) in displaced:
            (stranded if displaced[disk.signature(at)] else moved).add(path)
        elif marks & {"origin", "redirect", "metacopy"}:
            (stranded if any(displaced.values()) else moved).add(path)
    return moved, stranded


def _overlay_attributes(path: str) -> dict[str, str]:
    """By full name, the last word of each mark that overlayfs put on a file."""
    try:
        names = os.listxattr(path, follow_symlinks=False)
    except OSError:
        return {}
    return {name: name.rpartition(".")[2] for name in names if ".overlay." in name}


def _make_real(source: str, path: str) -> bool:
    try:
        if disk.is_folder(source) != disk.is_folder(path) and disk.mode_of(path):
            disk.remove_tree(path)
            if disk.is_folder(source):
                return all(_make_real(at, path + at[len(source) :]) for at in disk.tree(source))
        if disk.is_folder(source):
            os.mkdir(path, stat.S_IMODE(disk.mode_of(source)))
        else:
            marks = _overlay_attributes(source)
            if "metacopy" in marks.values():
                return False
            for name in marks:
                with contextlib.suppress(OSError):
                    os.removexattr(source, name, follow_symlinks=False)
            disk.move(source, path)
    except OSError:
        return False
    return True
