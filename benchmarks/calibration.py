"""What `dryrun calibrate` changes in the dry runs of three Ascend profiles' rebuilt programs.

An overlay from the other pipeline stage is a check. One from the same profile only shows how much
of a recording an overlay can hold.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pages
import profile_requests
from profile_requests import PROFILES, REBUILT

from dryrun.recordings import folder

OTHER = {"llm-rank0": "llm-rank2", "llm-rank2": "llm-rank0"}


def row(name: str, source: str, overlays: list[Path]) -> str:
    recording = folder.read(PROFILES / name)
    began = time.process_time()
    step = profile_requests.last_step(REBUILT[name], overlays)
    print(f"{name}, {source}: {time.process_time() - began:.2f} s of CPU", file=sys.stderr)
    kinds = (profile_requests.READ, profile_requests.FITTED)
    hits = [
        hit for _, kind, hit in profile_requests.compare(recording, step).blocks if kind in kinds
    ]
    measured = sum(kernel.seconds for kernel in recording.kernels)
    return (
        f"| {name} | {source} | {sum(hits)} of {len(hits)} | {1e3 * measured:.1f} "
        f"| {1e3 * step.seconds:.1f} | {step.seconds / measured - 1:+.1%} |"
    )


def main() -> None:
    if not PROFILES.is_dir():
        sys.exit(f"the profiles are missing: {PROFILES}")
    lines = [
        "| Recording | Overlay from | Exact workspaces | Measured, ms | Dry run, ms | Error |",
        "|---|---|--:|--:|--:|--:|",
    ]
    with tempfile.TemporaryDirectory() as scratch:
        for name in REBUILT:
            command = ["calibrate", str(PROFILES / name), "--output", str(Path(scratch, name))]
            command += ["--device", REBUILT[name].device]
            subprocess.run([sys.executable, "-m", "dryrun", *command], check=True)
        for name in REBUILT:
            lines.append(row(name, "none", []))
            for source in filter(None, (OTHER.get(name), name)):
                lines.append(row(name, source, [Path(scratch, source)]))
    pages.write_table("accuracy", "calibration", "\n".join(lines))


if __name__ == "__main__":
    main()
