"""Prepares a speech decoder for inference on an NPU, and prints what the formats' padding costs."""

import torch
import torch_npu  # noqa: F401 - registers the device
from torch import nn

import dryrun


class Decoder(nn.Module):
    """From codec tokens' features to a waveform."""

    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Linear(1000, 1536)
        stages: list[nn.Module] = []
        channels = 1536
        for rate in (8, 5, 4, 3):
            stages += [
                nn.Conv1d(channels, channels, 7, padding=3, groups=channels),
                nn.ConvTranspose1d(channels, channels // 2, 2 * rate, rate),
                nn.SiLU(),
            ]
            channels //= 2
        self.upsample = nn.Sequential(*stages, nn.Conv1d(channels, 1, 7, padding=3))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return self.upsample(self.project(features).transpose(1, 2))


def weight_bytes(model: nn.Module) -> int:
    return sum(weight.untyped_storage().nbytes() for weight in model.parameters())


def show(state: str, model: nn.Module) -> None:
    stored = weight_bytes(model)
    padding = stored - sum(weight.nbytes for weight in model.parameters())
    print(f"internal formats {state}: {stored:,} bytes, {padding:,} of padding")


decoder = Decoder().to("npu", torch.float16).eval()
show("off", decoder)
dryrun.prepare_for_inference(decoder, torch.float16)
show("on", decoder)
with torch.inference_mode():
    decoder(torch.randn(1, 50, 1000, dtype=torch.float16, device="npu"))
