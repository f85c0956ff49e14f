"""Internal formats. Sizes are derived by hand from torch_npu's formulas."""

import copy
import io

import pytest
import torch
from torch import nn

import dryrun


@pytest.fixture(autouse=True)
def npu(card):
    import torch_npu

    torch.npu.config.allow_internal_format = True
    return torch_npu


def stored(tensor):
    return tensor.untyped_storage().nbytes()


@pytest.mark.parametrize(
    ("shape", "dtype", "target", "size"),
    [
        ((1000, 4100), torch.float16, 29, 8_289_792),
        ((1000, 4100), torch.int8, 29, 4_161_024),
        ((8, 3, 224, 224), torch.float16, 3, 12_845_056),
        ((64, 3, 7, 7), torch.float32, 4, 200_704),
        ((100,), torch.float32, 3, 448),
        ((2, 3, 4, 5, 6), torch.float16, 32, 2 * 4 * 5 * 6 * 16 * 2),
        ((2, 3, 4, 5, 6), torch.float16, 33, 4 * 5 * 6 * 256 * 2),
    ],
)
def test_a_cast_pads_the_storage_and_keeps_the_shape(npu, shape, dtype, target, size):
    plain = torch.empty(shape, dtype=dtype, device="npu")
    cast = npu.npu_format_cast(plain, target)
    assert (npu.get_npu_format(cast), stored(cast), cast.shape) == (target, size, shape)
    assert npu.npu_format_cast(cast, target) is cast
    assert npu.npu_format_cast_(plain, cast) is plain and stored(plain) == size


def test_values_and_gradients_pass_through_a_cast(npu):
    source = torch.arange(6.0, device="npu").view(2, 3).requires_grad_()
    cast = npu.npu_format_cast(source, npu.Format.FRACTAL_NZ)
    cast.sum().backward()
    assert cast.tolist() == [[0, 1, 2], [3, 4, 5]] and source.grad.shape == (2, 3)


@pytest.mark.filterwarnings("ignore:Cannot create tensor with internal format")
def test_a_disallowed_format_gives_the_base_one(npu):
    torch.npu.config.allow_internal_format = False
    cast = npu.npu_format_cast(torch.empty(5, 5, device="npu"), 29)
    assert (npu.get_npu_format(cast), stored(cast)) == (npu.Format.ND, 100)


@pytest.mark.parametrize(("device", "expected"), [("910b3", [0, 0, 2, 2]), ("910a", [4, 0, 3, 2])])
def test_moving_a_module_converts_weights_where_jit_is_the_default(npu, device, expected):
    with dryrun.simulate(device):
        for move in (nn.Module.npu, lambda model: model.to("npu")):
            layers = (
                nn.Conv2d(3, 8, 3),
                nn.Conv2d(8, 8, 3, groups=2),
                nn.BatchNorm2d(8),
                nn.Linear(8, 8),
            )
            model = move(nn.Sequential(*layers))
            assert [npu.get_npu_format(layer.weight) for layer in model] == expected
            model(torch.randn(2, 3, 12, 12, device="npu")).sum().backward()


def test_linear_weights_convert_on_request(npu):
    torch.npu.set_mm_bmm_format_nd(False)
    assert npu.get_npu_format(nn.Linear(8, 8).npu().weight) == 29


def test_preparing_twice_changes_nothing(npu):
    layers = (
        nn.Linear(20, 20),
        nn.Conv1d(3, 5, 7),
        nn.ConvTranspose1d(3, 5, 7),
        nn.Conv1d(4, 4, 3, groups=4),
    )
    model = nn.Sequential(*layers).npu()
    torch.npu.set_compile_mode(jit_compile=True)
    torch.npu.config.allow_internal_format = False
    dryrun.prepare_for_inference(model, torch.bfloat16)
    assert torch.npu.is_jit_compile_false()
    assert [npu.get_npu_format(layer.weight) for layer in model] == [29, 4, 4, 2]
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}
    requests = torch.npu.memory_stats()["allocation.all.allocated"]
    dryrun.prepare_for_inference(model, torch.bfloat16)
    assert torch.npu.memory_stats()["allocation.all.allocated"] == requests


def reloaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
@pytest.mark.parametrize("target", [0, 2, 3, 29])
def test_a_format_survives_a_copy(npu, duplicate, target):
    values = torch.arange(24.0).view(1, 2, 3, 4)
    tensor = npu.npu_format_cast(values.npu(), target)
    copied = duplicate(tensor)
    assert (npu.get_npu_format(copied), stored(copied)) == (target, stored(tensor))
    assert copied.data_ptr() != tensor.data_ptr() and copied.tolist() == values.tolist()
    weight = duplicate(nn.Parameter(tensor))
    assert npu.get_npu_format(weight) == target and weight.requires_grad


def test_a_tensor_is_made_in_its_format_and_loads_on_the_host(npu):
    tensor = npu.empty_with_format((1000, 4100), dtype=torch.half, device="npu", acl_format=29)
    assert (npu.get_npu_format(tensor), stored(tensor)) == (29, 8_289_792)
    assert reloaded(tensor, map_location="cpu").shape == (1000, 4100)


def test_a_host_tensor_loads_onto_the_card():
    assert reloaded(torch.ones(2), map_location="npu").is_npu
