"""Where torch_npu keeps the Python side of its operators."""
