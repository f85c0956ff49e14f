"""Compares the simulator's dynamic pool with MindSpore's own, counter by counter.

Both get the same random requests on a card with 8 GiB free, and are compared after each. A case
ends early if MindSpore's pool runs out of memory. The exit status is 1 on any difference.
"""

import argparse
import gc
import multiprocessing
import os
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

import dryrun
from dryrun.mindspore import attach as patch
from dryrun.mindspore.cann import cann

GIB = 2**30
# MS_ALLOC_CONF, set_memory's arguments, and the bits of the largest request.
CASES = [
    ("enable_vmm:True", (), 31),
    ("enable_vmm:True,enable_small_pool:True,vmm_align_size:6MB", (), 31),
    ("enable_vmm:False", (), 28),
    ("enable_vmm:False,enable_small_pool:True", ("1GB", "0.25GB"), 28),
]


def counters(stats: dict[str, Any]) -> dict[str, Any]:
    return {
        name: sorted(tuple(sorted(block.items())) for block in value["blocks_info"].values())
        if isinstance(value, dict)
        else value
        for name, value in stats.items()
    }


def compare(conf: str, sizes: tuple[str, ...], bits: int, requests: int) -> None:
    import mindspore as ms
    from mindspore import _c_expression as own

    # A patched function would make this compare the simulator with itself.
    assert not hasattr(own._memory_stats, "__wrapped__")
    os.environ["MS_ALLOC_CONF"] = conf
    if sizes:
        ms.runtime.set_memory(*sizes)
    streams = [ms.runtime.current_stream(), ms.runtime.Stream()]
    draw = random.Random(1)
    live: list[Any] = []

    def request() -> None:
        kind, size = draw.random(), draw.randrange(1, 2 ** draw.randint(10, bits))
        if kind < 0.005:
            own._empty_cache("Ascend")
            ms.runtime.empty_cache()
        elif live and (kind < 0.45 or ms.runtime.memory_allocated() + size > 7 * GIB):
            live.pop(draw.randrange(len(live)))
        elif kind < 0.6:
            live.append(ms.Parameter(ms.common.initializer.initializer("zeros", size, ms.uint8)))
            ms.mint.any(live[-1])
        else:
            with ms.runtime.StreamCtx(streams[kind > 0.9]):
                live.append(ms.mint.zeros(size, dtype=ms.uint8))

    gc.freeze()
    done = 0
    while done < requests:
        try:
            request()
        except RuntimeError as error:
            if cann.out_of_memory or "memory" not in str(error):
                raise
            break
        done += 1
        # A Parameter is in a cycle, and must not be freed between the two readings.
        gc.collect()
        ours, theirs = counters(ms.runtime.memory_stats()), counters(own._memory_stats("Ascend"))
        if ours != theirs:
            sys.exit(f"{conf}: after {done} requests we have {ours}, and MindSpore {theirs}")
    print(f"{conf:<60}{done:>6} requests agree")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=5000)
    requests = parser.parse_args().requests
    # MindSpore's pool gets the settings and the limit that a dry run keeps from it.
    del patch.NATIVE_VARIABLES["MS_ALLOC_CONF"]
    cann.limit_own_pool(8 * GIB)
    os.environ["GLOG_v"] = "3"  # noqa: SIM112
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("card").write_text('base: "910b3" memory: "8.5GiB" runtime_overhead: "0.5GiB"')
        with dryrun.simulate("card", oom="raise"):
            import mindspore  # noqa: F401

            # A process has one pool, and forking saves the import.
            for case in CASES:
                fork = multiprocessing.get_context("fork")
                child = fork.Process(target=compare, args=(*case, requests))
                child.start()
                child.join()
                if child.exitcode != 0:
                    return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
