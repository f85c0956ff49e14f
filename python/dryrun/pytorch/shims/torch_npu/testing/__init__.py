"""The shim of torch_npu.testing. Importing it aims PyTorch's device-generic tests at the NPU."""

from dryrun import runs

runs.current().set_variable("PYTORCH_TESTING_DEVICE_FOR_CUSTOM", "privateuse1")
runs.current().set_variable("PYTORCH_TESTING_DEVICE_EXCEPT_FOR", "cuda,cpu")
