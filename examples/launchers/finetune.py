"""Fine-tunes a model with the Trainer of transformers. It takes the Trainer's own options."""

import torch
from transformers import AutoModelForCausalLM, HfArgumentParser, Trainer, TrainingArguments

parser = HfArgumentParser(TrainingArguments)
parser.add_argument("--model", default="Qwen/Qwen2.5-7B-Instruct")
parser.set_defaults(max_steps=3, per_device_train_batch_size=1, report_to="none")
training, own = parser.parse_args_into_dataclasses()

model = AutoModelForCausalLM.from_pretrained(own.model, dtype=torch.bfloat16, use_cache=False)
texts = torch.randint(model.config.vocab_size, (256, 2048))
Trainer(model, training, train_dataset=[{"input_ids": row, "labels": row} for row in texts]).train()
