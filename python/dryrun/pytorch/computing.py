"""--compute: switches the device's real values on and off."""

import functools

from dryrun import runs
from dryrun.pytorch import native

# Most CPUs' 16-bit kernels for these are many times slower than their float32 ones.
_SLOW_IN_16_BITS = "addbmm addmm baddbmm bmm convolution convolution_backward matmul mm"


def start(run: runs.Run) -> None:
    """The run that `run` is inside gets its own setting back afterwards."""
    run.cleanup.callback(_switch, runs.around(run))
    _switch(run)
    if run.options.compute:
        _install_references()
        run.note(
            "computed_values",
            "Values were computed by CPU kernels. Their rounding and their random draws are the "
            "CPU's, and a card's bits will differ.",
        )


@functools.cache
def _install_references() -> None:
    from dryrun.pytorch.fused.reference import host_calls, registry

    replaced = registry.replaced_cpu_kernels()
    native.module.set_references(host_calls.run, replaced, _SLOW_IN_16_BITS.split())


def _switch(run: runs.Run | None) -> None:
    native.module.set_compute_limit(run.compute_limit if run else 0)
