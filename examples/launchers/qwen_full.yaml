# FORCE_TORCHRUN=1 NPROC_PER_NODE=8 dryrun run llamafactory-cli train qwen_full.yaml
model_name_or_path: Qwen/Qwen2.5-7B-Instruct
template: qwen
dataset: lessons
dataset_dir: data
cutoff_len: 2048
preprocessing_num_workers: 2
dataloader_num_workers: 2

stage: sft
do_train: true
finetuning_type: full
deepspeed: zero3.json
bf16: true
per_device_train_batch_size: 1
gradient_accumulation_steps: 1
max_steps: 3

output_dir: saves/full
logging_steps: 1
save_steps: 500
report_to: none
