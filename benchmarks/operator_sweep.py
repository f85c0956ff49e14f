"""Runs PyTorch's OpInfo samples on the virtual card, and compares shapes, dtypes and strides with
the CPU's. An operator passes if all its samples do, forward and backward."""

import argparse
import itertools
import sys
import warnings
from typing import Any

import pages
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree

import dryrun


def describe(result: Any) -> list[Any]:
    """The stride of a dimension of length 1, or of an empty tensor, means nothing."""
    return [
        (
            t.shape,
            t.dtype,
            [s for s, n in zip(t.stride(), t.shape, strict=True) if n > 1 and t.numel()],
        )
        if t.layout == torch.strided
        else (t.shape, t.dtype)
        for t in _pytree.tree_leaves(result)
        if isinstance(t, torch.Tensor)
    ]


def moved(value: Any, device: str) -> Any:
    if isinstance(value, torch.device) or (isinstance(value, str) and value == "cpu"):
        return device
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout != torch.strided:
        return value.to(device)
    storage = torch.empty(0, dtype=value.dtype).set_(value.untyped_storage()).to(device, copy=True)
    view = storage.as_strided(value.shape, value.stride(), value.storage_offset())
    return view.detach().requires_grad_(value.requires_grad)


def call(op: Any, sample: Any, device: str) -> list[Any]:
    first, args, kwargs = _pytree.tree_map(
        lambda value: moved(value, device),
        (sample.input, sample.args, sample.kwargs),
        is_leaf=lambda value: isinstance(value, torch.Size),
    )
    result = op(first, *args, **kwargs)
    described = describe(result)
    leaves = _pytree.tree_leaves(result)
    outputs = [t for t in leaves if isinstance(t, torch.Tensor) and t.requires_grad]
    if outputs:
        torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])
    return described


def first_failure(op: Any, device: str, samples: int) -> str | None:
    """An empty string if it passes, and None if the CPU runs none of its samples."""
    supported = op.supported_dtypes("cpu")
    dtype = next((d for d in (torch.float32, torch.int64, torch.complex64) if d in supported), None)
    if dtype is None:
        return None
    trains = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    outcome = None
    for sample in itertools.islice(op.sample_inputs("cpu", dtype, requires_grad=trains), samples):
        try:
            expected = call(op, sample, "cpu")
        except Exception:
            continue
        try:
            found = call(op, sample, device)
        except Exception as error:
            return f"{type(error).__name__}: {error}".partition("\n")[0][:160]
        if found != expected:
            return f"expected {expected}, got {found}"[:200]
        outcome = ""
    return outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="default: every operator")
    parser.add_argument("--device", default="910b3")
    parser.add_argument("--samples", type=int, default=20, help="at most, for each operator")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    outcomes = []
    with dryrun.simulate(args.device) as run:
        for op in op_db:
            if args.names and op.name not in args.names:
                continue
            outcomes.append(failure := first_failure(op, run.profile.device_type, args.samples))
            if failure:
                print(f"{op.full_name}: {failure}")
    passed, total = outcomes.count(""), len(outcomes) - outcomes.count(None)
    print(f"{passed} of {total} operators agree with the CPU: {passed / total:.1%} (target: 95%)")
    if not sys.argv[1:]:
        left_out = f"{outcomes.count(None)} with no sample that the CPU runs"
        pages.write_rate("operators", "Shapes, dtypes and strides", passed, total, left_out)


if __name__ == "__main__":
    main()
