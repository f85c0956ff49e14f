"""Puts several ranks' kernel traces into one file. Their clocks already agree."""

import itertools
import re
from collections.abc import Mapping
from pathlib import Path

# About 400 MB, which Perfetto still opens.
_MOST_EVENTS = 2_400_000
# Above any card's index.
_PROCESSES_PER_RANK = 100
_PROCESS = re.compile(rb'"pid":(\d+)')
_CARD_NAME = b'"name":"process_name","args":{"name":"'


def merge(traces: Mapping[str, Path], target: Path) -> bool:
    """`traces` are by label, and have one event on each line. Returns whether all had room."""
    is_whole = True
    with target.open("wb") as merged:
        separator = b'{"traceEvents": [\n'
        for index, (label, path) in enumerate(traces.items()):
            with path.open("rb") as lines:
                for line in itertools.islice(lines, _MOST_EVENTS // len(traces)):
                    event = line.rstrip(b",\n")
                    # A process that was killed may have left half a line.
                    if not (found := _PROCESS.search(event)) or not event.endswith(b"}}"):
                        continue
                    process = b"%d" % (int(found[1]) + index * _PROCESSES_PER_RANK)
                    event = event[: found.start(1)] + process + event[found.end(1) :]
                    named = event.replace(_CARD_NAME, _CARD_NAME + f"{label}, ".encode())
                    merged.write(separator + named)
                    separator = b",\n"
                is_whole &= not lines.read(1)
        merged.write(b"\n]}\n" if separator == b",\n" else separator + b"]}\n")
    return is_whole
