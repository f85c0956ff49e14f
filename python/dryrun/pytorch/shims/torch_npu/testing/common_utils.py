"""Inputs that exist on both the host and the card, and conditions for running a test."""

import contextlib
import functools
import os
import re
import unittest
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from dryrun.pytorch import formats, unsimulated
from dryrun.pytorch.api import devices
from dryrun.pytorch.api.ascend import chip

__getattr__ = unsimulated.other_names(__name__)

_Test = Callable[..., Any]
_Pair = tuple[torch.Tensor, torch.Tensor]

check_operators_in_prof = unsimulated.refused(
    f"{__name__}.check_operators_in_prof", "no profiler sees CANN's kernels"
)


def get_npu_device() -> str:
    return f"npu:{os.environ.get('SET_NPU_DEVICE', '0')}"


def set_npu_device() -> str:
    devices.set_device(get_npu_device())
    return get_npu_device()


def is_iterable(obj: Any) -> bool:
    try:
        iter(obj)
    except TypeError:
        return False
    return True


@contextlib.contextmanager
def freeze_rng_state() -> Iterator[None]:
    with torch.random.fork_rng(devices=[], device_type="npu"):
        yield


def _on_both(values: Any, npu_format: int = -1, device: Any = None) -> _Pair:
    on_host = torch.from_numpy(np.asarray(values))
    on_card = on_host.to(device or get_npu_device())
    return on_host, on_card if npu_format == -1 else formats.npu_format_cast(on_card, npu_format)


def create_common_tensor(
    item: Sequence[Any], minValue: float, maxValue: float, device: Any = None
) -> _Pair:
    """`item` is a NumPy dtype, a format or -1, and a shape."""
    dtype, npu_format, shape = item[:3]
    return _on_both(np.random.uniform(minValue, maxValue, shape).astype(dtype), npu_format, device)


def create_dtype_tensor(
    shape: Any,
    dtype: torch.dtype,
    npu_format: int = -1,
    min_value: int = -5,
    max_value: int = 5,
    no_zero: bool = False,
    device: Any = None,
) -> _Pair:
    """Any dtype but float32, float16 and bool gives int32."""
    real = {torch.float32: np.float32, torch.float16: np.float16}.get(dtype)
    if real:
        values = np.random.uniform(min_value, max_value, shape).astype(real)
    elif dtype == torch.bool:
        values = np.random.randint(0, 2, shape).astype(bool)
    else:
        values = np.random.randint(min_value, max_value + 1, shape).astype(np.int32)
    if no_zero:
        values[values == 0] = 1
    return _on_both(values, npu_format if real else -1, device)


def test_2args_broadcast(fn: Callable[..., torch.Tensor]) -> list[list[Any]]:
    """The host's and the card's results, for a second argument that must be broadcast."""
    results = []
    for shapes in (((2, 3, 4, 5), (1, 1, 1)), ((2, 3, 4, 5), (4, 5))):
        first, second = (create_common_tensor((np.float32, -1, shape), 0, 1) for shape in shapes)
        results.append([fn(*pair).cpu().numpy() for pair in zip(first, second, strict=True)])
    return results


# pytest would collect it from each module that imports it.
test_2args_broadcast.__test__ = False  # type: ignore[attr-defined]


def skip_unless(holds: Callable[[], bool], reason: str) -> Callable[[_Test], _Test]:
    """Asks when the test runs, since each test may have a card of its own."""

    def guard(test: _Test) -> _Test:
        @functools.wraps(test)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            if not holds():
                raise unittest.SkipTest(reason)
            return test(*args, **kwargs)

        return guarded

    return guard


def SupportedDevices(supported_devices: Sequence[str]) -> Callable[[_Test], _Test]:
    """Takes families of cards: Ascend910A, Ascend910B, Ascend910_93, Ascend310P or Ascend950."""

    def is_supported() -> bool:
        family = re.match(r"Ascend(950|910_\d\d|\d+[A-Z])", devices.get_device_name())
        return family is not None and family[0] in supported_devices

    return skip_unless(is_supported, f"runs only on {supported_devices}")


def SkipIfNotGteCANNVersion(base_version: str, module: str = "CANN") -> Callable[[_Test], _Test]:
    is_recent = functools.partial(chip._is_gte_cann_version, base_version, module)
    return skip_unless(is_recent, f"needs {module} {base_version} or later")


def SkipIfNoLapack() -> Callable[[_Test], _Test]:
    return skip_unless(lambda: bool(torch._C.has_lapack), "needs LAPACK")
