"""Runs MindSpeed-LLM's own CI scripts, and compares what they print with their real baselines.

Run it with the Python of an environment that is set up as docs/megatron.md says. The scripts read
tokenizers, data and checkpoints under /data/ci, which is not public. That prefix is replaced by a
folder with tokenizers of the same sizes, random tokens and no checkpoint, and an option that
insists on a checkpoint is dropped. Nothing else changes.
"""

import argparse
import csv
import json
import os
import re
import statistics
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

TABLE = Path(__file__).parents[2] / "shared/ground-truth/mindspeed-llm.csv"
PREFIX = "/data/ci"
# Of the published tokenizers, by a word in their paths. Other scripts state their padded size.
# Mamba's is inferred from the state that its baseline holds after a step.
VOCABULARIES = {"baichuan2": 125696, "llama3": 128256, "gpt2": 50257, "mamba2": 256000}
USUAL_VOCABULARY = 32000
DOCUMENTS, DOCUMENT_TOKENS = 512, 1000
MEMORY_LINE = re.compile(r"\[Rank (\d+)\] \(after \d+ iterations\).*?max allocated: ([\d.]+)")
Row = dict[str, str]


def write_tokens(prefix: Path) -> None:
    """In the format of Megatron's IndexedDataset, with int32 tokens."""
    tokens = np.random.default_rng(0).integers(3, 1000, DOCUMENTS * DOCUMENT_TOKENS, np.int32)
    Path(f"{prefix}.bin").write_bytes(tokens.tobytes())
    index = [
        b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 4, DOCUMENTS, DOCUMENTS + 1),
        np.full(DOCUMENTS, DOCUMENT_TOKENS, np.int32).tobytes(),
        (np.arange(DOCUMENTS) * DOCUMENT_TOKENS * 4).tobytes(),
        np.arange(DOCUMENTS + 1).tobytes(),
    ]
    Path(f"{prefix}.idx").write_bytes(b"".join(index))


def write_texts(path: Path) -> None:
    import pandas

    text = " ".join(f"w{number}" for number in range(DOCUMENT_TOKENS))
    pandas.DataFrame({"text": [text] * DOCUMENTS}).to_parquet(path)


def write_sentencepiece(path: Path, size: int) -> None:
    from sentencepiece import sentencepiece_model_pb2 as schema

    model = schema.ModelProto()
    kinds = schema.ModelProto.SentencePiece
    for piece, kind in (("<unk>", kinds.UNKNOWN), ("<s>", kinds.CONTROL), ("</s>", kinds.CONTROL)):
        model.pieces.add(piece=piece, type=kind)
    for number in range(3, size):
        model.pieces.add(piece=f"w{number}")
    path.write_bytes(model.SerializeToString())


def write_tokenizer(folder: Path, size: int) -> None:
    import tokenizers

    folder.mkdir(exist_ok=True)
    words = tokenizers.models.WordLevel({f"w{number}": number for number in range(size)}, "w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "w2", "pad_token": "w0"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_inputs(script: str, root: Path) -> None:
    for name in set(re.findall(rf"{PREFIX}/([\w./-]+)", script)):
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        size = next((n for word, n in VOCABULARIES.items() if word in name), USUAL_VOCABULARY)
        if name.endswith("_document"):
            write_tokens(path)
        elif name.endswith(".parquet"):
            write_texts(path)
        elif name.endswith(".model"):
            write_sentencepiece(path, size)
        elif name.endswith("vocab.json"):
            words = [*(f"w{number}" for number in range(size - 1)), "<|endoftext|>"]
            path.write_text(json.dumps({word: number for number, word in enumerate(words)}))
        elif name.endswith("merges.txt"):
            path.write_text("#version: 0.2\n")
        elif "/hf/" in name or "/mg/" in name:
            write_tokenizer(path, size)


def run(row: Row, checkout: Path, logs: Path, seconds: int) -> tuple[float | None, str]:
    """The error of the rank whose peak is furthest off, and the rest of the case's table row."""
    path = checkout / row["script"]
    script = path.read_text().replace("--exit-on-missing-checkpoint", "")
    log = logs / f"{row['case']}.log"
    report = log.with_suffix(".json")
    with tempfile.TemporaryDirectory() as root, log.open("w") as output:
        write_inputs(script, Path(root))
        command = ["timeout", str(seconds), "dryrun", "run", "--steps", "2", "--json", report]
        command += ["bash", "-c", script.replace(PREFIX, root), path]
        subprocess.run(command, cwd=checkout, stdout=output, stderr=output, check=False)
    text = log.read_text(errors="replace")
    ours = {int(rank): float(peak) for rank, peak in MEMORY_LINE.findall(text)}
    if 0 not in ours:
        causes = re.findall(r"^(?:\[rank\d+\]: )?(\w+(?:Error|Exception)\b.*)", text, re.MULTILINE)
        return None, f"did not run: {(causes or ['no result in time'])[-1][:160]} | | |"
    pairs = [
        (real, ours[max(rank for rank in ours if rank <= int(number))])
        for number, real in json.loads(row["max_allocated_mib_by_rank"]).items()
    ]
    real, peak = max(pairs, key=lambda pair: abs(pair[1] / pair[0] - 1))
    step = json.loads(report.read_text()).get("throughput", {}).get("step_seconds", 0)
    real_step = f"{float(row['median_step_ms']):,.0f}" if row["median_step_ms"] else "none"
    error = peak / real - 1
    return error, f"{real:,.0f} | {peak:,.0f} | {error:+.2%} | {real_step}, {1e3 * step:,.0f}"


def summarise(pages: Any) -> None:
    """From the page's rows, so that the cases can be run a few at a time."""
    rows = pages.read_rows("accuracy", "cases")
    ran = [row for row in rows if row[3].endswith("%")]
    errors = [abs(float(row[3].removesuffix("%"))) for row in ran]
    cells = f"{len(ran)} of {len(rows)}", f"{statistics.median(errors):.1f}%"
    close = sum(error < 2 for error in errors)
    pages.write_row("accuracy", "mindspeed", "Peak allocated memory", *cells, close)
    steps = [row[4].replace(",", "").split() for row in ran if "none" not in row[4]]
    errors = [abs(float(ours) / float(real) - 1) for real, ours in steps]
    cells = f"{len(steps)} of {len(rows)}", f"{statistics.median(errors):.1%}"
    pages.write_row("accuracy", "times", "The steps of MindSpeed-LLM's jobs", *cells)


def main() -> None:
    import pages

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="of MindSpeed-LLM, at c77308a14bfc")
    parser.add_argument("cases", nargs="*", help="only those whose names have one of these")
    parser.add_argument("--logs", type=Path, default=Path("build/mindspeed"))
    parser.add_argument("--seconds", type=int, default=900, help="the limit for one case")
    options = parser.parse_args()
    if not TABLE.is_file():
        parser.error(f"{TABLE} is missing")
    options.logs.mkdir(parents=True, exist_ok=True)
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    with TABLE.open() as file:
        rows = [
            row
            for row in csv.DictReader(file)
            if row["max_allocated_mib_by_rank"]
            and not row["case"].startswith("tune_")
            and any(word in row["case"] for word in options.cases or [""])
        ]
    for row in rows:
        _, cells = run(row, options.checkout.resolve(), options.logs.resolve(), options.seconds)
        pages.write_row("accuracy", "cases", row["case"], cells)
    summarise(pages)


if __name__ == "__main__":
    main()
