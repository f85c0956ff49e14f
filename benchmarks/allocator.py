"""Builds and runs allocator.cc, and writes its rates into the manual. Run `make tools` first."""

import json
import os
import subprocess

import pages

WORKLOADS = {"TrainingSteps": "training steps", "RandomFrees": "frees at random"}

bazel = os.environ.get("BAZEL", ".tools/bin/bazel")
command = [bazel, "run", "-c", "opt", "//benchmarks:allocator", "--", "--benchmark_format=json"]
rows: dict[str, list[str]] = {}
for case in json.loads(subprocess.check_output(command, cwd=pages.DOCS.parent))["benchmarks"]:
    workload, segments, _blocks = case["name"].split("/")
    rate = f"{case['items_per_second'] / 1e6:.1f}"
    rows.setdefault(f"{WORKLOADS[workload]} | {segments}", []).append(rate)
for label, rates in rows.items():
    pages.write_row("performance", "allocator", label, *rates)
