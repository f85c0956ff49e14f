"""Decides which of a job's new files are checkpoints, or belong to one."""

import os
import re
import stat
import zipfile
from collections.abc import Iterable, Mapping

from dryrun.files import disk

_WEIGHTS = re.compile(r"\.(pt|pt2|ckpt|safetensors|distcp|gguf|mindir)$|(^|/)data\.pkl$")
_LEGACY_PYTORCH = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"
# Weights in these were downloaded, and are real.
_DOWNLOADS = re.compile(r"/(models|datasets)--[^/]+/|/hub/checkpoints/|/\.cache/modelscope/")
_CHECKPOINT_FOLDER = re.compile(
    r"(checkpoint|ckpt|step|epoch|iter|iteration|snapshot)s?[-_=.]?(\d|best|last|final)", re.I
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


def find(new: Mapping[str, str], replaced: Mapping[str, str], saved: Iterable[str]) -> set[str]:
    """The paths among `new` that must not stay.

    `new` and `replaced` give for each path the place that now holds its content. `saved` is what
    savers were seen to write, and may since have been renamed or removed.
    """
    weights = {path for path, at in {**replaced, **new}.items() if _holds_weights(path, at)}
    # A saver may download something, such as a base model's configuration.
    seeds = weights | {at for at in saved if _WEIGHTS.search(at) or not _DOWNLOADS.search(at)}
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

    found = set(filter(belongs, new))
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
    return bool(_CHECKPOINT_FOLDER.search(os.path.basename(path)))


def _holds_weights(path: str, content: str) -> bool:
    if not stat.S_ISREG(disk.mode_of(content)) or _DOWNLOADS.search(path):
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
        return b"/data.pkl" in head[:512]
    except OSError:
        return False
    is_safetensors = head[4:10] == b'\0\0\0\0{"' and (
        b'"data_offsets"' in head or b'"__metadata__"' in head
    )
    return is_safetensors or (head.startswith(b"\x80") and _LEGACY_PYTORCH in head[:32])


def _mentions(content: str, names: set[str]) -> bool:
    if not stat.S_ISREG(disk.mode_of(content)) or os.path.getsize(content) > _LARGEST_POINTER:
        return False
    try:
        with open(content, errors="replace") as file:
            return not names.isdisjoint(re.findall(r"[\w.=+-]+", file.read()))
    except OSError:
        return False
