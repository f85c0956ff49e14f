"""Time and host memory for three steps of large jobs. The targets are 60 s and 4 GiB."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"
JOBS = {
    "70b-fsdp2": (64, "llama_fsdp.py --size 70b"),
    "70b-zero3": (64, "llama_zero.py --size 70b"),
    "405b-fsdp2": (1024, "llama_fsdp.py --size 405b"),
    "405b-zero3": (1024, "llama_zero.py --size 405b"),
    "70b-fsdp2-wide": (4096, "llama_fsdp.py --size 70b"),
    "70b-zero3-offload": (64, "llama_zero.py --size 70b --offload all"),
}


def measure(name: str, folder: Path) -> None:
    cards, command = JOBS[name]
    script, *arguments = command.split()
    report, log = folder / "report.json", folder / "log"
    options = ["--cards", str(cards), "--json", str(report), str(EXAMPLES / script), *arguments]
    started = time.monotonic()
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", "dryrun", "run", *options], stdout=output, stderr=output
        )
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.monotonic() - started
    if os.waitstatus_to_exitcode(status) not in (0, 3):
        sys.exit(log.read_text())
    result = json.loads(report.read_text())
    rank = result["ranks"][0]
    needs = int(rank["peak_reserved_bytes"]) + int(rank["outside_allocator_bytes"])
    print(
        f"{name:<18}{cards:>6}{result['steps']:>7}{seconds:>8.1f}"
        f"{usage.ru_utime + usage.ru_stime:>7.1f}{usage.ru_maxrss / 2**20:>10.2f}"
        f"{needs / 2**30:>10.2f}{int(rank['offloaded_host_bytes']) / 2**30:>15.2f}",
        flush=True,
    )


def main() -> None:
    print("job                cards  steps  wall s  CPU s  host GiB  card GiB  offloaded GiB")
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:] or JOBS:
            measure(name, Path(folder))


if __name__ == "__main__":
    main()
