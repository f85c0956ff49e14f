"""The base class of torch_npu's and op-plugin's tests, with their tolerances.

Tensors are compared on the host, so a comparison takes none of the card's memory.
"""

import os
import random
import unittest
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch

from torch_npu.testing.common_utils import is_iterable, set_npu_device

_HALVES = (torch.float16, torch.bfloat16)
# Elements that are widened to float64 at a time.
_PIECE = 2**18


def run_tests() -> None:
    unittest.main()


def _on_host(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.detach().cpu()
    return torch.from_numpy(np.array(value))


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _distances(x: torch.Tensor, y: torch.Tensor, allow_inf: bool = True) -> torch.Tensor:
    """0 between two NaNs, and infinite between a NaN and a number."""
    if not any(t.is_floating_point() or t.is_complex() or t.is_quantized for t in (x, y)):
        # float64 cannot tell large integers apart.
        apart = x.to_dense().long() != y.to_dense().long()
        return (_widened(x) - _widened(y)).abs().clamp(min=1) * apart
    x, y = _widened(x), _widened(y)
    same = (x.isnan() & y.isnan()) | ((x == y) & allow_inf)
    return (x - y).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0)


def _unequal_pieces(
    x: torch.Tensor, y: torch.Tensor
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    for pair in zip(x.flatten().split(_PIECE), y.flatten().split(_PIECE), strict=True):
        if not torch.equal(*pair):
            yield pair


def _outliers(x: torch.Tensor, y: torch.Tensor, tolerance: float) -> tuple[int, int, int]:
    """How many elements are off absolutely, how many relatively, and how many beyond excuse."""
    distances, sizes = _distances(x, y), [_widened(t).abs().nan_to_num() for t in (x, y)]
    if x.dtype in (torch.bool, torch.bfloat16):
        limit = 0 if x.dtype == torch.bool else tolerance * (1 + sizes[1])
        return 0, 0, int((distances > limit).sum())
    floor = 6e-8 if x.dtype == torch.float16 else 1e-9
    relative = distances > tolerance * (torch.maximum(*sizes) + floor)
    misplaced = x.isnan() != y.isnan()
    return int((distances > tolerance).sum()), int(relative.sum()), int(misplaced.sum())


class TestCase(unittest.TestCase):
    exact_dtype = False
    maxDiff = None
    npu_device: str
    precision = 1e-5

    @classmethod
    def setUpClass(cls) -> None:
        cls.npu_device = set_npu_device()

    def setUp(self) -> None:
        seed = int(os.environ.get("SEED", "666"))
        random.seed(seed)
        torch.manual_seed(seed)

    def assertRtolEqual(
        self,
        x: Any,
        y: Any,
        prec: float = 1e-4,
        prec16: float = 1e-3,
        auto_trans_dtype: bool = False,
        message: str | None = None,
    ) -> None:
        """All but a share `prec` of the elements are within `prec`, absolutely or relatively.

        Half precision takes `prec16`, and bfloat16 and bool allow no outlier.
        """
        if isinstance(x, Sequence) and isinstance(y, Sequence):
            for pair in zip(x, y, strict=False):
                self.assertRtolEqual(*pair, prec, prec16, auto_trans_dtype, message)
            return
        if isinstance(x, Sequence) and isinstance(y, torch.Tensor):
            x = torch.tensor(x, dtype=y.dtype, device="cpu")
        if isinstance(y, Sequence) and isinstance(x, torch.Tensor):
            y = torch.tensor(y, dtype=x.dtype, device="cpu")
        x, y = _on_host(x), _on_host(y)
        x = x.to(y.dtype) if auto_trans_dtype else x
        self._require(x.shape == y.shape, f"shape error: {x.shape} and {y.shape}", message)
        self._require(x.dtype == y.dtype, f"dtype error: {x.dtype} and {y.dtype}", message)
        tolerance = prec16 if x.dtype in _HALVES else prec
        counts = [_outliers(*pair, tolerance) for pair in _unequal_pieces(x, y)]
        absolute, relative, inexcusable = map(sum, zip((0, 0, 0), *counts, strict=True))
        wrong = inexcusable or min(absolute, relative)
        allowed = 0 if inexcusable else x.numel() * tolerance
        self._require(wrong <= allowed, f"result error: {wrong} of {x.numel()} differ", message)

    def assertEqual(
        self,
        x: Any,
        y: Any,
        prec: Any = None,
        message: str = "",
        allow_inf: bool = False,
        exact_dtype: bool | None = None,
    ) -> None:
        """Numbers and tensors, at any depth, differ by at most `prec`."""
        if isinstance(prec, str):
            prec, message = None, prec
        prec = self.precision if prec is None else prec
        exact_dtype = self.exact_dtype if exact_dtype is None else exact_dtype
        if isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor):
            super().assertEqual((x.shape, x.layout), (y.shape, y.layout), message or None)
            if exact_dtype:
                super().assertEqual(x.dtype, y.dtype, message or None)
            x, y = _on_host(x), _on_host(y)
            distances = _distances(x, y if x.dtype in _HALVES else y.to(x.dtype), allow_inf)
            worst = float(distances.max()) if x.numel() else 0
            self._require(worst <= prec, f"the tensors differ by up to {worst}", message)
        elif isinstance(x, Number | np.bool_) or isinstance(y, Number | np.bool_):
            x, y = (v.item() if isinstance(v, torch.Tensor | np.generic) else v for v in (x, y))
            are_numbers = isinstance(x, Number) and isinstance(y, Number)
            close = (allow_inf and x == y) or (are_numbers and abs(x - y) <= prec)
            self._require(close, f"{x!r} != {y!r}", message)
        elif isinstance(x, Mapping) and isinstance(y, Mapping):
            keys = list if isinstance(x, OrderedDict) and isinstance(y, OrderedDict) else set
            super().assertEqual(keys(x), keys(y), message or None)
            for key in x:
                self.assertEqual(x[key], y[key], prec, message, allow_inf, exact_dtype)
        elif all(is_iterable(v) and not isinstance(v, str | bytes | set) for v in (x, y)):
            super().assertEqual(len(x), len(y), message or None)
            x, y = (_on_host(v) if isinstance(v, torch.Tensor) else v for v in (x, y))
            for pair in zip(x, y, strict=True):
                self.assertEqual(*pair, prec, message, allow_inf, exact_dtype)
        else:
            super().assertEqual(x, y, message or None)

    def assertNotEqual(self, x: Any, y: Any, prec: Any = None, message: str = "") -> None:
        if isinstance(prec, str):
            prec, message = None, prec
        if not (isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor)):
            super().assertNotEqual(x, y, message or None)
        elif x.shape == y.shape:
            apart = _distances(_on_host(x), _on_host(y)) >= (prec or self.precision)
            self._require(bool(apart.any()), "the tensors are equal", message)

    def assertAlmostEqual(  # type: ignore[override]
        self,
        x: Any,
        y: Any,
        places: int | None = None,
        msg: str = "",
        delta: float | None = None,
        allow_inf: bool = False,
    ) -> None:
        self.assertEqual(x, y, 10**-places if places else delta, msg, allow_inf)

    def assertTensorsSlowEqual(self, x: Any, y: Any, prec: Any = None, message: str = "") -> None:
        self.assertEqual(x, y, prec, message, exact_dtype=True)

    def assertExpectedInline(self, actual: str, expect: str, skip: int = 0) -> None:
        self.assertMultiLineEqual(expect, actual)

    def assertObjectIn(self, obj: object, iterable: Any) -> None:
        self._require(any(obj is each for each in iterable), "object not found in iterable", None)

    def _require(self, holds: bool, problem: str, message: str | None) -> None:
        if not holds:
            self.fail(f"{problem}: {message}" if message else problem)
