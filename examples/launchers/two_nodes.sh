#!/usr/bin/env bash
# Each of two nodes runs this, with its own NODE_RANK.
set -e
export PYTHONPATH=$(dirname "$0")
rm -rf logs && mkdir logs
torchrun --nnodes 2 --nproc_per_node 8 --node_rank "${NODE_RANK:-0}" \
  --master_addr "${MASTER_ADDR:-127.0.0.1}" --master_port 29500 \
  finetune.py --bf16 --fsdp "full_shard auto_wrap" 2>&1 | tee logs/train.log
