"""Converts between the core's Snapshot and the pickles of PyTorch's memory viewer."""

import contextlib
import io
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from dryrun import _core, messages

LARGEST_FILE = 256 * 2**20
# A small pickle can repeat one object any number of times.
_MOST_RECORDS = 5_000_000
_DEEPEST_STACK = 200

_ACTIONS = {name.lower(): number for name, number in messages.TraceEvent.Action.items()}
_ACTIONS_BY_NUMBER = {number: name for name, number in _ACTIONS.items()}
_ACTIONS["free"] = messages.TraceEvent.FREE_COMPLETED


def to_pytorch(serialised: bytes) -> dict[str, Any]:
    snapshot = messages.Snapshot.FromString(serialised)
    frames = {
        stack.id: [{"filename": f.file, "line": f.line, "name": f.function} for f in stack.frames]
        for stack in snapshot.stacks
    }
    devices = [
        record.device for records in (snapshot.segments, snapshot.events) for record in records
    ]
    traces: list[list[dict[str, Any]]] = [[] for _ in range(max(devices, default=0) + 1)]
    for order, event in enumerate(snapshot.events):
        traces[event.device].append(
            {
                "action": _ACTIONS_BY_NUMBER[event.action],
                "device_free" if event.action == event.OOM else "addr": event.address,
                "size": event.size,
                "stream": event.stream,
                "time_us": order,
                "frames": frames[event.stack],
            }
        )
    return {
        "segments": [_segment_to_pytorch(segment, frames) for segment in snapshot.segments],
        "device_traces": traces,
    }


def _segment_to_pytorch(segment: Any, frames: dict[int, Any]) -> dict[str, Any]:
    active = [block for block in segment.blocks if block.state != block.INACTIVE]
    return {
        "device": segment.device,
        "address": segment.address,
        "total_size": segment.size,
        "allocated_size": sum(b.size for b in active if b.state == b.ACTIVE_ALLOCATED),
        "active_size": sum(block.size for block in active),
        "requested_size": sum(block.requested_size for block in active),
        "stream": segment.stream,
        "segment_type": "small" if segment.small else "large",
        "segment_pool_id": (0, segment.pool),
        "is_expandable": segment.expandable,
        "frames": [],
        "blocks": [
            {
                "address": block.address,
                "size": block.size,
                "requested_size": block.requested_size,
                "state": block.State.Name(block.state).lower(),
                "frames": frames[block.stack],
            }
            for block in segment.blocks
        ],
    }


def write(snapshot: dict[str, Any], path: Path) -> None:
    with path.open("wb") as file:
        pickle.dump(snapshot, file)


def read(path: Path) -> tuple[bytes, str]:
    """Returns a serialised Snapshot and its allocator settings. Raises ValueError with one line."""
    try:
        with path.open("rb") as file:
            too_large = path.stat().st_size > LARGEST_FILE
            data = b"" if too_large else file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    if too_large or len(data) > LARGEST_FILE:
        raise ValueError(f"{path} is over the limit of {_core.format_bytes(LARGEST_FILE)}")
    if data and not data.startswith(pickle.PROTO + b"\x04"):
        with contextlib.suppress(ValueError):
            return _core.read_trace(str(path)), ""
    try:
        content = _PlainUnpickler(io.BytesIO(data)).load()
    except _HoldsCodeError as error:
        raise ValueError(f"{path} is not a memory snapshot: it refers to code ({error})") from error
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise ValueError(f"{path} is truncated, or is not a memory snapshot") from error
    try:
        return _Importer().convert(content)
    except KeyError as error:
        raise ValueError(f"{path} is not a memory snapshot: {error} is missing") from error
    except (TypeError, AttributeError, ValueError, OverflowError) as error:
        raise ValueError(
            f"{path} is not a memory snapshot that can be replayed: {error}"
        ) from error


class _HoldsCodeError(Exception):
    pass


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise _HoldsCodeError(ascii(f"{module}.{name}")[:80])


class _Importer:
    def __init__(self) -> None:
        self._snapshot = messages.Snapshot()
        self._records = 0
        self._stack_ids: dict[tuple[str, int], int] = {}

    def convert(self, content: Any) -> tuple[bytes, str]:
        # torch.cuda.memory_snapshot() gives the segments alone.
        if isinstance(content, list):
            content = {"segments": content}
        for segment in self._counted(content["segments"]):
            self._add_segment(segment)
        for device, trace in enumerate(self._counted(content.get("device_traces", []))):
            for event in self._counted(trace):
                self._add_event(device, event)
        settings = content.get("allocator_settings", {})
        text = next((value for key, value in settings.items() if key.endswith("ALLOC_CONF")), "")
        return self._snapshot.SerializeToString(), ascii(text)[1:-1] if isinstance(
            text, str
        ) else ""

    def _counted(self, records: Any) -> Iterator[Any]:
        self._records += len(records)
        if self._records > _MOST_RECORDS:
            raise ValueError(f"it has over {_MOST_RECORDS:,} records")
        return iter(list(records))

    def _add_segment(self, segment: Any) -> None:
        entry = self._snapshot.segments.add(
            device=segment.get("device", 0),
            address=segment["address"],
            size=segment["total_size"],
            stream=segment["stream"],
            small=segment["segment_type"] == "small",
            expandable=segment.get("is_expandable", False),
        )
        address = entry.address
        for block in self._counted(segment["blocks"]):
            entry.blocks.add(
                address=address,
                size=block["size"],
                requested_size=block.get("requested_size", block["size"]),
                state="INACTIVE" if block["state"] == "inactive" else "ACTIVE_ALLOCATED",
            )
            address += block["size"]

    def _add_event(self, device: int, event: Any) -> None:
        if event["action"] not in _ACTIONS:
            return
        entry = self._snapshot.events.add(
            action=_ACTIONS[event["action"]],
            device=device,
            address=event["device_free" if event["action"] == "oom" else "addr"],
            size=event["size"],
            stream=event["stream"],
        )
        if event["action"] in ("alloc", "oom"):
            entry.stack = self._stack_id(event.get("frames", []))

    def _stack_id(self, frames: Any) -> int:
        """Keeps only the frame that a report would name."""
        python = [frame for frame in frames[:_DEEPEST_STACK] if frame["filename"].endswith(".py")]
        if not python:
            return 0
        frame = min(python, key=lambda frame: "-packages/" in frame["filename"])
        key = frame["filename"], frame["line"]
        if key not in self._stack_ids:
            self._stack_ids[key] = len(self._stack_ids) + 1
            stack = self._snapshot.stacks.add(id=self._stack_ids[key])
            stack.frames.add(file=key[0][-1000:], line=key[1])
        return self._stack_ids[key]
