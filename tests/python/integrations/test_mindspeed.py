"""The substitutes for MindSpeed's extensions. benchmarks/mindspeed_cases.py runs the real thing."""

import pytest
import torch


@pytest.fixture
def load():
    def extension(name):
        from dryrun.integrations.mindspeed import builders

        return builders._Extension(name)

    return extension


def leaf(*shape):
    return torch.randn(shape, dtype=torch.bfloat16).npu().requires_grad_()


def test_rotation_keeps_no_input_for_backward(card, load):
    rotate = load("npu_rotary_position_embedding").npu_rotary_position_embedding
    x, angles = leaf(512, 1, 8, 128), leaf(512, 1, 1, 128).detach()
    before = torch.npu.memory_allocated()
    rotated = rotate(x * 2, angles, angles)
    assert torch.npu.memory_allocated() - before == x.nbytes + 512
    rotated.sum().backward()
    assert x.grad.shape == x.shape


def test_rotations_gradient_is_that_of_the_plain_formula(computing, load):
    rotate = load("npu_rotary_position_embedding").npu_rotary_position_embedding
    x, cos, sin = (torch.randn(4, 1, heads, 8) for heads in (2, 1, 1))
    there = x.npu().requires_grad_()
    rotate(there, cos.npu(), sin.npu()).square().sum().backward()
    x.requires_grad_()
    (x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin).square().sum().backward()
    torch.testing.assert_close(there.grad.cpu(), x.grad)


def test_grouped_products_and_their_gradients(computing, load):
    grouped = load("grouped_matmul")
    x, weight, gradient = torch.randn(6, 4), torch.randn(2, 4, 3), torch.randn(6, 3)
    ends = torch.tensor([2, 6]).npu()
    [result] = grouped.npu_gmm([x.npu()], [weight.npu()], [], ends, 0, 0)
    [of_x], [of_weight], _ = grouped.npu_gmm_backward(
        [gradient.npu()], [x.npu()], [weight.npu()], ends, 0
    )
    x.requires_grad_(), weight.requires_grad_()
    expected = torch.cat([x[:2] @ weight[0], x[2:] @ weight[1]])
    expected.backward(gradient)
    torch.testing.assert_close(
        [each.cpu() for each in (result, of_x, of_weight)], [expected.detach(), x.grad, weight.grad]
    )


def test_reusing_memory_frees_it_under_all_views(card, load):
    master = torch.empty(2**20, device="npu")
    weights = torch.empty(2**20, dtype=torch.bfloat16, device="npu")
    view = weights[16:]
    load("algorithm").reuse_data_ptr(weights, master, 2**20)
    assert torch.npu.memory_allocated() == master.nbytes + 512
    assert view.data_ptr() == master.data_ptr() + 2**21 + 32
    with pytest.raises(RuntimeError, match="Offsets overflow"):
        load("algorithm").reuse_data_ptr(weights, master, 2**20 + 1)


def test_what_is_not_simulated_is_named_when_it_is_used(card, load):
    extension = load("adaptive_cp")
    with pytest.raises(NotImplementedError, match="coarsen_mask of MindSpeed's extension adaptive"):
        extension.coarsen_mask()
