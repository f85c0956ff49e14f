"""Time and host memory for three steps of large jobs. The targets are 60 s and 4 GiB."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pages

EXAMPLES = Path(__file__).parents[1] / "examples"
JOBS = {
    "70B, FSDP2 | 64": "llama_fsdp.py --size 70b",
    "70B, FSDP2 | 4096": "llama_fsdp.py --size 70b",
    "405B, FSDP2 | 1024": "llama_fsdp.py --size 405b",
    "70B, ZeRO-3 | 64": "llama_zero.py --size 70b",
    "405B, ZeRO-3 | 1024": "llama_zero.py --size 405b",
    "70B, ZeRO-3 with offload | 64": "llama_zero.py --size 70b --offload all",
}


def measure(name: str, folder: Path) -> None:
    cards = name.split()[-1]
    script, *arguments = JOBS[name].split()
    report, log = folder / "report.json", folder / "log"
    options = ["--cards", cards, "--json", str(report), str(EXAMPLES / script), *arguments]
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", "dryrun", "run", *options], stdout=output, stderr=output
        )
        _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 3):
        sys.exit(log.read_text())
    rank = json.loads(report.read_text())["ranks"][0]
    needs = int(rank["peak_reserved_bytes"]) + int(rank["outside_allocator_bytes"])
    cells = (
        f"{usage.ru_utime + usage.ru_stime:.0f} s",
        f"{usage.ru_maxrss / 2**20:.2f} GiB",
        f"{needs / 2**30:.2f} GiB" if rank["fits"] else "more than it has",
    )
    pages.write_row("performance", "clusters", name, *cells)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name in JOBS:
            if any(word in name for word in sys.argv[1:] or [""]):
                measure(name, Path(folder))


if __name__ == "__main__":
    main()
