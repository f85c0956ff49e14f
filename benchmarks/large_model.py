"""Builds Llama-3-70B on the host, the usual way, and moves it. Targets: under 2 GiB and 30 s."""

import copy
import resource
import subprocess
import sys
import time
from typing import Any

import pages

CASES = {
    "plain": "Nothing",
    "cast": "It is first cast to bfloat16",
    "deepcopy": "It is first deep-copied",
    "workers": "DataLoader's workers fork",
    "save": "It is saved afterwards",
}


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
    cells = f"{seconds:.1f}", f"{host:.2f} GiB", f"{on_card:.1f} GiB"
    pages.write_row("performance", "large", CASES[case], *cells)


if __name__ == "__main__":
    if sys.argv[1:]:
        run(sys.argv[1])
    else:
        for name in CASES:
            subprocess.run([sys.executable, __file__, name], stderr=subprocess.DEVNULL, check=True)
