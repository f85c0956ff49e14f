"""Generates and trains with a small real model: on the CPU, under --compute, and without it.

Each runs in a process of its own, on one thread, and is timed in CPU seconds without its loading.
"""

import concurrent.futures
import contextlib
import multiprocessing
import time
from typing import Any

import pages

import dryrun

MODEL = "HuggingFaceTB/SmolLM2-135M"
NEW_TOKENS, TRAINED_TOKENS, STEPS = 32, 32, 20
TEXT = """A lighthouse keeper climbs the stairs each evening to trim the lamp. Ships far out at sea
count the flashes, look them up in a book, and learn from them which coast they are passing."""


def measure(mode: str) -> dict[str, Any]:
    import torch

    torch.set_num_threads(1)
    device = "cpu" if mode == "cpu" else "npu"
    on_card = dryrun.simulate(compute=mode == "compute")
    with contextlib.nullcontext() if mode == "cpu" else on_card as run:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        ids = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
        ids = ids[:, :TRAINED_TOKENS].to(device)
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)
        start = time.process_time()
        count = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        tokens = model.generate(ids[:, :8], do_sample=False, **count)[0].tolist()
        middle = time.process_time()
        optimizer, losses = torch.optim.AdamW(model.train().parameters(), lr=1e-5), []
        for _ in range(STEPS):
            loss = model(ids, labels=ids, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        seconds = {"generation": middle - start, "training": time.process_time() - middle}
    found = {"tokens": tokens, "losses": losses, "seconds": seconds}
    if run is not None:
        rank = run.report.ranks[0]
        found["peaks"] = rank.peak_allocated_bytes, rank.peak_reserved_bytes
        found["guesses"] = sum(read.guessed for read in run.report.host_reads)
    return found


def main() -> None:
    results = []
    for mode in ("cpu", "compute", "plain"):
        with concurrent.futures.ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn")
        ) as pool:
            results.append(pool.submit(measure, mode).result())
    cpu, computed, plain = results
    apart = max(abs(a - b) for a, b in zip(cpu["losses"], computed["losses"], strict=True))
    ends = f"{cpu['losses'][0]:.3f} to {cpu['losses'][-1]:.3f}"
    same = {True: "the same", False: "**different**"}
    for label, result in {
        "Generated tokens, against the CPU's": same[computed["tokens"] == cpu["tokens"]],
        "Losses, against the CPU's": f"{ends}, within {apart:.1e}",
        "Peaks, against a plain dry run's": same[computed["peaks"] == plain["peaks"]],
        "Guesses that were read": computed["guesses"],
    }.items():
        pages.write_row("accuracy", "computed", label, result)
    for part, seconds in computed["seconds"].items():
        own = cpu["seconds"][part]
        cells = f"{own:.1f}", f"{seconds:.1f}", f"{seconds / own:.2f}"
        pages.write_row("performance", "computed", part, *cells)


if __name__ == "__main__":
    main()
