"""Serves full-size models with the real vLLM, and compares the plan and published times with it.

Usage: run.py [WORD...], for the cases whose names have one. `make serving` calls this.
"""

import json
import re
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import client
import models
import psutil

write_row = runpy.run_path(str(Path(__file__).parents[1] / "pages.py"))["write_row"]
DRYRUN = [sys.executable, "-m", "dryrun"]
# The model, its cards, and further flags.
SERVERS = {
    "8b": ("llama-3-8b", 1, ""),
    "8b-w8a8": ("llama-3-8b-w8a8", 1, ""),
    "70b": ("llama-3-70b", 8, ""),
    "experts": ("qwen3-30b-a3b", 2, "--enable-expert-parallel"),
}
# The last two are from vllm-ascend's manual, with their real milliseconds for each token.
LOADS = {
    "load-200": ("llama-3-8b", 1, "requests=200,input=1024,output=256", None),
    "published-8b": ("qwen3-8b", 1, "requests=10,input=137,output=266", 25.8),
    "published-32b": ("qwen3-32b", 4, "requests=2,concurrency=1,input=666,output=231", 54.1),
}


def serving_in(folder: Path) -> list[Any]:
    return json.loads((folder / "report.json").read_text())["serving"]


def planned(folder: Path, cards: int, load: str) -> Any:
    options = f"--mode serve --cards {cards} --load {load} --json report.json".split()
    options += ["--dtype", "w8a8"] * ("quantization" in (folder / "config.json").read_text())
    subprocess.run([*DRYRUN, "plan", ".", *options], cwd=folder, check=True, capture_output=True)
    return next(each for each in serving_in(folder) if each["cards"] == cards)


def start(folder: Path, options: str, flags: str) -> psutil.Popen:
    command = f"run --json report.json {options} vllm serve . --host 127.0.0.1 {flags}"
    with (folder / "log").open("w") as log:
        return psutil.Popen([*DRYRUN, *command.split()], cwd=folder, stdout=log, stderr=log)


def finish(job: psutil.Popen, folder: Path) -> Any:
    if job.wait():
        sys.exit((folder / "log").read_text())
    return serving_in(folder)[0]


def most_host_bytes(process: psutil.Process) -> int:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * int(found[1]) if (found := re.search(r"VmHWM:\s*(\d+)", status)) else 0


def serve(folder: Path, cards: int, flags: str) -> str:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    job = start(folder, "", f"--port {port} --tensor-parallel-size {cards} {flags}")
    try:
        client.ask(*client.connect(str(port), job))
        host = max(map(most_host_bytes, job.children(True)))
    finally:
        job.send_signal(signal.SIGTERM)
        tokens = int(finish(job, folder)["kv_cache_tokens"])
    error = int(planned(folder, cards, "requests=1,rate=1")["kv_cache_tokens"]) / tokens - 1
    return f"{cards} | {host / 2**30:.2f} | {tokens:,} | {error:+.2%}"


def offer(folder: Path, cards: int, load: str, real: float | None) -> str:
    began = time.monotonic()
    job = start(folder, f"--load {load}", f"--port 0 --tensor-parallel-size {cards}")
    engine, seconds = finish(job, folder)["load"], time.monotonic() - began
    plan = planned(folder, cards, load)["load"]
    parts = [
        f"{1e3 * engine[name]['p50']:,.1f} ({1e3 * plan[name]['p50']:,.1f})"
        for name in ("first_token", "each_later_token")
    ]
    return f"`{load}` | {seconds:.0f} | {' | '.join(parts)} | {real or ''}"


if __name__ == "__main__":
    began = time.monotonic()
    subprocess.run([sys.executable, "-c", "from vllm import LLM"], capture_output=True, check=False)
    print(f"importing vLLM: {time.monotonic() - began:.0f} s", flush=True)
    for table, cases, measure in ("servers", SERVERS, serve), ("loads", LOADS, offer):
        for name, (model, *settings) in cases.items():
            if any(word in name for word in sys.argv[1:] or [""]):
                with tempfile.TemporaryDirectory() as folder:
                    result = measure(models.write(model, Path(folder)), *settings)
                write_row("accuracy", table, name, result)
