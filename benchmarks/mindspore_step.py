"""Time, host memory and peaks of dry runs of examples/train_ms.py, beside MindSpore's own dry run.

MindSpore's own (MS_SIMULATION_LEVEL=1) needs CANN's libraries to be there, so it is given ours; it
replaces their functions with its own. It counts no workspaces and turns VMM off, so the run that is
compared with it does the same. It fills every parameter on the host, so that model is small.
"""

import argparse
import importlib.util
import json
import os
import re
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pages

EXAMPLE = str(Path(__file__).parents[1] / "examples/train_ms.py")
SMALL = ["--layers=4", "--vocabulary=8000"]
LARGE = {"7B": [], "65B": ["--layers=80", "--width=8192", "--hidden=22016"]}
NO_WORKSPACES = 'base: "910b3" copies_strided_inputs: false workspace { operator_name: "*" }'
MIB = 2**20


def run_mindspores_own() -> None:
    from dryrun.mindspore import cann_library as library

    spec = importlib.util.find_spec("mindspore")
    assert spec is not None and spec.origin is not None
    library.load(Path(spec.origin).parent)
    os.environ["MS_SIMULATION_LEVEL"] = "1"
    sys.argv = [EXAMPLE, *SMALL]
    runpy.run_path(EXAMPLE, run_name="__main__")


def measure(*arguments: str, **variables: str) -> tuple[float, int, str]:
    """Returns the seconds, the most MiB resident and the log of a new Python process."""
    began = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, *arguments]
        child = subprocess.Popen(command, env=os.environ | variables, stdout=log, stderr=log)
        _, status, usage = os.wait4(child.pid, 0)
        log.seek(0)
        text = log.read()
    if os.waitstatus_to_exitcode(status) not in (0, 3):
        sys.exit(text)
    return time.perf_counter() - began, usage.ru_maxrss // 1024, text


def dry_run(device: str, model: list[str], **variables: str) -> tuple[float, int, list[int]]:
    command = ["-m", "dryrun", "run", "--device", device, "--json", "report.json", EXAMPLE]
    seconds, resident, _ = measure(*command, *model, **variables)
    pool = json.loads(Path("report.json").read_text())["ranks"][0]["dynamic_pool"]
    peaks = [int(pool[f"peak_{kind}_fragments_bytes"]) // MIB for kind in ("without", "with")]
    return seconds, resident, peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--own", action="store_true", help=argparse.SUPPRESS)
    if parser.parse_args().own:
        run_mindspores_own()
        return
    script = str(Path(__file__).resolve())
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("bare").write_text(NO_WORKSPACES)
        rows = {}
        seconds, resident, log = measure(script, "--own")
        peaks = list(map(int, re.findall(r"fragments\): (\d+)M", log)))
        rows["0.9B | MindSpore's own"] = seconds, resident, peaks
        rows["0.9B | `dryrun`"] = dry_run("bare", SMALL, MS_ALLOC_CONF="enable_vmm:False")
        for name, model in LARGE.items():
            rows[f"{name} | `dryrun`"] = dry_run("910b3", model)
    for name, (taken, resident, peaks) in rows.items():
        sizes = (f"{size:,} MiB" for size in (resident, *peaks))
        times = f"{taken:.1f}", f"{taken / seconds:.2f}"
        pages.write_row("performance", "mindspore", name, *times, *sizes)


if __name__ == "__main__":
    main()
