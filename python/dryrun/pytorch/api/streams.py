"""Streams and events, over PyTorch's device-independent ones."""

from typing import Any

import torch

from dryrun.pytorch import native
from dryrun.pytorch.api import devices
from dryrun.pytorch.api.devices import Device, index_of

__all__ = [
    "Event",
    "ExternalStream",
    "Stream",
    "StreamContext",
    "_set_stream_by_id",
    "current_stream",
    "default_stream",
    "set_stream",
    "stream",
]

# No stream of a card has a larger id.
_STREAM_IDS = 1024
# A transfer replaces torch.Event.
_PlainEvent: Any = torch.Event


class Stream(torch.Stream):
    def __new__(cls, device: Device = None, priority: int = 0, **known: Any) -> Any:
        if "stream_id" in known:
            if not 0 <= known["stream_id"] < _STREAM_IDS or known.get("device_index", 0) < 0:
                raise RuntimeError(f"There is no stream with {known}")
            index_of(known.get("device_index"))
            return super().__new__(cls, **known)
        card = torch.device(native.device_type, index_of(device))
        return super().__new__(cls, card, priority=priority)

    def __init__(self, device: Device = None, priority: int = 0, **_: Any) -> None:
        self.priority = priority

    def record_event(self, event: Any = None) -> Any:
        event = Event() if event is None else event
        event.record(self)
        return event

    def wait_event(self, event: Any) -> None:
        event.wait(self)

    @property
    def npu_stream(self) -> int:
        """The handle that native code would be given."""
        return int(self.stream_id)

    cuda_stream = npu_stream


class ExternalStream(Stream):
    def __new__(cls, stream_ptr: int, device: Device = None) -> Any:
        return _stream_by_id(stream_ptr, index_of(device), cls)

    def __init__(self, stream_ptr: int, device: Device = None) -> None:
        super().__init__()


class _AnyEvent(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _PlainEvent)


class Event(_PlainEvent, metaclass=_AnyEvent):
    """Makes plain torch.Event objects, because PyTorch's own methods refuse a subclass."""

    def __new__(
        cls,
        enable_timing: bool = False,
        blocking: bool = False,
        interprocess: bool = False,
        **_: Any,
    ) -> Any:
        return _PlainEvent(native.device_type, enable_timing=enable_timing, blocking=blocking)


def _stream_by_id(stream_id: int, index: int, kind: type[Stream] = Stream) -> Stream:
    device_type = torch.accelerator.current_stream(index).device_type
    found: Stream = Stream.__new__(
        kind, stream_id=stream_id, device_index=index, device_type=device_type
    )
    found.priority = 0
    return found


def current_stream(device: Device = None) -> Stream:
    index = index_of(device)
    return _stream_by_id(torch.accelerator.current_stream(index).stream_id, index)


def default_stream(device: Device = None) -> Stream:
    return _stream_by_id(0, index_of(device))


def set_stream(stream: Any) -> None:
    if stream is not None:
        torch.accelerator.set_stream(stream)


def _set_stream_by_id(stream_id: int, device_index: int, device_type: int) -> None:
    set_stream(_stream_by_id(stream_id, device_index))


class StreamContext:
    """Selects a stream, and its card, for a `with` block. None changes nothing."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream
        self._before: list[tuple[int, Stream]] = []

    def __enter__(self) -> None:
        if self.stream is not None:
            self._before.append((devices.current_device(), current_stream(self.stream.device)))
            set_stream(self.stream)

    def __exit__(self, *_: object) -> None:
        if self.stream is not None:
            index, previous = self._before.pop()
            set_stream(previous)
            devices.set_device(index)


def stream(stream: Any) -> StreamContext:
    return StreamContext(stream)
