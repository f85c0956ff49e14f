"""Decides which of a job's new files are checkpoints, or belong to one."""

import contextlib
import itertools
import os
import re
import stat
import tarfile
import zipfile
from collections.abc import Collection, Generator, Mapping

from dryrun.files import disk

_WEIGHTS = re.compile(r"\.(pt|pt2|ckpt|safetensors|distcp|gguf|mindir)$|(^|/)data\.pkl$")
_LEGACY_PYTORCH = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"
# Weights in these were downloaded, and are real, unless a saver wrote them.
DOWNLOADS = re.compile(r"/(models|datasets)--[^/]+/|/hub/checkpoints/|/\.cache/modelscope/")
_CHECKPOINT_FOLDER = re.compile(
    r"(tmp[-_.]|global[-_]?)?"
    r"(((checkpoint|ckpt|step|epoch|iter|iteration|snapshot)[-_=.]?)+(\d+|best|last|final)[-_]?)+"
    r"(\.\w+)?",
    re.I,
)
_STATE_WORDS = re.compile(
    r"(?<![a-z])(latest|last|best|newest|current|resume|checkpoints?|ckpt|state|meta|metadata)"
    r"(?![a-z])",
    re.I,
)
_RESULT = re.compile(
    r"(?<![a-z])(logs?|logging|metrics?|results?|loss|losses|history|events|eval|predictions?)"
    r"(?![a-z])|\.(out|err|csv|tsv|jsonl|png|jpg|svg|pdf|html)$",
    re.I,
)
_LARGEST_POINTER = 4096
# How far into an archive the search goes.
_MOST_MEMBERS, _MOST_UNPACKED = 1000, 2**28


def find(new: Mapping[str, str], replaced: Mapping[str, str], saved: Collection[str]) -> set[str]:
    """The paths among `new` that must not stay.

    `new` and `replaced` give for each path the place that now holds its content. `saved` is what
    savers were seen to write, and may since have been renamed or removed.
    """
    weights = {path for path, at in {**replaced, **new}.items() if _holds_weights(path, at)}
    seeds = weights | {at for at in saved if not DOWNLOADS.search(at)}
    if seeds:
        binaries = {os.path.basename(at) for at in seeds if at.endswith((".bin", ".pth"))}
        seeds |= {path for path in new.keys() - seeds if _packs_weights(path, new[path], binaries)}
    # In a download cache, what a saver wrote goes without its neighbours, which are real.
    gone = {_stem(at) for at in saved if at not in new and at not in replaced}
    cached = {at for at in new if DOWNLOADS.search(at) and not disk.is_folder(new[at])}
    cached = cached.intersection(saved) | {at for at in cached if _stem(at) in gone}
    whole = {
        folder
        for path in seeds
        for folder in disk.ancestors(path)
        if folder in new and is_checkpoint_folder(folder)
    }
    homes = {os.path.dirname(path) for path in seeds}
    # For each folder in which a pointer may lie, the names by which it would point.
    names: dict[str, set[str]] = {}
    for path in seeds | whole:
        for folder in list(disk.ancestors(path))[:3]:
            names.setdefault(folder, set()).add(os.path.basename(path))

    def belongs(path: str) -> bool:
        folder, name = os.path.split(path)
        if path in seeds or not whole.isdisjoint((path, *disk.ancestors(path))):
            return True
        if folder not in names or disk.is_folder(new[path]) or _RESULT.search(name):
            return False
        if folder in homes and folder in new:
            return True
        stems = {each.partition(".")[0] for each in names[folder]} if folder in homes else ()
        is_state = name.partition(".")[0] in stems or _STATE_WORDS.search(name)
        return bool(is_state) or _mentions(new[path], names[folder])

    found = cached.union(filter(belongs, new))
    doomed = found | seeds | homes.intersection(new)
    links = {
        path: os.path.normpath(os.path.join(os.path.dirname(path), os.readlink(at)))
        for path, at in new.items()
        if os.path.islink(at)
    }
    while pointers := {path for path in links.keys() - found if links[path] in doomed}:
        found |= pointers
        doomed |= pointers
    return found


def is_checkpoint_folder(path: str) -> bool:
    return bool(_CHECKPOINT_FOLDER.fullmatch(os.path.basename(path)))


def _stem(path: str) -> tuple[str, str]:
    """What a temporary file shares with its final name."""
    return os.path.dirname(path), os.path.basename(path).partition(".")[0]


def _holds_weights(path: str, content: str) -> bool:
    if not stat.S_ISREG(disk.mode_of(content)) or DOWNLOADS.search(path):
        return False
    if _WEIGHTS.search(path):
        return True
    try:
        with open(content, "rb") as file:
            head = file.read(4096)
        if head.startswith(b"PK\x03\x04"):
            with zipfile.ZipFile(content) as archive:
                return any(map(_WEIGHTS.search, archive.namelist()))
    except zipfile.BadZipFile:
        # The job was killed as it wrote.
        pass
    except OSError:
        return False
    return _starts_as_weights(head)


def _starts_as_weights(head: bytes) -> bool:
    if head.startswith(b"PK\x03\x04"):
        return b"/data.pkl" in head[:512]
    is_safetensors = head[4:10] == b'\0\0\0\0{"' and (
        b'"data_offsets"' in head or b'"__metadata__"' in head
    )
    return is_safetensors or (head.startswith(b"\x80") and _LEGACY_PYTORCH in head[:32])


def _packs_weights(path: str, content: str, names: set[str]) -> bool:
    if stat.S_ISREG(disk.mode_of(content)) and not DOWNLOADS.search(path):
        # Each decompressor has errors of its own for a file that is damaged or no archive.
        with contextlib.suppress(Exception), contextlib.closing(_members(content)) as members:
            return any(
                _WEIGHTS.search(name) or os.path.basename(name) in names or _starts_as_weights(head)
                for name, head in itertools.islice(members, _MOST_MEMBERS)
            )
    return False


def _members(content: str) -> Generator[tuple[str, bytes], None, None]:
    """The name and first bytes of each file in a zip or tar archive."""
    if zipfile.is_zipfile(content):
        with zipfile.ZipFile(content) as zipped:
            for name in zipped.namelist():
                with zipped.open(name) as file:
                    yield name, file.read(4096)
        return
    with tarfile.open(content) as tar:
        for member in tar:
            if member.isfile() and (packed := tar.extractfile(member)):
                yield member.name, packed.read(4096)
            if member.offset + member.size > _MOST_UNPACKED:
                return


def _mentions(content: str, names: set[str]) -> bool:
    if not stat.S_ISREG(disk.mode_of(content)) or os.path.getsize(content) > _LARGEST_POINTER:
        return False
    try:
        with open(content, errors="replace") as file:
            return not names.isdisjoint(re.findall(r"[\w.=+-]+", file.read()))
    except OSError:
        return False
