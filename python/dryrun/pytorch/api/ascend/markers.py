"""torch.npu.mstx: marks and ranges for Ascend's profiler, which does not run in a dry run."""

import contextlib
import itertools
import warnings
from typing import Any

from dryrun import runs
from dryrun.pytorch import options

__all__ = ["mstx"]

_range_ids = itertools.count(1)


def _accept(message: object) -> bool:
    runs.current().record_diversion("profiler", "torch_npu.npu.mstx")
    if not (valid := isinstance(message, str) and message != ""):
        warnings.warn(f"Invalid message for mstx: {message!r}", stacklevel=3)
    return valid


def _open_ranges(domain: str) -> list[str]:
    ranges: list[str] = options.settings().setdefault(("mstx", domain), [])
    return ranges


class annotate(contextlib.ContextDecorator):
    def __init__(self, message: str = "", stream: Any = None, domain: str = "default") -> None:
        self.message = message

    def __enter__(self) -> "annotate":
        _accept(self.message or "annotate")
        return self

    def __exit__(self, *_: object) -> None:
        pass


class mstx:
    annotate = mstx_range = annotate

    @staticmethod
    def mark(message: str, stream: Any = None, domain: str = "default") -> None:
        _accept(message)

    @staticmethod
    def range_start(message: str, stream: Any = None, domain: str = "default") -> int:
        return next(_range_ids) if _accept(message) else 0

    @staticmethod
    def range_end(range_id: int, domain: str = "default") -> None:
        if not isinstance(range_id, int):
            warnings.warn("mstx.range_end takes the result of range_start", stacklevel=2)

    @staticmethod
    def range_push(message: str, stream: Any = None, domain: str = "default") -> int:
        """The depth of the new range, from 0."""
        if not _accept(message):
            return -1
        _open_ranges(domain).append(message)
        return len(_open_ranges(domain)) - 1

    @staticmethod
    def range_pop(domain: str = "default") -> int:
        """The depth of the range that ended, or -1 if none was open."""
        ranges = _open_ranges(domain)
        depth = len(ranges) - 1
        del ranges[-1:]
        return depth
