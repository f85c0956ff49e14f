"""Groups a recording's kernels into the operator calls that launched them.

A call is a chain: kernels that gather and convert its inputs, a main kernel or a few different
ones, and kernels that convert the result. Those of one call share the name of its CANN function.
"""

import dataclasses
import functools
import re
from collections.abc import Iterable

from dryrun import _core, messages
from dryrun.recordings.folder import Kernel, Tensor

# These make a dense copy of a view, so their result has the view's shape.
_GATHERS = {"Slice", "StridedSlice", "AsStrided", "BroadcastTo", "Transpose"}
_HELPERS = {*_GATHERS, "Cast", "TransData", "MemSet", "TensorMove", "ViewCopy"}
# Functions and kernels that no record lists.
_OPERATORS = {
    "NonzeroV2": "nonzero",
    "Conv2D": "convolution",
    "FlashAttentionUnpaddingScoreGrad": "npu_fusion_attention_grad",
    "FlashAttentionVarLenScore": "npu_fusion_attention",
    "GroupedMatmul": "npu_grouped_matmul",
    "GroupedMatmulWeightNz": "npu_grouped_matmul",
    "RotaryPositionEmbedding": "npu_rotary_mul",
    "RotaryPositionEmbeddingGrad": "npu_rotary_mul_backward",
}
# Operators that reach the same function.
_ALIKE = {
    "_to_copy": ("_to_copy", "_npu_dtype_cast", "npu_dtype_cast"),
    "copy_": ("copy_", "clone"),
    "npu_grouped_matmul": ("npu_grouped_matmul", "_scaled_grouped_mm"),
    **{
        name: (name, f"{name}_v2", f"{name}_v3")
        for name in ("npu_fusion_attention", "npu_fusion_attention_grad")
    },
    "zero_": ("zero_", "zeros", "zeros_like"),
}


def _function(kernel: Kernel) -> str:
    """Empty for a kernel that was launched by itself, or for a copy made on its behalf."""
    found = re.match(r"aclnn([A-Za-z0-9]+)_", kernel.name)
    return found[1] if found and found[1] != "Contiguous" else ""


@functools.cache
def known_operators() -> frozenset[str]:
    records = messages.Catalogue.FromString(_core.built_in_records()).record
    return frozenset(name for record in records for name in record.name.split())


@functools.cache
def _operator(function: str) -> str:
    plain = re.sub(r"[^A-Za-z0-9]", "", function)
    # A function's later versions serve the same operator, and torch_npu's own begin with npu_.
    names = [plain, re.sub(r"V\d+$", "", plain)]
    derived = [_core.operator_of_cann_function(name) for name in names]
    choices = [*map(_OPERATORS.get, names), *derived, *(f"npu_{name}" for name in derived)]
    known = known_operators()
    found = (
        each for each in choices if each and (each in known or each.removesuffix("_") in known)
    )
    return next(found, derived[0])


@dataclasses.dataclass(eq=False)
class Call:
    kernels: list[Kernel]

    @property
    def main(self) -> list[Kernel]:
        return [kernel for kernel in self.kernels if kernel.type not in _HELPERS]

    @functools.cached_property
    def operators(self) -> tuple[str, ...]:
        """PyTorch's names for it, made only of letters, digits and underscores."""
        kernel = (self.main or self.kernels)[-1]
        operator = _operator(_function(kernel) or kernel.type)
        return _ALIKE.get(operator, (operator,))

    @property
    def is_composite(self) -> bool:
        return bool(_function(self.kernels[-1]))

    @property
    def has_temporaries(self) -> bool:
        """Whether one of its kernels reads what another wrote, which needs a workspace."""
        written = sum(len(kernel.outputs) for kernel in self.kernels)
        return self.is_composite and len(self.results) < written

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    @functools.cached_property
    def operands(self) -> list[tuple[Tensor, bool]]:
        """The tensors that the caller passed, each with whether it was a strided view."""
        # A transpose with a way back is the operator's own.
        transposes_itself = bool(self.main) and self.kernels[-1].type == "Transpose"
        operands: list[tuple[Tensor, bool]] = []
        made: list[Tensor] = []
        for kernel in self.kernels:
            gathers = kernel.type in _GATHERS and not transposes_itself
            for tensor in kernel.inputs[: 1 if kernel.type in _HELPERS else None]:
                if not _take(made, tensor):
                    operands.append((kernel.outputs[0], True) if gathers else (tensor, False))
            made += kernel.outputs
        return operands

    @functools.cached_property
    def results(self) -> list[Tensor]:
        made: list[Tensor] = []
        for kernel in self.kernels:
            for tensor in kernel.inputs:
                _take(made, tensor)
            made += kernel.outputs
        return made

    def continues_with(self, kernel: Kernel) -> bool:
        last = self.kernels[-1]
        if _function(kernel) != _function(last):
            return False
        unread = Call(self.kernels).results
        if kernel.type in _HELPERS and not self.main:
            # These functions have no main kernel, so one that comes again is a new call.
            return _function(kernel) not in ("Cast", "InplaceCopy") or (
                kernel.type != last.type and _reads(kernel, unread)
            )
        if not self.main:
            return True
        if not _function(kernel):
            return (
                kernel.type == "TransData" and last.type != "TransData" and _reads(kernel, unread)
            )
        if kernel.type == "MemSet":
            # It carries the name of the kernel that it clears memory for.
            return all(each.name.split("_")[:2] != kernel.name.split("_")[:2] for each in self.main)
        again = _family(kernel) in map(_family, self.main)
        is_finished = last.type in _HELPERS - {"MemSet"}
        return (
            not again and _reads(kernel, unread) and not (is_finished and kernel.type == last.type)
        )


def _family(kernel: Kernel) -> str:
    return re.sub(r"V\d+$", "", kernel.type)


def _take(made: list[Tensor], wanted: Tensor) -> bool:
    """Removes the tensor if it is there, in any shape: a reshape launches nothing."""
    for tensor in made:
        if (tensor.elements, tensor.dtype) == (wanted.elements, wanted.dtype):
            made.remove(tensor)
            return True
    return False


def _reads(kernel: Kernel, made: list[Tensor]) -> bool:
    return any(tensor in made for tensor in kernel.inputs) or (
        kernel.type not in _HELPERS and any(_take([*made], tensor) for tensor in kernel.inputs)
    )


def group(kernels: Iterable[Kernel]) -> list[Call]:
    calls: list[Call] = []
    for kernel in kernels:
        if calls and calls[-1].continues_with(kernel):
            calls[-1].kernels.append(kernel)
        else:
            calls.append(Call([kernel]))
    return calls
