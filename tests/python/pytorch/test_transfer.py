"""The transfer of CUDA scripts, against what torch_npu's transfer_to_npu translates."""

import io

import pytest
import torch
import torch.distributed as dist

import dryrun


@pytest.fixture
def transferred():
    with dryrun.simulate(transfer=True, cards=8) as run:
        yield run


def test_a_default_device_applies_in_a_fresh_process(shell):
    # PyTorch lists its factories once, so an earlier test would hide the fault.
    result = shell.run(
        """
        import torch
        with torch.device("cuda"): layer = torch.nn.Linear(16384, 16384, bias=False)
        with torch.device("meta"): shapes = torch.empty(2**40)
        torch.set_default_device("cuda")
        print(layer.weight.device, shapes.device, torch.ones(2).device, torch.get_default_device())
        """,
        "--transfer",
    )
    assert result.stdout == "npu:0 meta npu:0 npu:0\n", result.stderr
    assert int(result.report["ranks"][0]["peak"]["parameter_bytes"]) == pytest.approx(2**30, 1e-4)


def saved(tensor):
    torch.save(tensor, file := io.BytesIO())
    return io.BytesIO(file.getvalue())


def saved_on_cuda():
    """The older format, where a tag of the same length can be changed in place."""
    torch.save(torch.ones(2, device="npu"), file := io.BytesIO(), _use_new_zipfile_serialization=0)
    return io.BytesIO(file.getvalue().replace(b"\x05\0\0\0npu:0", b"\x06\0\0\0cuda:0"))


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.fft.fftfreq(8, device="cuda"),
        lambda: torch.UntypedStorage(16, device="cuda"),
        lambda: torch.load(saved(torch.ones(2)), map_location="cuda:0"),
        lambda: torch.load(saved(torch.ones(2)), map_location={"cpu": "cuda:0"}),
        lambda: torch.load(saved(torch.ones(2)), map_location=lambda data, _: data.cuda()),
        lambda: torch.load(saved_on_cuda(), weights_only=False),
        lambda: torch.nn.LazyLinear(4).to("cuda")(torch.ones(2, device="cuda")),
    ],
)
def test_what_names_cuda_is_on_the_npu(transferred, make):
    assert make().device == torch.device("npu:0")


def test_broadcast_though_an_npu_has_no_capability(transferred):
    dist.init_process_group("nccl")
    dist.broadcast(values := torch.tensor([3, 4], device="cuda"), 0)
    assert values.tolist() == [3, 4] and torch.cuda.get_device_capability() is None


def test_compile_under_autocast(transferred):
    layer = torch.nn.Linear(64, 64).to("cuda")

    @torch.compile(fullgraph=True)
    def forward(inputs):
        return layer(inputs + torch.ones(64, device="cuda"))

    with torch.autocast("cuda", torch.bfloat16):
        output = forward(torch.randn(8, 64, device="cuda"))
    output.sum().backward()
    assert (output.dtype, layer.weight.grad.device.type) == (torch.bfloat16, "npu")
    assert [event.kind for event in transferred.report.compilations.graphs] == ["graph"]
