"""Times `dryrun plan --cards 64` for a dense model and a mixture of experts."""

import subprocess
import sys
import time
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"
OPTIONS = "--cards 64 --length 4096 --global-batch 512"


def seconds(*arguments: object) -> float:
    started = time.monotonic()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return time.monotonic() - started


if __name__ == "__main__":
    floor = seconds("-c", "import torch")
    for name in ("qwen3-30b-a3b", "qwen2.5-72b"):
        spent = seconds("-m", "dryrun", "plan", EXAMPLES / f"{name}.json", *OPTIONS.split())
        print(f"{name}: {spent:.1f} s, {spent / floor:.1f} times `import torch`")
