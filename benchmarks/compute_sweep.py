"""Runs PyTorch's OpInfo samples under --compute, and compares values and gradients with the CPU's.

An operator agrees if all the samples that the card takes do. A guessed value is a disagreement.
"""

import argparse
import collections
import itertools
import sys
import warnings
from typing import Any

import pages
import torch
from operator_sweep import moved
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

import dryrun

AGREES, REFUSED, UNCOMPARABLE = "agrees", "refused by the card", "random or uninitialised"


class DrawWatch(TorchDispatchMode):
    drew = False

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = torch.get_rng_state()
        result = op(*args, **(kwargs or {}))
        self.drew |= not torch.equal(before, torch.get_rng_state())
        return result


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [each for each in _pytree.tree_leaves(value) if isinstance(each, torch.Tensor)]


def values(op: Any, sample: Any, device: str) -> list[Any]:
    """The results, and then the inputs' gradients."""
    first, args, kwargs = given = _pytree.tree_map(
        lambda value: moved(value, device),
        (sample.input, sample.args, sample.kwargs),
        is_leaf=lambda value: isinstance(value, torch.Size),
    )
    results = _pytree.tree_leaves(op(first, *args, **kwargs))
    if outputs := [each for each in tensors_in(results) if each.requires_grad]:
        # Equal weights would give softmax and the norms a gradient of zero.
        weights = [torch.arange(o.numel()).cos().view(o.shape).to(o) for o in outputs]
        torch.autograd.backward(outputs, weights)
        results += [each.grad for each in tensors_in(given) if each.grad is not None]
    return [each.detach().cpu() if isinstance(each, torch.Tensor) else each for each in results]


def compare(op: Any, sample: Any, run: Any) -> str | None:
    """None if the CPU cannot run the sample."""
    try:
        expected = values(op, sample, "cpu")
    except Exception:
        return None
    try:
        found = values(op, sample, run.profile.device_type)
    except Exception as error:
        text = f"{type(error).__name__}: {error}".partition("\n")[0][:160]
        return REFUSED if f" on {run.profile.name}" in str(error) else text
    try:
        torch.testing.assert_close(
            found, expected, rtol=1e-4, atol=1e-4, equal_nan=True, check_dtype=False
        )
    except (AssertionError, TypeError) as error:
        with DrawWatch() as watch:
            values(op, sample, "cpu")
        if watch.drew or op.has_nondeterministic_output:
            return UNCOMPARABLE
        return " ".join(str(error).split())[:160]
    return AGREES


def outcome(op: Any, device: str, count: int) -> str | None:
    supported = op.supported_dtypes("cpu")
    dtype = next((d for d in (torch.float32, torch.int64, torch.complex64) if d in supported), None)
    if dtype is None:
        return None
    trains = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    samples = list(
        itertools.islice(op.sample_inputs("cpu", dtype, requires_grad=trains), 10 * count)
    )
    with dryrun.simulate(device, compute=True) as run:
        # The first samples are often scalars and empty tensors.
        spread = samples[:: max(len(samples) // count, 1)][-count:]
        found = {compare(op, sample, run) for sample in spread} - {None}
    if any(read.guessed for read in run.report.host_reads):
        return "guessed: " + " ".join(note for note in run.report.notes if "guess" in note)[-200:]
    failures = sorted(filter(None, found - {AGREES, REFUSED, UNCOMPARABLE}))
    return next(
        (each for each in (*failures, UNCOMPARABLE, AGREES, REFUSED) if each in found), None
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="default: every operator")
    parser.add_argument("--device", default="910b3")
    parser.add_argument("--samples", type=int, default=5, help="at most, for each operator")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    counts: collections.Counter[str] = collections.Counter()
    with dryrun.simulate(args.device):
        for op in op_db:
            if args.names and op.name not in args.names:
                continue
            if found := outcome(op, args.device, args.samples):
                counts[found if found in (AGREES, REFUSED, UNCOMPARABLE) else "differs"] += 1
                if found != AGREES:
                    print(f"{op.full_name}: {found}", flush=True)
    total = counts[AGREES] + counts["differs"]
    left_out = ", ".join(f"{counts[why]} {why}" for why in (REFUSED, UNCOMPARABLE) if counts[why])
    print(f"{counts[AGREES]} of {total} operators agree (target: 99%); left out: {left_out}")
    if not sys.argv[1:]:
        pages.write_rate("operators", "Values, with `--compute`", counts[AGREES], total, left_out)


if __name__ == "__main__":
    main()
