"""torchtitan's own Llama-3-8B job on virtual H100s, beside the memory that its authors published.

It needs torchtitan 0.1.0, the oldest release that ships its trainer. The settings are those of its
llama3_8b.toml, with the published local batch of 2. Llama's tokenizer and C4 are replaced by local
files: only the vocabulary's size and the sequence length reach the card.
"""

import base64
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pages

# benchmarks/llama3_h100_202412_torchtitan.md in pytorch/torchtitan, tables 1 and 3.
PUBLISHED_GIB = {8: 82.4, 128: 67.0}
ORDINARY_TOKENS = 128_000
SETTINGS = """
    --model.name llama3 --model.flavor 8B --model.tokenizer_path tokenizer.model
    --training.dataset c4_test --training.dataset_path text --training.seq_len 8192
    --training.local_batch_size 2 --training.steps 10 --lr_scheduler.warmup_steps 2
    --activation_checkpoint.mode selective --activation_checkpoint.selective_ac_option op
"""
# The published cards had 96 GB. On 80 GB the allocator empties its cache to make room.
PROFILE = 'name: "h100-95gib" base: "h100" memory: "95GiB"'


def write_inputs(folder: Path) -> None:
    tokens = (number.to_bytes(1 if number < 256 else 3, "big") for number in range(ORDINARY_TOKENS))
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))
    (folder / "tokenizer.model").write_text("".join(lines))
    (folder / "text").mkdir()
    (folder / "text/train.jsonl").write_text((json.dumps({"text": "dry run " * 2048}) + "\n") * 256)
    (folder / "h100-95gib").write_text(PROFILE)


def measure(folder: Path, device: str, cards: int) -> list[float]:
    options = f"--device {device} --cards {cards} --json report.json -m torchtitan.train"
    command = [sys.executable, "-m", "dryrun", "run", *options.split(), *SETTINGS.split()]
    # The published figures are from a release that keeps cuBLAS's workspace.
    variables = os.environ | {"TORCH_CUBLAS_WORKSPACE_CACHE": "1"}
    done = subprocess.run(
        command, cwd=folder, env=variables, capture_output=True, text=True, check=False
    )
    if done.returncode not in (0, 3):
        sys.exit(done.stdout + done.stderr)
    rank = json.loads((folder / "report.json").read_text())["ranks"][0]
    return [int(rank[f"peak_{kind}_bytes"]) / 2**30 for kind in ("allocated", "reserved")]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        write_inputs(Path(name))
        for device in ("h100-95gib", "h100"):
            for cards, published in PUBLISHED_GIB.items():
                peaks = (f"{peak:.2f} GiB" for peak in measure(Path(name), device, cards))
                real = "none" if device == "h100" else f"{published} GiB"
                pages.write_row("accuracy", "torchtitan", f"{device} | {cards}", *peaks, real)


if __name__ == "__main__":
    main()
