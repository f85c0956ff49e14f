"""Fused operators under --compute, against the same mathematics in plain PyTorch on the CPU."""

import pytest
import torch
from torch.nn import functional
from torch.nn.functional import scaled_dot_product_attention as attention
from torch.testing import assert_close

import dryrun

npu = torch.ops.npu
ROUTES = [[1, 0], [2, 1], [0, 2], [1, 2]]
TARGETS = [0, 3, -100, 2]


@pytest.fixture(autouse=True, scope="module")
def _outer_run():
    """A run starts far sooner inside another."""
    with dryrun.simulate():
        yield


def on(x, values, **options):
    return torch.tensor(values, device=x.device, **options)


def future(x, rows, columns, shift=0):
    return torch.ones(rows, columns, dtype=torch.bool, device=x.device).triu(1 + shift)


def by_heads(x, size=16):
    return x.unflatten(-1, (-1, size)).transpose(1, 2)


def each_sequence(q, k, v):
    parts = zip(*(each.transpose(0, 1).split([2, 4], 1) for each in (q, k, v)), strict=True)
    return torch.cat([attention(*part, is_causal=True) for part in parts], 1).transpose(0, 1)


def through_experts(x, odds):
    routed, places = npu.npu_moe_token_permute(x, on(x, ROUTES, dtype=torch.int32))
    factors = on(x, sorted(expert for route in ROUTES for expert in route), dtype=x.dtype)
    return npu.npu_moe_token_unpermute(routed * factors[:, None], places, odds)


def rotated(x, cos, sin):
    turned = torch.complex(*x.chunk(2, -1)) * 1j
    return x * cos + torch.cat([turned.real, turned.imag], -1) * sin


# The operator, its mathematics, and the inputs' shapes.
DIFFERENTIABLE = {
    "rms_norm": (
        lambda x, g: npu.npu_rms_norm(x, g, 1e-3)[0],
        lambda x, g: functional.rms_norm(x, [8], g, 1e-3),
        [(2, 3, 8), (8,)],
    ),
    "rotary": (lambda *x: npu.npu_rotary_mul(*x), rotated, [(2, 3, 2, 8)] * 3),
    "swiglu": (
        lambda x: npu.npu_swiglu(x),
        lambda x: functional.silu(x[:, :4]) * x[:, 4:],
        [(3, 8)],
    ),
    "geglu": (
        lambda x: npu.npu_geglu(x)[0],
        lambda x: x[:, :4] * functional.gelu(x[:, 4:], approximate="tanh"),
        [(3, 8)],
    ),
    "gelu": (lambda x: npu.npu_gelu(x), functional.gelu, [(9,)]),
    "mish": (lambda x: npu.npu_mish(x), functional.mish, [(9,)]),
    "silu": (lambda x: npu.npu_silu(x), functional.silu, [(9,)]),
    "masked_softmax": (
        lambda x: npu.npu_scaled_masked_softmax(x, future(x, 32, 32)[None, None], 0.5),
        lambda x: (x / 2).masked_fill(future(x, 32, 32), -torch.inf).softmax(-1),
        [(1, 2, 32, 32)],
    ),
    "cross_entropy": (
        lambda x: npu.npu_cross_entropy_loss(x, on(x, TARGETS))[0][0],
        lambda x: functional.cross_entropy(x, on(x, TARGETS)),
        [(4, 5)],
    ),
    "experts": (
        through_experts,
        lambda x, odds: x * (odds * on(x, ROUTES)).sum(1, keepdim=True),
        [(4, 16), (4, 2)],
    ),
    "causal_attention_with_shared_heads": (
        *[lambda *x: attention(*x, is_causal=True, enable_gqa=True)] * 2,
        [(2, 4, 5, 16), (2, 2, 5, 16), (2, 2, 5, 16)],
    ),
    "masked_attention": (
        *[lambda *x: attention(*x, attn_mask=~future(x[0], 3, 5, 1), scale=0.3)] * 2,
        [(2, 2, 3, 16), (2, 2, 5, 16), (2, 2, 5, 16)],
    ),
    "attention_aligned_with_the_last_key": (
        lambda *x: by_heads(
            npu.npu_fusion_attention(
                *x, 2, "BSH", atten_mask=future(x[0], 2048, 2048), scale=0.25, sparse_mode=3
            )[0]
        ),
        lambda *x: attention(*map(by_heads, x), attn_mask=~future(x[0], 3, 5, 2)),
        [(2, 3, 32), (2, 5, 32), (2, 5, 32)],
    ),
    "packed_attention": (
        lambda *x: npu.npu_fusion_attention(
            *x,
            2,
            "TND",
            atten_mask=future(x[0], 2048, 2048),
            scale=0.25,
            sparse_mode=2,
            actual_seq_qlen=[2, 6],
            actual_seq_kvlen=[2, 6],
        )[0],
        each_sequence,
        [(6, 2, 16)] * 3,
    ),
}


def paged(q, k, v):
    """The item's 130 keys lie in pages 1 and 0, of 128 each."""
    return npu.npu_fused_infer_attention_score(
        q,
        k,
        v,
        block_table=on(q, [[1, 0]], dtype=torch.int32),
        block_size=128,
        actual_seq_lengths_kv=[130],
        num_heads=2,
        scale=0.25,
    )[0]


def unpaged(q, k, v):
    k, v = (each.flip(0).view(1, 256, 32)[:, :130] for each in (k, v))
    return attention(*map(by_heads, (q, k, v))).transpose(1, 2).flatten(2)


def through_atb(q, k, v):
    """Five tokens are written to the cache's second page, and then attended to."""
    caches, output = [k.new_zeros(2, 128, 2, 16) for _ in "kv"], torch.empty_like(q)
    slots = torch.arange(128, 133, device=q.device).int()
    torch.ops.atb._npu_reshape_and_cache(k, v, *caches, slots)
    places = on(q, [[1]], dtype=torch.int32), torch.tensor([5], dtype=torch.int32)
    torch.ops.atb._npu_paged_attention(q, *caches, 2, 2, 0.25, *places, output)
    return output


def int8(x):
    return (4 * x).round().to(torch.int8)


FOR_INFERENCE = {
    "atb": (
        through_atb,
        lambda *x: attention(*(each.transpose(0, 1) for each in x)).transpose(0, 1),
        [(1, 2, 16), (5, 2, 16), (5, 2, 16)],
    ),
    "mrope": (
        lambda q, table: npu.npu_mrope(on(q, [2, 0]), q, q, table, 64)[0],
        lambda q, table: rotated(q, *(half.repeat(1, 2) for half in table[[2, 0]].chunk(2, 1))),
        [(2, 64), (3, 64)],
    ),
    "quant_matmul": (
        lambda x, w, s: npu.npu_quant_matmul(int8(x), int8(w), s.float(), output_dtype=torch.half),
        lambda x, w, s: int8(x).float() @ int8(w).float() * s,
        [(3, 32), (32, 16), (16,)],
    ),
    "weight_quant": (
        lambda x, w, s: npu.npu_weight_quant_batchmatmul(x, int8(w), s),
        lambda x, w, s: x @ (int8(w) * s).half().float(),
        [(3, 32), (32, 16), (16,)],
    ),
    "routing": (
        lambda x: npu.npu_moe_init_routing_v2(x, on(x, ROUTES, dtype=torch.int32), expert_num=3)[0],
        lambda x: x[[0, 2, 0, 1, 3, 1, 2, 3]],
        [(4, 16)],
    ),
    "paged_attention": (paged, unpaged, [(1, 1, 32), (2, 128, 32), (2, 128, 32)]),
    "prompt_attention": (
        lambda *x: npu.npu_prompt_flash_attention(
            *x, atten_mask=future(x[0], 16, 16), num_heads=2, scale_value=0.25, input_layout="BNSD"
        ),
        lambda *x: attention(*x, is_causal=True),
        [(2, 2, 16, 16)] * 3,
    ),
    "incremental_attention": (
        lambda *x: npu.npu_incre_flash_attention(
            *x, actual_seq_lengths=[3, 3], num_heads=2, scale_value=0.25, input_layout="BNSD"
        ),
        lambda q, k, v: attention(q, k[:, :, :3], v[:, :, :3]),
        [(2, 2, 1, 16), (2, 2, 5, 16), (2, 2, 5, 16)],
    ),
    "grouped_matmul": (
        lambda x, w: npu.npu_grouped_matmul(
            [x], [w], group_list=on(x, [1, 4]), split_item=2, group_type=0
        )[0],
        lambda x, w: torch.cat([x[:1] @ w[0], x[1:] @ w[1]]),
        [(4, 16), (2, 16, 16)],
    ),
    "add_rms_norm": (
        lambda x, y, g: npu.npu_add_rms_norm(x, y, g)[0],
        lambda x, y, g: functional.rms_norm(x + y, [16], g, 1e-6),
        [(3, 16), (3, 16), (16,)],
    ),
    "gating": (
        lambda x: npu.npu_moe_gating_top_k_softmax(x, None, 2)[0],
        lambda x: x.softmax(-1).topk(2).values,
        [(3, 8)],
    ),
    "dynamic_quant": (
        lambda x: torch.mul(*(each.t() for each in npu.npu_dynamic_quant(x))).t(),
        lambda x: x,
        [(3, 32)],
    ),
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_values_and_gradients(computing, name):
    *functions, shapes = DIFFERENTIABLE[name]
    inputs, results = [torch.randn(shape) for shape in shapes], []
    for function, device in zip(functions, ("npu", "cpu"), strict=True):
        leaves = [each.to(device).requires_grad_() for each in inputs]
        output = function(*leaves)
        results.append([output, *torch.autograd.grad(output.sin().sum(), leaves)])
    assert_close(*results, check_device=False, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", FOR_INFERENCE)
def test_values_in_half_precision(computing, name):
    operator, mathematics, shapes = FOR_INFERENCE[name]
    inputs = [torch.randn(shape).half() for shape in shapes]
    with torch.inference_mode():
        found = operator(*(each.npu() for each in inputs)).float().cpu()
    assert_close(found, mathematics(*(each.float() for each in inputs)), rtol=2e-2, atol=2e-2)


def test_attention_drops_the_same_weights_in_both_passes(computing):
    """With the identity for values, the output is the weights, and so is the values' gradient."""
    q, k = torch.randn(2, 1, 1, 16, 16).npu()
    v = torch.eye(16)[None, None].npu().requires_grad_()
    weights = attention(q, k, v, dropout_p=0.5)
    weights.backward(v.detach())
    assert 64 < (weights == 0).sum() < 192
    assert_close(v.grad, weights.mT)


def test_fused_adam_w_is_pytorchs(computing):
    import torch_npu

    weight = torch.nn.Parameter(torch.randn(8))
    state = [weight.detach().npu(), torch.zeros(8).npu(), torch.zeros(8).npu()]
    optimizer = torch.optim.AdamW([weight], lr=0.1, weight_decay=0.2)
    for step in range(3):
        weight.grad = torch.randn(8)
        optimizer.step()
        settings = 0.9**step, 0.999**step, 0.1, 0.2, 0.9, 0.999, 1e-8
        torch_npu.npu_apply_adam_w(*settings, weight.grad.npu(), None, False, False, out=state)
    assert_close(state[0].cpu(), weight.detach())


def test_an_argument_that_a_reference_lacks_is_not_passed_over(computing):
    x = torch.randn(4, 5).npu()
    npu.npu_cross_entropy_loss(x, on(x, TARGETS), lse_square_scale_for_zloss=0.1)[0].item()
    assert computing.report.host_reads[-1].guessed
    assert any("lse_square_scale_for_zloss" in note for note in computing.report.notes)


def test_the_parts_of_sync_batch_norm_give_the_norm_of_the_whole_batch(computing):
    x, gradient = torch.randn(5, 3, 4, requires_grad=True), torch.randn(5, 3, 4)
    layer = torch.nn.BatchNorm1d(3)
    torch.nn.init.normal_(layer.weight)
    running = [each.npu() for each in (layer.running_mean, layer.running_var)]
    expected = layer(x)
    expected.backward(gradient)

    whole, weight, bias = (each.detach().npu() for each in (x, layer.weight, layer.bias))
    parts = [torch.batch_norm_stats(part, layer.eps) for part in whole.split([2, 3])]
    counts = torch.tensor([8.0, 12.0]).npu()
    statistics = torch.batch_norm_gather_stats_with_counts(
        whole, *map(torch.stack, zip(*parts, strict=True)), *running, 0.1, layer.eps, counts
    )
    output = torch.batch_norm_elemt(whole, weight, bias, *statistics, layer.eps)
    given = (gradient.npu(), whole, *statistics, weight)
    *sums, of_weight, of_bias = torch.batch_norm_backward_reduce(*given, True, True, True)
    of_x = torch.batch_norm_backward_elemt(*given, *sums, counts.int())
    torch.testing.assert_close(
        [each.cpu() for each in (output, of_x, of_weight, of_bias, running[1])],
        [expected, x.grad, layer.weight.grad, layer.bias.grad, layer.running_var],
    )
