"""vllm-ascend reloads this module after it has patched npu_fx_compiler."""
