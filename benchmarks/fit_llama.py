"""Times `dryrun fit` on Llama-3-8B with LoRA over batches 1..512, beside one plain dry run.

Usage: python benchmarks/fit_llama.py [--fresh]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPT = Path(__file__).resolve().parents[1] / "examples/llama_train.py"
TARGET_SECONDS = 30


def timed(*arguments: object) -> tuple[float, dict]:
    with tempfile.NamedTemporaryFile() as report:
        command = [sys.executable, "-m", "dryrun", arguments[0], "--json", report.name]
        started = time.monotonic()
        subprocess.run([*map(str, [*command, *arguments[1:]])], capture_output=True, check=False)
        return time.monotonic() - started, json.load(report)


for length in (2048, 128):
    job = [SCRIPT, "--lora", "--length", length, "--batch"]
    before = os.times()
    seconds, found = timed("fit", *sys.argv[1:], "--vary", "batch=1..512", *job, "{batch}")
    cpu_seconds = sum(os.times()[2:4]) - sum(before[2:4])
    best = found["best_value"]
    plain_seconds, at_best = timed("run", *job, best)
    agrees = at_best["fits"] and not timed("run", *job, best + 1)[1]["fits"]
    print(
        f"{length} tokens: batch {best} from {len(found['searches'][0]['probes'])} probes in "
        f"{seconds:.1f} s (target {TARGET_SECONDS}; {cpu_seconds:.1f} s of CPU), "
        f"{seconds / plain_seconds:.1f} times one run; "
        f"separate runs {'agree' if agrees else 'DISAGREE'}"
    )
