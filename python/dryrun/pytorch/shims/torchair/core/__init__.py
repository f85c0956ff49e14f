"""Internals that vllm-ascend patches as it starts. A dry run builds no graph with them."""
