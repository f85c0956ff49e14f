"""Answers what libraries ask Triton's driver, from the card's profile."""

from typing import Any

from dryrun import runs

# The most shared memory that a block may ask for, in KiB, from the CUDA programming guide.
_SHARED_MEMORY = {(7, 0): 96, (7, 5): 64, (8, 0): 163, (9, 0): 227, (10, 0): 227, (10, 3): 227}
_SHARED_MEMORY_OTHERWISE = 99
# What Triton's benchmarks overwrite to empty the L2 cache.
_CACHE_BYTES = 256 * 2**20


class Driver:
    @property
    def utils(self) -> "Driver":
        return self

    def is_active(self) -> bool:
        return True

    def get_device_interface(self) -> Any:
        import torch

        return getattr(torch, runs.current().profile.device_type)

    def get_current_device(self) -> int:
        return int(self.get_device_interface().current_device())

    def set_current_device(self, device: int) -> None:
        self.get_device_interface().set_device(device)

    def get_current_stream(self, device: int | None = None) -> int:
        return int(self.get_device_interface().current_stream(device).stream_id)

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device(runs.current().profile.device_type, self.get_current_device())

    def get_device_capability(self, device: int | None = None) -> Any:
        return self.get_device_interface().get_device_capability(device)

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        if runs.on_npu(runs.current()):
            return GPUTarget("npu", self.get_arch(), 0)
        major, minor = self.get_device_capability()
        return GPUTarget("cuda", 10 * major + minor, 32)

    def get_arch(self) -> str:
        return str(runs.current().profile.product_name)

    def get_device_properties(self, device: Any) -> dict[str, int]:
        if runs.on_npu(runs.current()):
            card = self.get_device_interface().get_device_properties()
            cores = {"num_aicore": card.cube_core_num, "num_vectorcore": card.vector_core_num}
            return {"max_shared_mem": 1, **cores}
        card = self.get_device_interface().get_device_properties(device)
        shared = _SHARED_MEMORY.get((card.major, card.minor), _SHARED_MEMORY_OTHERWISE)
        return {
            "max_shared_mem": shared * 1024,
            "max_num_regs": 65536,
            "multiprocessor_count": card.multi_processor_count,
            "warpSize": 32,
        }

    def get_aicore_num(self) -> int:
        return self.get_device_properties("npu")["num_aicore"]

    def get_aivector_core_num(self) -> int:
        return self.get_device_properties("npu")["num_vectorcore"]

    def get_benchmarker(self) -> Any:
        from triton.testing import do_bench

        return do_bench

    def get_empty_cache_for_benchmark(self) -> Any:
        import torch

        return torch.empty(_CACHE_BYTES, dtype=torch.uint8, device=self.get_active_torch_device())

    def clear_cache(self, cache: Any) -> None:
        cache.zero_()
