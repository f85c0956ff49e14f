# dryrun run --steps 3 llamafactory-cli train qwen_lora.yaml
model_name_or_path: Qwen/Qwen2.5-7B-Instruct
template: qwen
dataset: lessons
dataset_dir: data
cutoff_len: 2048
preprocessing_num_workers: 2
dataloader_num_workers: 2

stage: sft
do_train: true
finetuning_type: lora
lora_rank: 8
lora_target: all
bf16: true
per_device_train_batch_size: 1
gradient_accumulation_steps: 2
num_train_epochs: 3.0

output_dir: saves/lora
logging_steps: 1
save_steps: 2
report_to: none
