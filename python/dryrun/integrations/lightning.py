"""Lightning knows no NPU, and would train on the host for real. This gives it one."""

import functools
import importlib
from pathlib import Path
from typing import Any

from dryrun import files, runs
from dryrun.patching import (
    ACCURACY,
    SAFETY,
    Wrap,
    Wrapper,
)

_CONNECTORS = {
    "lightning.fabric": "connector:_Connector",
    "lightning.pytorch": "trainer.connectors.accelerator_connector:_AcceleratorConnector",
    "lightning_fabric": "connector:_Connector",
    "pytorch_lightning": "trainer.connectors.accelerator_connector:_AcceleratorConnector",
}


def _choose_npu(
    package: str, original: Wrapper, connector: Any, /, *args: Any, **kwargs: Any
) -> Any:
    import torch

    # A transferred script finds its card under the name cuda.
    wanted = ("npu",) if torch.cuda.is_available() else ("auto", "npu")
    if not args and kwargs.get("accelerator", "auto") in wanted:
        kwargs["accelerator"] = _accelerator(package)()
        runs.current().note(
            "lightning_accelerator",
            "Lightning has no NPU accelerator, so dryrun gave it one; a real run needs its own.",
        )
    return original(connector, *args, **kwargs)


def _choose_strategy(package: str, original: Wrapper, connector: Any) -> Any:
    strategy = original(connector)
    if isinstance(strategy, str) or not isinstance(connector.accelerator, _accelerator(package)):
        return strategy
    return type(strategy)(device=connector._parallel_devices[0])


def _choose_precision(package: str, original: Wrapper, connector: Any) -> Any:
    import torch

    plugin = original(connector)
    if (
        isinstance(connector.accelerator, _accelerator(package))
        and getattr(plugin, "device", "") == "cuda"
    ):
        plugin.device = "npu"
        if plugin.scaler is not None:
            plugin.scaler = torch.amp.GradScaler("npu")
    return plugin


@functools.cache
def _accelerator(package: str) -> Any:
    import torch

    base: Any = importlib.import_module(f"{package}.accelerators").Accelerator

    class NpuAccelerator(base):
        def setup_device(self, device: torch.device) -> None:
            torch.npu.set_device(device)

        def get_device_stats(self, device: Any) -> Any:
            return torch.npu.memory_stats(device)

        def teardown(self) -> None:
            torch.npu.empty_cache()

        @staticmethod
        def parse_devices(devices: Any) -> list[int]:
            if isinstance(devices, str):
                devices = (
                    [int(d) for d in devices.split(",") if d] if "," in devices else int(devices)
                )
            if isinstance(devices, int):
                return list(range(devices if devices > 0 else torch.npu.device_count()))
            return list(devices)

        @staticmethod
        def get_parallel_devices(devices: list[int]) -> list[torch.device]:
            return [torch.device("npu", index) for index in devices]

        auto_device_count = staticmethod(torch.npu.device_count)
        is_available = staticmethod(torch.npu.is_available)
        name = staticmethod(lambda: "npu")

    return NpuAccelerator


def _save(_original: Wrapper, _self: Any, checkpoint: Any, path: Any, *_: Any, **__: Any) -> None:
    """Replaces Lightning's save, which builds the whole file in memory."""
    import torch

    with files.saving():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        torch.save(checkpoint, path)


PATCHES = [
    *(
        Wrap(
            ACCURACY,
            f"{package}.{connector}.{method}",
            functools.partial(wrapper, package),
            when=runs.on_npu,
        )
        for package, connector in _CONNECTORS.items()
        for method, wrapper in (
            ("__init__", _choose_npu),
            ("_choose_strategy", _choose_strategy),
            ("_check_and_init_precision", _choose_precision),
        )
    ),
    *(
        Wrap(SAFETY, f"{package}.plugins.io.torch_io:TorchCheckpointIO.save_checkpoint", _save)
        for package in ("lightning.fabric", "lightning_fabric")
    ),
]
