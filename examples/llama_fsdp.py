"""Trains Llama 3 under FSDP2. Written for torchrun; nothing here knows about dry runs.

dryrun run --cards 64 examples/llama_fsdp.py --size 70b
"""

import argparse
import os

import torch
import torch.distributed as dist
from llama_sizes import SIZES, llama_config
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from transformers import AutoModelForCausalLM

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--size", choices=SIZES, default="70b")
parser.add_argument("--batch", type=int, default=1)
parser.add_argument("--length", type=int, default=4096)
parser.add_argument("--steps", type=int, default=3)
parser.add_argument("--offload", action="store_true", help="keep the shards on the host")
args = parser.parse_args()

torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
device = torch.accelerator.current_accelerator()
dist.init_process_group()

config = llama_config(args.size)
with torch.device("meta"):
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
model.gradient_checkpointing_enable()
precision = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
offload = CPUOffloadPolicy() if args.offload else OffloadPolicy()
for part in [*model.model.layers, model]:
    fully_shard(part, mp_policy=precision, offload_policy=offload)
model.to_empty(device="cpu" if args.offload else device)
model.model.rotary_emb.to(device)
model.init_weights()

optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
for step in range(1, args.steps + 1):
    tokens = torch.randint(config.vocab_size, (args.batch, args.length)).to(device)
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        peak = torch.get_device_module(device).max_memory_reserved()
        print(f"step {step}: peak {peak / 2**30:.2f} GiB reserved")
dist.destroy_process_group()
