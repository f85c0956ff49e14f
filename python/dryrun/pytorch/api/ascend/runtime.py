"""The few calls of CANN's runtime that torch_npu hands out. Each returns an error code."""

import ctypes

from dryrun.pytorch.api import streams

__all__ = ["npurt"]

_SUCCESS, _INVALID_PARAMETER = 0, 100000


class _Runtime:
    def __init__(self) -> None:
        self._registered: set[int] = set()

    def npuStreamCreate(self, handle_address: int) -> int:
        if not handle_address:
            return _INVALID_PARAMETER
        ctypes.c_void_p.from_address(handle_address).value = streams.Stream().npu_stream
        return _SUCCESS

    def npuStreamDestroy(self, handle: int) -> int:
        return _SUCCESS if handle else _INVALID_PARAMETER

    def npuHostRegister(self, address: int, size: int, flags: int) -> int:
        """Pinned host memory is not counted, so only the arguments are checked."""
        if not address or size <= 0:
            return _INVALID_PARAMETER
        self._registered.add(address)
        return _SUCCESS

    def npuHostUnregister(self, address: int) -> int:
        if address not in self._registered:
            return _INVALID_PARAMETER
        self._registered.remove(address)
        return _SUCCESS


_RUNTIME = _Runtime()


def npurt() -> _Runtime:
    return _RUNTIME
