"""Trains Llama 3 under DeepSpeed ZeRO. Written for torchrun; nothing here knows about dry runs.

dryrun run --cards 64 examples/llama_zero.py --size 70b
"""

import argparse

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from llama_sizes import SIZES, llama_config
from transformers import AutoModelForCausalLM

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--size", choices=SIZES, default="70b")
parser.add_argument("--stage", type=int, choices=[0, 1, 2, 3], default=3)
parser.add_argument("--precision", choices=["bf16", "fp16"], default="bf16")
parser.add_argument("--offload", choices=["optimizer", "all"], help="keep state on the host")
parser.add_argument("--batch", type=int, default=1)
parser.add_argument("--length", type=int, default=4096)
parser.add_argument("--steps", type=int, default=3)
args = parser.parse_args()

zero = {"stage": args.stage}
if args.offload:
    zero["offload_optimizer"] = {"device": "cpu", "pin_memory": True}
if args.offload == "all":
    zero["offload_param"] = {"device": "cpu", "pin_memory": True}
settings = {
    "train_micro_batch_size_per_gpu": args.batch,
    args.precision: {"enabled": True},
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-5}},
    "gradient_clipping": 1.0,
    "zero_optimization": zero,
}

deepspeed.init_distributed()
config = llama_config(args.size)
with deepspeed.zero.Init(config_dict_or_path=settings, enabled=args.stage == 3):
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
model.gradient_checkpointing_enable({"use_reentrant": True})
engine, *_ = deepspeed.initialize(model=model, config=settings)

for step in range(1, args.steps + 1):
    tokens = torch.randint(config.vocab_size, (args.batch, args.length)).to(engine.device)
    engine.backward(engine(input_ids=tokens, labels=tokens).loss)
    engine.step()
    if engine.global_rank == 0:
        print(
            f"step {step}: peak {get_accelerator().max_memory_reserved() / 2**30:.2f} GiB reserved"
        )
