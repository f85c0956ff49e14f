"""torchtitan-npu's own Qwen3-1.7B recipe on two virtual A3 dies, beside a real run's figures.

Usage: torchtitan_qwen3.py CHECKOUT, with the Python of an environment that is set up as
docs/megatron.md says. The command and the figures are from chapter 4 of hicann/cann-learning-hub's
sft_training_pipeline. The tokenizer and the conversations are made up, and no checkpoint is read.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import tokenizers

REAL = {
    "Peak allocated, MiB": 18642.128,
    "Peak reserved, MiB": 29086,
    "Step, ms": 1687,
    "Computing, ms": 1374,
}
SETTINGS = """--training.steps 10 --training.global-batch-size 4 --training.seq_len 4096
    --checkpoint.no-enable --hf-assets-path {0}/tokenizer --dump-folder {0}/outputs
    --dataloader.dataset_path {0}/data"""
# After this checkout, and before the real run, the recipe took on these defaults.
RECIPE = """
from torchtitan_npu.config.configs import OptimizerConfig
from torchtitan_npu.models.qwen3.config_registry import sft_qwen3_1_7b_wordle

def wordle():
    config = sft_qwen3_1_7b_wordle()
    config.optimizer = OptimizerConfig(lr=1e-5, eps=1e-6, swap_optimizer=True)
    config.parallelism.fsdp_reshard_after_forward = "always"
    return config
"""
TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }} <|im_end|> {% endfor %}"


def write_inputs(folder: Path) -> None:
    for name in ("tokenizer", "data"):
        (folder / name).mkdir()
    (folder / "recipe.py").write_text(RECIPE)
    words = ["word", "user", "assistant", "<|im_end|>"]
    model = tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "word")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer/tokenizer.json"))
    settings = {"eos_token": "<|im_end|>", "chat_template": TEMPLATE}
    (folder / "tokenizer/tokenizer_config.json").write_text(json.dumps(settings))
    talk = [{"role": role, "content": "word " * 400} for role in ("user", "assistant")]
    (folder / "data/train.jsonl").write_text((json.dumps({"messages": talk}) + "\n") * 512)


def measure(checkout: Path) -> tuple[float, ...]:
    """In the order of REAL."""
    with tempfile.TemporaryDirectory() as folder:
        variables = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": f"{folder}:{os.environ.get('PYTHONPATH', '')}",
            "NGPU": "2",
            "MODULE": "recipe",
            "CONFIG": "wordle",
        }
        write_inputs(Path(folder))
        command = ["dryrun", "run", "--device", "910c", "--steps", "5", "--json", f"{folder}/out"]
        command += ["bash", "scripts/run_train.sh", *SETTINGS.format(folder).split()]
        subprocess.run(command, cwd=checkout, env=os.environ | variables, check=True)
        rank = json.loads(Path(folder, "out").read_text())["ranks"][0]
    memory = (int(rank[f"peak_{kind}_bytes"]) / 2**20 for kind in ("allocated", "reserved"))
    times = (1e3 * rank["estimated_step_seconds"], 1e3 * rank["step"]["compute_seconds"])
    return (*memory, *times)


if __name__ == "__main__":
    import pages

    for (name, real), ours in zip(REAL.items(), measure(Path(sys.argv[1])), strict=True):
        cells = f"{real:,.0f}", f"{ours:,.0f}", f"{ours / real - 1:+.1%}"
        pages.write_row("accuracy", "torchtitan-npu", name, *cells)
