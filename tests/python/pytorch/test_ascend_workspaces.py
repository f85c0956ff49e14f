"""The scratch memory of single calls on a 910B3.

A figure in digits is a real card's. The others are worked out by hand from CANN's kernels.
"""

import pytest

import dryrun

KIB, MIB = 2**10, 2**20
# The reserve that kernels in Ascend C ask for, and the counts of cube and vector cores.
L, C, V = 16 * MIB, 20, 40
N = 2**20


def slots(*sizes):
    return sum((size + 32 + 511) // 512 * 512 for size in sizes)


def scratch_of(call, stack="cann-9.2"):
    """The most that `call` holds beyond what it returns. Every tensor that it makes stays alive."""
    with dryrun.simulate("910b3", stack=stack):
        import torch
        import torch_npu

        kept = []

        def make(dtype):
            def empty(*shape):
                kept.append(torch.empty(shape, dtype=dtype, device="npu"))
                return kept[-1]

            return empty

        dtypes = ("bfloat16", "float16", "float32", "int32", "int64", "bool")
        names = ("bf16", "fp16", "fp32", "int32", "int64", "flags")
        given = {name: make(getattr(torch, each)) for name, each in zip(names, dtypes, strict=True)}
        given |= {"torch": torch, "F": torch.nn.functional, "aten": torch.ops.aten, "N": N}
        kept.append(eval(call, given | {"npu": torch_npu}))
        # A block that a second stream used counts as held until the cache is next swept.
        torch.npu.empty_cache()
        stats = torch.npu.memory_stats()
        return stats["requested_bytes.all.peak"] - stats["requested_bytes.all.current"]


PRODUCTS = [
    ("bf16(4096, 1024) @ bf16(151936, 1024).t()", 20_972_032),
    ("bf16(4096, 151936) @ bf16(151936, 1024)", 1_282_408_960),
    ("bf16(4096, 151936).t() @ bf16(4096, 1024)", 1_564_214_784),
    ("bf16(4096, 4096) @ bf16(4096, 1024)", 0),
    ("fp32(32, 4096) @ fp32(4096, 9216)", 0),
    ("fp32(32, 4096).t() @ fp32(32, 9216)", 20_972_032),
    # Llama-3-8B's head, then a short inner length, rows of 2,056 bytes, and a sliced operand.
    (
        "bf16(8192, 128256).t() @ bf16(8192, 4096)",
        slots(2 * 8192 * 128256, 2 * 8192 * 4096, 2 * 128256 * 4096),
    ),
    ("bf16(4096, 100) @ bf16(100, 512)", slots(2 * 4096 * 112, 2 * 112 * 512, 2 * 4096 * 512)),
    ("bf16(2048, 1028) @ bf16(1028, 2048)", slots(20 * MIB + 2 * 2048 * 1040)),
    ("bf16(2048, 4096)[:, ::2] @ bf16(2048, 2048)", slots(8 * MIB, 20 * MIB)),
    ("torch.addmm(bf16(2048), bf16(2048, 2048), bf16(2048, 2048))", slots(20 * MIB)),
]

QKV = "*[bf16(4096, 1, 2048), bf16(4096, 1, 1024), bf16(4096, 1, 1024)]"
STATISTICS = "softmax_max=fp32(1, 16, 4096, 8), softmax_sum=fp32(1, 16, 4096, 8)"
ATTENTION = [
    (f"npu.npu_fusion_attention({QKV}, 16, 'SBH')", 69_207_040),
    (
        f"npu.npu_fusion_attention_grad({QKV}, bf16(4096, 1, 2048), 16, 'SBH', {STATISTICS}, "
        "attention_in=bf16(4096, 1, 2048))",
        174_132_736,
    ),
    (
        "npu.npu_fusion_attention(*[fp32(1, 8, 2048, 64)] * 3, 8, 'BNSD')",
        slots(L + V * (2 * MIB + 2048 * 64), 0),
    ),
    (
        "npu.npu_fusion_attention(*[bf16(1, 8, 2048, 192)] * 3, 8, 'BNSD')",
        slots(L + C * (3 * MIB + 4096 * 192), 0),
    ),
    (
        "npu.npu_fusion_attention(*[bf16(8, 16, 512, 64)] * 3, 16, 'BNSD')",
        slots(L + V * 256 * (12 * 512 + 8 * 64), 0),
    ),
    (
        "npu.npu_fusion_attention(*[bf16(1, 2048, 8, 128).transpose(1, 2)] * 3, 8, 'BNSD')",
        slots(*[4 * MIB] * 3, L + V * (MIB + 2048 * 128), 0),
    ),
    # With dropout, a mask of bits and one of bytes.
    (
        "npu.npu_fusion_attention(*[bf16(8, 16, 4099, 64)] * 3, 16, 'BNSD', keep_prob=0.9)",
        pytest.approx(128 * 4099**2 * 9 / 8 + L + V * (1536 * KIB + 2048 * 64), abs=4 * KIB),
    ),
    (
        "npu.npu_fusion_attention(*[bf16(65536, 32, 128)] * 3, 32, 'TND', keep_prob=0.9, "
        "**dict.fromkeys(['actual_seq_qlen', 'actual_seq_kvlen'], [*range(2048, 65537, 2048)]))",
        pytest.approx((512 + 4096) * MIB + L + C * 256 * (12 * KIB + 16 * 128), abs=4 * KIB),
    ),
]

ELEMENTWISE = [
    ("bf16(1024, 1024) + bf16(1024)", 0),
    ("bf16(1024, 1024).t() + 1", slots(2 * N)),
    ("bf16(1, 1024).expand(1024, 1024) * 2", slots(2 * N)),
    ("fp32(N) + bf16(N)", 0),
    ("fp32(N) * bf16(N)", 0),
    ("fp32(N) - bf16(N)", slots(4 * N)),
    ("bf16(N) * flags(N)", slots(2 * N)),
    ("int64(4096, 1).mul_(flags(4096, 1))", 33_280),
    ("torch.where(flags(N), fp32(N), bf16(N))", slots(4 * N)),
    ("bf16(N).add_(fp32(N))", slots(4 * N)),
    ("torch.sub(bf16(N), bf16(N), alpha=2)", slots(4 * N, 4 * N, 4 * N)),
    ("bf16(N).copy_(fp32(N))", 0),
    ("bf16(1024, 1024).copy_(fp32(1024, 1024).t())", slots(4 * N)),
    ("bf16(1024, 2048)[:, :1024].copy_(bf16(1024, 1024))", 0),
    ("bf16(1024, 2048)[:, :1024].copy_(fp32(1024, 1024))", slots(2 * N)),
    ("torch.cat([bf16(N)] * 32)", 0),
    ("torch.cat([bf16(N)] * 64)", pytest.approx(128 * N, abs=2 * KIB)),
    ("fp32(32, 1000).sum(0)", 1024),
    ("bf16(N).sum(dtype=torch.float32)", slots(4 * N) + 1024),
    ("flags(16384, 16384).sum()", slots(8 * 2**28) + 1024),
    ("flags(N).cumsum(0)", slots(8 * N)),
    ("fp32(4096, 1, 1024).max(-1)", 16_896),
    ("torch._foreach_sqrt([fp32(N)])", 32),
    ("torch._foreach_mul_([fp32(N)], 2)", 512),
]

LAYERS = [
    ("npu.npu_rms_norm(bf16(4096, 1024), bf16(1024))", L + 256),
    ("npu.npu_rms_norm(bf16(4096, 8, 512)[..., :128], bf16(128))", L + 256 + slots(8 * MIB)),
    (
        "npu.npu_rms_norm_backward(*[bf16(4096, 1024)] * 2, bf16(1024), fp32(4096, 1))",
        L + 32 * V,
    ),
    ("npu.npu_swiglu(bf16(4096, 6144))", L),
    ("npu.npu_rotary_mul(bf16(4096, 1, 8, 128), *[bf16(4096, 1, 1, 128)] * 2)", L),
    ("aten.native_layer_norm(fp32(64, 1024), [1024], fp32(1024), fp32(1024), 1e-5)", 512),
    ("aten.native_batch_norm(fp32(2, 8, 4, 4), *[fp32(8)] * 4, True, 0.1, 1e-5)", 16_777_728),
    ("fp32(32, 1000).log_softmax(-1)", 512),
    ("fp32(32, 1000).softmax(-1)", 0),
    ("aten.nll_loss_forward(fp32(32, 1000), int64(32), None, 1, -100)", 4000 + 2048),
    (
        "aten.nll_loss_backward(fp16(), fp16(1024, 1024), int64(1024), fp16(1024), 1, 0, fp16())",
        slots(4 * N, 4 * N, 4 * 1024),
    ),
    (
        "torch._fused_adamw_(*[[fp32(N), fp32(8)]] * 4, [], [fp32()] * 2, lr=1, beta1=0, beta2=0, "
        "weight_decay=0, eps=1, amsgrad=False, maximize=False)",
        4 + 16_777_728,
    ),
]

INDEXING = [
    ("F.embedding(int64(4096), bf16(151936, 1024))", 0),
    ("fp32(4096, 1024)[int64(4096), int64(4096)]", 0),
    (
        "aten.embedding_dense_backward(fp32(4096, 1024), int64(4096), 8192, -1, False)",
        slots(L, *[4 * 4096] * 3),
    ),
    (
        "aten.embedding_dense_backward(bf16(4096, 1024), int64(4096), 151936, -1, False)",
        slots(L + 8 * V * 1024, *[4 * 4096] * 3),
    ),
    ("fp32(1024, 1024).gather(1, int64(1024, 1024))", slots(4 * N, L)),
    ("bf16(512, 1024).gather(0, int64(4096, 1).expand(-1, 1024))", slots(8 * 4096)),
    ("fp32(1024, 1024).scatter_add_(1, int64(1024, 1024), fp32(1024, 1024))", slots(4 * N, L)),
    ("fp32(1024, 1024).sort()", slots(4 * N)),
    ("bf16(1024, 1024).sort()", slots(4 * N, 4 * N, 4 * N)),
]

# 3 channels take a block of 16 in half precision.
IMAGE, WEIGHT, FEATURES = 2 * 8 * 16 * 64 * 64, 2 * 16 * 9 * 64, 2 * 8 * 64 * 62 * 62
CONVOLUTIONS = [
    ("F.conv2d(fp16(8, 3, 64, 64), fp16(64, 3, 3, 3))", slots(IMAGE, WEIGHT, FEATURES)),
    (
        "aten.convolution_backward(fp16(8, 64, 62, 62), fp16(8, 3, 64, 64), fp16(64, 3, 3, 3), "
        "None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1, [True, True, False])",
        slots(FEATURES, IMAGE, WEIGHT, IMAGE),
    ),
    ("aten.max_pool2d_with_indices(fp32(1, 64, 122, 122), [3, 3], [2, 2], [1, 1])", 16_777_728),
    ("F.adaptive_avg_pool2d(fp32(4, 64, 32, 32), 8)", slots(4 * 2**18, L, 4 * 2**14)),
]


@pytest.mark.parametrize(
    ("call", "expected"), PRODUCTS + ATTENTION + ELEMENTWISE + LAYERS + INDEXING + CONVOLUTIONS
)
def test_scratch(call, expected):
    assert scratch_of(call) == expected


@pytest.mark.parametrize(
    ("stack", "call", "expected"),
    [
        (
            "cann-8.3",
            "aten.embedding_dense_backward(bf16(4096, 1024), int64(4096), 151936, -1, False)",
            655_937_024,
        ),
        ("cann-8.0", "F.conv2d(fp32(32, 3, 224, 224), fp32(64, 3, 11, 11), stride=4)", 0),
    ],
)
def test_scratch_of_older_stacks(stack, call, expected):
    assert scratch_of(call, stack) == expected


def test_max_pool_keeps_a_mask_in_place_of_indices(card):
    import torch

    images = torch.empty(32, 64, 55, 55, device="npu")
    _, mask = torch.ops.aten.max_pool2d_with_indices(images, [3, 3], [2, 2])
    assert mask.nbytes == 27_721_728


def test_adamw_uses_the_workspace_allocator_when_that_is_on(monkeypatch):
    monkeypatch.setenv("TASK_QUEUE_ENABLE", "2")
    assert scratch_of(LAYERS[-1][0]) == 0
