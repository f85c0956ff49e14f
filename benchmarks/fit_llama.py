"""Times `dryrun fit` on Llama-3-8B with LoRA over batches 1..512, beside one plain dry run.

It checks each answer by separate runs. The target is 30 s.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pages

SCRIPT = Path(__file__).resolve().parents[1] / "examples/llama_train.py"


def timed(*arguments: object) -> tuple[float, dict]:
    with tempfile.NamedTemporaryFile() as report:
        command = [sys.executable, "-m", "dryrun", arguments[0], "--json", report.name]
        started = time.monotonic()
        subprocess.run([*map(str, [*command, *arguments[1:]])], capture_output=True, check=False)
        return time.monotonic() - started, json.load(report)


for length in (2048, 128):
    job = [SCRIPT, "--lora", "--length", length, "--batch"]
    seconds, found = timed("fit", "--vary", "batch=1..512", *job, "{batch}")
    best = found["best_value"]
    plain_seconds, at_best = timed("run", *job, best)
    if not at_best["fits"] or timed("run", *job, best + 1)[1]["fits"]:
        sys.exit(f"separate runs disagree with the answer, {best}")
    label = f"`fit` for Llama-3-8B with LoRA, {length:,} tokens"
    floor = f"one run; it makes {len(found['searches'][0]['probes'])} probes of batches 1..512"
    ratio = f"{seconds / plain_seconds:.1f}"
    pages.write_row("performance", "waits", label, f"{seconds:.3g}", ratio, floor)
