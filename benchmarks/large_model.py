"""Builds Llama-3-70B on the host, the usual way, and moves it. Targets: under 2 GiB and 30 s."""

import copy
import resource
import subprocess
import sys
import time
from typing import Any

CASES = ("plain", "cast", "deepcopy", "workers", "save")


def run(case: str) -> None:
    started = time.perf_counter()
    import torch
    import transformers

    import dryrun

    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=80,
        num_attention_heads=64,
        num_key_value_heads=8,
    )
    with dryrun.simulate():
        model: Any = transformers.LlamaForCausalLM(config)
        if case == "cast":
            model = model.to(torch.bfloat16)
        elif case == "deepcopy":
            model = copy.deepcopy(model)
        elif case == "workers":
            list(torch.utils.data.DataLoader(range(8), num_workers=2))
        model.to("npu")
        on_card = torch.npu.memory_allocated() / 2**30
        if case == "save":
            model.save_pretrained("model")
            torch.save(model.cpu().state_dict(), "model.pt")
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    seconds = time.perf_counter() - started
    print(f"{case:<10}{seconds:5.1f} s {host:5.2f} GiB on the host {on_card:6.1f} GiB on the card")


if __name__ == "__main__":
    if sys.argv[1:]:
        run(sys.argv[1])
    else:
        for name in CASES:
            subprocess.run([sys.executable, __file__, name], stderr=subprocess.DEVNULL, check=True)
