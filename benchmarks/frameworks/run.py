"""Runs training frameworks by their documented commands, each in an environment of its own.

Usage: run.py [CASE...]. `make frameworks` installs the environments and calls this.
The model is a folder with Qwen2.5-7B's configuration, a byte-level tokenizer and no weights.
"""

import dataclasses
import json
import os
import runpy
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
write_row = runpy.run_path(str(ROOT / "benchmarks/pages.py"))["write_row"]
ENVIRONMENTS = Path(os.environ.get("FRAMEWORK_ENVIRONMENTS", ROOT / "build/frameworks"))
MODEL = "Qwen/Qwen2.5-7B-Instruct"
CONFIG = {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "eos_token_id": 258,
}
# Two embeddings, the last norm, and in each layer attention with its biases, the MLP and two norms.
PARAMETERS = (
    2 * 152064 * 3584 + 3584 + 28 * ((2 * 3584 + 1) * 4096 + 512 + 3 * 3584 * 18944 + 2 * 3584)
)
# Rank 8 on the seven matrices of each layer.
ADAPTERS = 28 * 8 * (2 * (3584 + 3584) + 2 * (3584 + 512) + 3 * (3584 + 18944))
TOKENIZER = """
import sys, tokenizers, transformers
alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
bytewise = tokenizers.ByteLevelBPETokenizer({c: i for i, c in enumerate(alphabet)}, [])
bytewise.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
transformers.PreTrainedTokenizerFast(
    tokenizer_object=bytewise._tokenizer, eos_token="<|im_end|>", pad_token="<|endoftext|>",
    model_input_names=["input_ids", "attention_mask"],
).save_pretrained(sys.argv[1])
"""


@dataclasses.dataclass(frozen=True)
class Case:
    environment: str
    # What follows `dryrun run`.
    command: str
    cards: int
    # What AdamW keeps on one card, by hand: two float32 moments, and under ZeRO a master copy.
    optimizer_bytes: int


CASES = {
    "llamafactory-lora": Case(
        "llamafactory", "--steps 3 llamafactory-cli train qwen_lora.yaml", 1, 8 * ADAPTERS
    ),
    "llamafactory-zero3": Case(
        "llamafactory",
        "FORCE_TORCHRUN=1 NPROC_PER_NODE=8 llamafactory-cli train qwen_full.yaml",
        8,
        12 * PARAMETERS // 8,
    ),
    "swift": Case(
        "swift",
        f"--steps 3 swift sft --model {MODEL} --tuner_type lora --lora_rank 8 "
        "--target_modules all-linear --dataset data/lessons.json --torch_dtype bfloat16 "
        "--gradient_accumulation_steps 2 --max_length 2048 --output_dir output",
        1,
        8 * ADAPTERS,
    ),
    "accelerate": Case(
        "launchers",
        "accelerate launch --config_file fsdp.yaml finetune.py",
        8,
        8 * PARAMETERS // 8,
    ),
    "deepspeed": Case(
        "launchers",
        "deepspeed --num_gpus 8 finetune.py --bf16 --deepspeed zero3.json",
        8,
        12 * PARAMETERS // 8,
    ),
    "two-nodes": Case("launchers", "bash two_nodes.sh", 16, 8 * PARAMETERS // 16),
}


def prepare(folder: Path, python: Path) -> None:
    shutil.copytree(ROOT / "examples/launchers", folder, dirs_exist_ok=True)
    (folder / MODEL).mkdir(parents=True)
    subprocess.run([python, "-c", TOKENIZER, folder / MODEL], check=True)
    (folder / MODEL / "config.json").write_text(json.dumps(CONFIG))
    (folder / "data").mkdir()
    lessons = [
        {"instruction": f"Count to {n}.", "input": "", "output": "and on " * 270} for n in range(64)
    ]
    (folder / "data/lessons.json").write_text(json.dumps(lessons))
    (folder / "data/dataset_info.json").write_text('{"lessons": {"file_name": "lessons.json"}}')


def run(name: str, case: Case) -> bool:
    programs = ENVIRONMENTS / case.environment / "bin"
    log = ENVIRONMENTS / f"{name}.log"
    with tempfile.TemporaryDirectory() as scratch, log.open("wb") as output:
        folder = Path(scratch)
        prepare(folder, programs / "python")
        status = subprocess.call(
            [programs / "dryrun", "run", "--json", "report.json", *shlex.split(case.command)],
            cwd=folder,
            # The job has all that it needs, and must not ask a hub.
            env={**os.environ, "HF_HUB_OFFLINE": "1", "HF_HOME": f"{folder}/cache"}
            | {"MODELSCOPE_CACHE": f"{folder}/cache"},
            stdout=output,
            stderr=output,
        )
        if status != 0:
            print(f"{name}: exit status {status}; see {log}")
            return False
        report = json.loads((folder / "report.json").read_text())
        kept = [
            path for path in folder.rglob("*") if path.suffix in (".safetensors", ".pt", ".distcp")
        ]
    rank = report["ranks"][0]
    need = int(rank["peak_reserved_bytes"]) + int(rank["outside_allocator_bytes"])
    error = int(rank["peak"]["optimizer_state_bytes"]) / case.optimizer_bytes - 1
    cards = max(report["cards"], 1)
    write_row("accuracy", "frameworks", name, cards, f"{need / 2**30:.2f} GiB", f"{error:+.2%}")
    return cards == case.cards and report["steps"] == "3" and abs(error) < 0.01 and not kept


if __name__ == "__main__":
    failed = [name for name in sys.argv[1:] or CASES if not run(name, CASES[name])]
    sys.exit(f"These failed: {', '.join(failed)}" if failed else 0)
