"""Times one Llama-3-8B training step beside FakeTensorMode, alone and with MemTracker.

bf16, 2,048 tokens, AdamW with foreach=False. Each contender has a process of its own, runs two
steps to warm up, and gives the median of those that follow.
"""

import argparse
import contextlib
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import pages
import torch
import transformers

import dryrun

LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "use_cache": False,
}
TIMED_STEPS = {"dryrun": 60, "dryrun-jit": 60, "fake": 5, "memtracker": 2}
LABELS = {
    "dryrun": "dryrun",
    "dryrun-jit": "dryrun, recording compilations",
    "fake": "FakeTensorMode",
    "memtracker": "FakeTensorMode with MemTracker",
}


def build(device: str) -> tuple[Any, Any, Callable[[], None]]:
    with torch.device(device):
        config = transformers.LlamaConfig(**LLAMA_3_8B)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        tokens = torch.randint(config.vocab_size, (1, 2048))
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)

    def step() -> None:
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, optimizer, step


@contextlib.contextmanager
def contender(name: str) -> Iterator[Callable[[], None]]:
    if name.startswith("dryrun"):
        with dryrun.simulate("910b3"):
            torch.npu.set_compile_mode(jit_compile=name == "dryrun-jit")
            yield build("npu")[2]
        return
    with torch._subclasses.FakeTensorMode():
        model, optimizer, step = build("cpu")
        if name == "fake":
            yield step
            return
        from torch.distributed._tools.mem_tracker import MemTracker

        tracker = MemTracker()
        tracker.track_external(model, optimizer)

        def tracked_step() -> None:
            step()
            tracker.reset_mod_stats()

        with tracker:
            yield tracked_step


def seconds_per_step(name: str) -> float:
    times = []
    with contender(name) as step:
        for _ in range(2 + TIMED_STEPS[name]):
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
    return statistics.median(times[2:])


def host_memory() -> None:
    def peak_mib() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    imported = peak_mib()
    peaks = []
    with dryrun.simulate("910b3") as run:
        run.simulator.start_trace(str(run.scratch / "events"))
        step = build("npu")[2]
        for steps in (100, 900):
            for _ in range(steps):
                step()
            peaks.append(peak_mib())
    cells = f"{peaks[0] - imported:.0f} MiB", f"{peaks[1] / peaks[0] - 1:.1%}"
    pages.write_row("performance", "step memory", "dryrun", *cells)


def compare() -> None:
    seconds = {}
    for name, label in LABELS.items():
        command = [sys.executable, __file__, name]
        seconds[name] = float(subprocess.run(command, capture_output=True, check=True).stdout)
        ratio = seconds[name] / seconds["dryrun"]
        pages.write_row("performance", "step", label, f"{seconds[name]:.3g}", f"{ratio:.3g}")
    host_memory()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", choices=TIMED_STEPS)
    only = parser.parse_args().only
    print(seconds_per_step(only)) if only else compare()
