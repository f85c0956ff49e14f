"""Operators as Ascend runs them. Shapes and saved tensors are from op-plugin's definitions."""

import pytest
import torch
from torch.nn import functional as F

import dryrun

MIB = 2**20
HALF, FLOAT, INT = torch.float16, torch.float32, torch.int32


@pytest.fixture(autouse=True)
def npu(card):
    import torch_npu

    return torch_npu


def x(*shape, dtype=HALF):
    return torch.empty(shape, dtype=dtype, device="npu", requires_grad=dtype.is_floating_point)


def described(tensors):
    return [(tuple(t.shape), t.dtype) for t in tensors if isinstance(t, torch.Tensor)]


def saved_by(function):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        result = function()
    return result, [entry for entry in described(saved) if entry[0] != (0,)]


def findings(run):
    return {finding.kind: finding for finding in run.report.findings}


def test_causal_attention_saves_statistics_and_a_fixed_triangle():
    q, k, v = x(2, 8, 100, 64), x(2, 2, 100, 64), x(2, 2, 100, 64)
    output, saved = saved_by(
        lambda: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    )
    statistics = ((2, 8, 100, 8), FLOAT)
    assert saved == [
        *described([q, k, v]),
        ((2048, 2048), torch.bool),
        statistics,
        statistics,
        *described([q]),
    ]
    output.sum().backward()
    assert described([q.grad, k.grad, v.grad]) == described([q, k, v])


@pytest.mark.parametrize(
    ("given", "kept"), [((2, 1, 16, 16),) * 2, ((16, 16),) * 2, ((2, 1, 1, 16), (2, 4, 16, 16))]
)
def test_a_bool_mask_is_inverted_and_perhaps_expanded(given, kept):
    q, mask = x(2, 4, 16, 32), x(*given, dtype=torch.bool)
    assert (kept, torch.bool) in saved_by(lambda: F.scaled_dot_product_attention(q, q, q, mask))[1]


def test_a_float_mask_makes_attention_quadratic(card):
    q = x(1, 8, 1024, 64)
    F.scaled_dot_product_attention(q, q, q, x(1024, 1024).detach())
    finding = findings(card)["quadratic_attention"]
    assert finding.bytes == 8 * 1024 * 1024 * 4
    assert "float mask" in finding.message and finding.location.startswith(__file__)


def test_the_first_generation_has_no_fused_attention_and_no_bf16():
    with dryrun.simulate("910a", unsupported="report") as run:
        q = x(1, 2, 64, 64, dtype=torch.bfloat16)
        F.scaled_dot_product_attention(q, q, q)
        assert not torch.npu.is_bf16_supported()
    assert {"quadratic_attention", "bfloat16"} <= set(findings(run))


def test_dropout_keeps_a_bit_mask_on_a_second_stream():
    source = x(1000)
    output, saved = saved_by(lambda: F.dropout(source, 0.1))
    assert saved == [((128,), torch.uint8)]
    assert len({segment["stream"] for segment in torch.npu.memory_snapshot()}) == 2
    output.sum().backward()
    assert source.grad.shape == (1000,)
    assert F.dropout(source, 0.0) is source


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((2, 1, 5, 6), (3, 6, 7)),
        ((6,), (3, 6, 7)),
        ((3, 5, 6), (6,)),
        ((5, 6), (3, 6, 7)),
        ((6,), (6,)),
    ],
)
def test_matmul_saves_its_inputs_as_given(left, right):
    a, b = x(*left), x(*right)
    output, saved = saved_by(lambda: a @ b)
    assert sorted(saved) == sorted(described([a, b]))
    assert output.shape == (torch.empty(left) @ torch.empty(right)).shape
    output.sum().backward()
    assert described([a.grad, b.grad]) == described([a, b])


def test_a_gradient_penalty_differentiates_matmul_twice():
    source, weight = x(2, 8, 64), x(64, 32)
    (gradient,) = torch.autograd.grad((source @ weight).tanh().sum(), source, create_graph=True)
    gradient.norm().backward()
    assert weight.grad.shape == (64, 32)


@pytest.mark.filterwarnings("ignore:Device do not support double")
def test_float64_and_cpu_fallbacks_are_findings(card):
    assert x(4).double().dtype == FLOAT
    x(4, dtype=FLOAT).lgamma()
    assert {"float64", "cpu_fallback"} == set(findings(card))


OPTIONS, ENDS = (None, None, None, 1.0, 1.0, 9, 9, 0, None), torch.tensor([4, 9])
TRAINED = {
    "npu_rms_norm": (
        lambda: (x(2, 5, 64), x(64)),
        [((2, 5, 64), HALF), ((2, 5, 1), FLOAT)],
        [((2, 5, 64), HALF), ((64,), HALF), ((2, 5, 1), FLOAT)],
    ),
    "npu_rotary_mul": (
        lambda: (x(2, 5, 4, 8), x(1, 5, 1, 8), x(1, 5, 1, 8)),
        [((2, 5, 4, 8), HALF)],
        [((2, 5, 4, 8), HALF), ((1, 5, 1, 8), HALF), ((1, 5, 1, 8), HALF)],
    ),
    "npu_swiglu": (lambda: (x(3, 8),), [((3, 4), HALF)], [((3, 8), HALF)]),
    "npu_geglu": (lambda: (x(3, 8),), [((3, 4), HALF)] * 2, [((3, 8), HALF), ((3, 4), HALF)]),
    "npu_gelu": (lambda: (x(3),), [((3,), HALF)], [((3,), HALF)]),
    "npu_fast_gelu": (lambda: (x(3),), [((3,), HALF)], [((3,), HALF)]),
    "fast_gelu": (lambda: (x(3),), [((3,), HALF)], [((3,), HALF)]),
    "npu_scaled_masked_softmax": (
        lambda: (x(1, 2, 32, 32), x(1, 1, 32, 32, dtype=torch.bool), 0.5),
        [((1, 2, 32, 32), HALF)],
        [((1, 2, 32, 32), HALF), ((1, 1, 32, 32), torch.bool)],
    ),
    "npu_cross_entropy_loss": (
        lambda: (x(6, 10), x(6, dtype=torch.int64)),
        [((1,), HALF), ((6, 10), HALF), ((0,), HALF), ((0,), HALF)],
        [((6, 10), HALF), ((6,), torch.int64)],
    ),
    "npu_moe_token_permute": (
        lambda: (x(6, 16), x(6, 2, dtype=INT)),
        [((12, 16), HALF), ((12,), INT)],
        [((12,), INT)],
    ),
    "npu_fusion_attention": (
        lambda: (x(7, 2, 256), x(9, 2, 128), x(9, 2, 64), 4, "SBH"),
        [((7, 2, 128), HALF), ((2, 4, 7, 8), FLOAT), ((2, 4, 7, 8), FLOAT), ((0,), HALF)],
        [
            ((7, 2, 256), HALF),
            ((9, 2, 128), HALF),
            ((9, 2, 64), HALF),
            *[((2, 4, 7, 8), FLOAT)] * 2,
            ((7, 2, 128), HALF),
        ],
    ),
    "npu_fusion_attention_v3": (
        lambda: (x(9, 4, 8), x(9, 4, 8), x(9, 4, 8), 4, "TND", *OPTIONS, ENDS, ENDS),
        [((9, 4, 8), HALF), *[((9, 4, 8), FLOAT)] * 2, ((0,), HALF), *[((1,), torch.int64)] * 2],
        [
            *[((9, 4, 8), HALF)] * 3,
            *[((9, 4, 8), FLOAT)] * 2,
            ((9, 4, 8), HALF),
            *[((2,), torch.int64)] * 2,
        ],
    ),
}


@pytest.mark.parametrize("name", TRAINED)
def test_fused_training_operators(npu, name):
    make, outputs, expected_saved = TRAINED[name]
    arguments = make()
    result, saved = saved_by(lambda: getattr(npu, name)(*arguments))
    results = result if isinstance(result, tuple) else (result,)
    assert (described(results), saved) == (outputs, expected_saved)
    results[0].sum().backward()
    leaves = [leaf for leaf in arguments if getattr(leaf, "requires_grad", False)]
    assert described(leaf.grad for leaf in leaves) == described(leaves)


@torch.no_grad()
def test_fused_inference_operators(npu):
    q, cache = x(2, 8, 5, 64), x(100, 128, 128)
    assert npu.npu_prompt_flash_attention(q, q, q, num_heads=8, input_layout="BNSD_BSND").shape == (
        2,
        5,
        8,
        64,
    )
    quantised = npu.npu_incre_flash_attention(
        q, q, q, num_heads=8, input_layout="BNSD", quant_scale2=x(1)
    )
    assert described([quantised]) == [((2, 8, 5, 64), torch.int8)]
    paged = npu.npu_fused_infer_attention_score(
        x(7, 8, 64),
        cache,
        cache,
        num_heads=8,
        num_key_value_heads=2,
        input_layout="TND",
        block_table=x(2, 4, dtype=INT),
        softmax_lse_flag=True,
    )
    assert described(paged) == [((7, 8, 64), HALF), ((7, 8, 1), FLOAT)]
    assert described(npu.npu_add_rms_norm(x(3, 8), x(3, 8), x(8)))[1:] == [
        ((3, 1), FLOAT),
        ((3, 8), HALF),
    ]
    assert described(npu.npu_dynamic_quant(x(3, 8))) == [((3, 8), torch.int8), ((3,), FLOAT)]


@torch.no_grad()
def test_fused_expert_operators(npu):
    scores, experts, rows = npu.npu_moe_gating_top_k_softmax(x(8, 4), None, 2)
    assert described([scores, experts, rows]) == [((8, 2), HALF), ((8, 2), INT), ((8, 2), INT)]
    assert experts.flatten().bincount().tolist() == [4] * 4
    routed = npu.npu_moe_init_routing(x(8, 32), rows, experts, 6)
    assert described(routed) == [((12, 32), HALF), ((16,), INT), ((16,), INT)]
    ends = torch.tensor([4, 12], device="npu")
    (joined,) = npu.npu_grouped_matmul(
        [x(12, 32)], [x(2, 32, 16)], group_list=ends, split_item=2, group_type=0
    )
    assert joined.shape == (12, 16)
    parts = npu.npu_grouped_matmul(
        [x(12, 32)], [x(32, 16), x(32, 24)], group_list=[4, 12], split_item=1
    )
    assert [part.shape for part in parts] == [(4, 16), (8, 24)]


@torch.no_grad()
def test_fused_adam_updates_in_place_and_needs_out(npu):
    state = (x(64), x(64), x(64))
    settings = (0.9, 0.99, 1e-3, 0.1, 0.9, 0.99, 1e-8, x(64), None, False, False)
    assert all(
        a is b for a, b in zip(npu.npu_apply_adam_w(*settings, out=state), state, strict=True)
    )
    with pytest.raises(RuntimeError, match="out="):
        npu.npu_apply_adam_w(*settings)


def test_an_unknown_name_says_how_to_describe_it(npu):
    with pytest.raises(AttributeError, match="register_fake"):
        npu.npu_doubling  # noqa: B018
    torch.library.define("npu::npu_doubling", "(Tensor x) -> Tensor")
    torch.library.register_fake("npu::npu_doubling", lambda x: x.new_empty(2 * len(x)))
    assert npu.npu_doubling(x(3).detach()).shape == (6,)


def test_a_fake_kernel_replaces_a_users_own():
    @torch.library.custom_op("mine::launch", mutates_args=())
    def launch(source: torch.Tensor) -> torch.Tensor:
        if source.is_npu:
            raise OSError("no CANN here")
        return source + 1

    @torch.library.custom_op("mine::undescribed", mutates_args=())
    def undescribed(source: torch.Tensor) -> torch.Tensor:
        return source + 1

    launch.register_fake(lambda source: source.new_empty(MIB))
    assert launch(torch.ones(1, device="npu")).shape == (MIB,)
    assert launch(torch.ones(1)).item() == undescribed(torch.ones(1, device="npu")).item() == 2
