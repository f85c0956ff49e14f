"""Times what people wait for, each beside a floor that is measured in the same run.

Usage: waiting.py [WORD...], for the cases whose labels have one.
"""

import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pages

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
DRYRUN = ("-m", "dryrun")
THREE_OPERATORS = "import torch; x = torch.randn(512, 512, device='npu'); (x @ x).relu()"
LAYERS = """
import torch
from torch import nn

class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(nn.init.trunc_normal_(torch.empty(2560, 10240), std=0.02))
        self.gate = nn.Parameter(torch.randn(2560, 10240) * 0.02)

def Usual():
    return nn.Sequential(nn.Linear(2560, 10240), nn.Linear(2560, 10240))

nn.Sequential(*({}() for _ in range(64))).to("npu")
"""
LIVE_TENSORS = "import torch; kept = [torch.empty(64 + n % 999, device='npu') for n in range({})]"
# The floor has the same layers, so narrow that their arithmetic on the CPU takes next to no time.
TOKENS = """
import sys, time, torch, transformers
device, width = sys.argv[1], int(sys.argv[2])
torch.set_num_threads(1)
config = transformers.LlamaConfig(
    vocab_size=31 * width, hidden_size=width, intermediate_size=7 * width // 2,
    num_attention_heads=max(width // 128, 4), num_key_value_heads=max(width // 512, 1),
    eos_token_id=None,
)
with torch.device(device):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    prompt = torch.ones(1, 16, dtype=torch.long)
for count in (4, 100):
    began = time.perf_counter()
    model.generate(prompt, max_new_tokens=count, do_sample=False)
print((time.perf_counter() - began) / count)
"""


def output(*arguments: object) -> str:
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, check=True, text=True).stdout


def seconds(*arguments: object, times: int = 3) -> float:
    spent = []
    for _ in range(times):
        began = time.monotonic()
        output(*arguments)
        spent.append(time.monotonic() - began)
    return statistics.median(spent)


def dry(source: str, *options: object) -> float:
    return seconds(*DRYRUN, "run", *options, sys.executable, "-c", source)


def start() -> tuple[float, float, str]:
    return dry(THREE_OPERATORS), seconds("-c", "import torch"), "`import torch`"


def initialiser() -> tuple[float, float, str]:
    own = dry(LAYERS.format("Own"))
    most = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
    return own, dry(LAYERS.format("Usual")), f"`nn.Linear`'s; the host holds {most:.1f} GiB"


def token() -> tuple[float, float, str]:
    commands = (*DRYRUN, "run", sys.executable, "-c", TOKENS, "npu", 4096), ("-c", TOKENS, "cpu", 8)
    turns = [[float(output(*command)) for command in commands] for _ in range(3)]
    ours, floor = map(statistics.median, zip(*turns, strict=True))
    return ours, floor, "the same layers of width 8 on the CPU"


def plan() -> tuple[float, float, str]:
    planning = seconds(*DRYRUN, "plan", EXAMPLES / "llama-3-8b.json")
    return (
        planning,
        seconds(*DRYRUN, "run", EXAMPLES / "llama_train.py"),
        "one run of the Llama example",
    )


def layouts(model: str) -> tuple[float, float, str]:
    options = ("--cards", 64, "--length", 4096, "--global-batch", 512)
    planning = seconds(*DRYRUN, "plan", EXAMPLES / f"{model}.json", *options, times=1)
    return planning, seconds("-c", "import torch"), "`import torch`"


def page() -> tuple[float, float, str]:
    with tempfile.TemporaryDirectory() as folder:
        none, few, many = (
            dry(LIVE_TENSORS.format(count), "--html", f"{folder}/page.html")
            for count in (1, 30_000, 300_000)
        )
    return many - none, few - none, "a tenth of the tensors, both less an empty run"


CASES = {
    "A script of three operators": start,
    "A model that fills 12.5 GiB of its own weights": initialiser,
    "One generated token of Llama-3-8B": token,
    "`plan` for Llama-3-8B on four kinds of card": plan,
    "`plan --cards 64` for Qwen3-30B-A3B": lambda: layouts("qwen3-30b-a3b"),
    "`plan --cards 64` for Qwen2.5-72B": lambda: layouts("qwen2.5-72b"),
    "`--html` with 300,000 live tensors": page,
}

if __name__ == "__main__":
    for label, case in CASES.items():
        if any(word in label for word in sys.argv[1:] or [""]):
            ours, floor, what = case()
            pages.write_row(
                "performance", "waits", label, f"{ours:.3g}", f"{ours / floor:.1f}", what
            )
