"""vLLM with vllm-ascend."""
