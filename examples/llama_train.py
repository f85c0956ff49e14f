"""Trains full-size Llama-3-8B on one Ascend card. Nothing here knows about dry runs."""

import argparse

import torch
import torch_npu  # noqa: F401
from transformers import AutoModelForCausalLM, LlamaConfig

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--batch", type=int, default=1)
parser.add_argument("--length", type=int, default=2048)
parser.add_argument("--steps", type=int, default=3)
parser.add_argument("--layers", type=int, default=32)
parser.add_argument(
    "--optimizer", choices=["sgd", "adamw"], help="default: sgd, or adamw with --lora"
)
parser.add_argument("--lora", action="store_true", help="train rank-16 adapters (needs peft)")
parser.add_argument("--checkpointing", action="store_true")
args = parser.parse_args()

config = LlamaConfig(
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=args.layers,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=8192,
    use_cache=False,
)
with torch.device("npu"):
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
if args.checkpointing:
    model.gradient_checkpointing_enable()
if args.lora:
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"))

trained = [weight for weight in model.parameters() if weight.requires_grad]
if (args.optimizer or ("adamw" if args.lora else "sgd")) == "adamw":
    optimizer: torch.optim.Optimizer = torch.optim.AdamW(trained, lr=1e-5)
else:
    optimizer = torch.optim.SGD(trained, lr=1e-3)

for step in range(1, args.steps + 1):
    tokens = torch.randint(config.vocab_size, (args.batch, args.length)).to("npu")
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: peak {torch.npu.max_memory_reserved() / 2**30:.2f} GiB reserved")
