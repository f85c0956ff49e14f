"""torch_npu's own operators. Every shape is worked out by hand from op-plugin's definitions."""

import re

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F

import dryrun

DTYPES = {
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "f32": torch.float32,
    "e4m3": torch.float8_e4m3fn,
    "bool": torch.bool,
    "u8": torch.uint8,
    "i8": torch.int8,
    "i32": torch.int32,
    "i64": torch.int64,
    "u64": torch.uint64,
}
FP4, E8M0, HIF8 = 296, 293, 290
GROUP = "group_name_0"


class Call:
    """A text such as "2x3 f32" stands for a tensor, which is bf16 unless it says otherwise."""

    def __init__(self, name, /, *args, **kwargs):
        self.name, self.args, self.kwargs = name, args, kwargs

    def __repr__(self):
        return self.name

    def __call__(self, trains=False):
        import torch_npu

        self.tensors = []
        operator = torch_npu
        for part in self.name.split("."):
            operator = getattr(operator, part)
        args = self._made(list(self.args), trains)
        return operator(*args, **{k: self._made(v, trains) for k, v in self.kwargs.items()})

    def _made(self, given, trains):
        if isinstance(given, list):
            return [self._made(each, trains) for each in given]
        if not (isinstance(given, str) and given[:1].isdigit()):
            return given
        sizes, *words = given.split()
        dtype = next((DTYPES[word] for word in words if word in DTYPES), torch.bfloat16)
        shape = [int(size) for size in sizes.split("x")]
        if "transposed" in words:
            tensor = torch.empty(*shape[:-2], shape[-1], shape[-2], dtype=dtype, device="npu").mT
        else:
            tensor = torch.empty(shape, dtype=dtype, device="cpu" if "host" in words else "npu")
        self.tensors.append(tensor.requires_grad_(trains and dtype.is_floating_point))
        return tensor


def spelled(result):
    if isinstance(result, list | tuple):
        return ", ".join(map(spelled, result))
    if not isinstance(result, torch.Tensor):
        return str(result)
    name = next(name for name, dtype in DTYPES.items() if dtype == result.dtype)
    return f"{'x'.join(map(str, result.shape)) or 'scalar'} {name}".removesuffix(" bf16")


def objections(run):
    report = run.report
    return [each.message for each in report.findings] + [n for n in report.notes if "rule for" in n]


def attention(query, key=None, value=None, heads=4, layout="BNSD", **named):
    return Call(
        "npu_fusion_attention", query, key or query, value or key or query, heads, layout, **named
    )


def infer(query, key, value=None, name="", **named):
    return Call(f"npu_fused_infer_attention_score{name}", query, key, value or key, **named)


def grouped(x, weight, **named):
    usual = {"group_list": "2 i64", "split_item": 2, "group_type": 0}
    return Call("npu_grouped_matmul", [x], [weight], **{**usual, **named})


Q, TRIANGLE = "2x4x16x64", "2048x2048 bool"
PACKED = {"layout": "TND", "actual_seq_qlen": [4, 10], "actual_seq_kvlen": [4, 10]}
PREFILL = {
    "input_layout": "TND",
    "num_heads": 8,
    "num_key_value_heads": 2,
    "actual_seq_lengths": [6],
}
PAGED = {"block_table": "2x4 i32", "block_size": 128, "actual_seq_lengths_kv": [9, 9]}
CACHES = ("9x128x2x64", "9x128x2x64")
LATENT = ("6x256", "256x96", "96x768", "4x128x512", "256x576", "96", "512", "6x64", "6x64")
LATENT_CACHES = ("9x128x1x512", "9x128x1x64")
SPARSE = ("2x6x8x512", "2x99x1x512", "2x99x1x512", "2x6x1x32 i32", 0.1)
INDEXER = ("2x6x4x128", "2x99x1x128", "2x6x4")
ROUTED = ("6x64", "6x2 i32")
COUNTED = {"expert_num": 8, "expert_tokens_num_flag": True}
EXCHANGE = (GROUP, 8, 0, 32)
COUNTS = (GROUP, 8, [1] * 16, [2] * 16)

# Each of these has a derivative.
TRAINED = [
    (
        Call(
            "npu_fusion_attention_v2",
            "2x6x4x128",
            "2x9x2x128",
            "2x9x2x128",
            4,
            "BSND",
            query_rope="2x6x4x64",
            key_rope="2x9x2x64",
            sink="4 f32",
        ),
        "2x6x4x128, 2x4x6x8 f32, 2x4x6x8 f32, 0, 0, 0, 0",
    ),
    (
        Call(
            "npu_sparse_flash_attention",
            *SPARSE,
            query_rope="2x6x8x64",
            key_rope="2x99x1x64",
            return_softmax_lse=True,
        ),
        "2x6x8x512, 2x1x6x8 f32, 2x1x6x8 f32",
    ),
    (
        Call("npu_lightning_indexer", *INDEXER, sparse_count=32, return_value=True),
        "2x6x1x32 i32, 2x6x1x32",
    ),
    (Call("npu_moe_gating_top_k", "6x16 f32", 2), "6x2 f32, 6x2 i32, 6x16 f32"),
    (
        Call(
            "npu_moe_token_permute_with_routing_map",
            "6x64",
            "6x4 bool",
            probs="6x4 f32",
            num_out_tokens=12,
        ),
        "12x64, 12 f32, 12 i32",
    ),
    (
        Call(
            "npu_moe_token_permute_with_routing_map",
            "6x64",
            "6x4 bool",
            num_out_tokens=10,
            drop_and_pad=True,
        ),
        "8x64, None, 8 i32",
    ),
    (Call("npu_moe_token_unpermute_with_routing_map", "12x64", "12 i32", [6, 64]), "6x64"),
    (
        Call(
            "_npu_moe_token_unpermute_with_routing_map",
            "12x64",
            "12 i32",
            [6, 64],
            probs="6x4",
            routing_map="6x4 bool",
        ),
        "6x64, 12 i32, 12 i32, 12",
    ),
    (Call("npu_bmmV2", "2x3x4", "2x4x5", []), "2x3x5"),
    (Call("npu_rotary_mul", "2x5x4x8", "1x5x1x8 f32", "1x5x1x8 f32"), "2x5x4x8"),
    (
        Call("npu_cross_entropy_loss", "6x10", "6 i64", None, "none", -100, 0.0, 0.1, True),
        "6, 6x10, 6, 6",
    ),
    (Call("npu_dtype_cast", "2x3", torch.float32), "2x3 f32"),
    (Call("_npu_dtype_cast", "2x3", torch.float16), "2x3 f16"),
]

ON_A3 = [
    # Attention as transformers and vllm-ascend call it.
    (
        attention("2x16x4x64", layout="BSND", atten_mask=TRIANGLE, sparse_mode=3),
        "2x16x4x64, 2x4x16x8 f32, 2x4x16x8 f32, 0, 0, 0, 0",
    ),
    (
        attention("10x4x64", "10x2x64", **PACKED, atten_mask=TRIANGLE, sparse_mode=2),
        "10x4x64, 10x4x8 f32, 10x4x8 f32, 0, 0, 0, 0",
    ),
    (
        attention("10x4x192", value="10x4x128", **PACKED, atten_mask="6x6 u8"),
        "10x4x128, 10x4x8 f32, 10x4x8 f32, 0, 0, 0, 0",
    ),
    (
        infer("6x8x128", "6x2x128", **PREFILL, atten_mask="2048x2048 i8", sparse_mode=3),
        "6x8x128, 0 f32",
    ),
    (
        infer("6x8x256", "9x128x512", **PREFILL, **PAGED, softmax_lse_flag=True),
        "6x8x256, 6x8x1 f32",
    ),
    (
        infer(
            "2x8x1x512",
            "9x1x32x128x16",
            **PAGED,
            input_layout="BNSD_NBSD",
            num_heads=8,
            query_rope="2x8x1x64",
        ),
        "8x2x1x512, 0 f32",
    ),
    (
        infer("6x8x128", "6x2x128", name=".out", **PREFILL, out=["6x8x128", "1 f32"]),
        "6x8x128, 1 f32",
    ),
    (
        infer(
            "2x5x512",
            "2x9x128",
            "2x9x64",
            "_v2",
            num_query_heads=8,
            num_key_value_heads=2,
            return_softmax_lse=True,
        ),
        "2x5x256, 2x8x5x1 f32",
    ),
    (
        infer("2x5x512", "2x9x512", name="_v2.out", num_query_heads=8, out=["2x5x512", "1 f32"]),
        "2x5x512, 1 f32",
    ),
    # 16 MiB, and 8 * 128 * (512 + 128) bytes for each of 48 vector cores.
    (
        Call(
            "_npu_fused_infer_attention_score_get_max_workspace",
            "6x8x128",
            "6x2x128",
            "6x2x128",
            **PREFILL,
        ),
        "48234496",
    ),
    (
        Call(
            "_npu_fused_infer_attention_score_v2_get_max_workspace", "2x5x128", "2x9x128", "2x9x128"
        ),
        "48234496",
    ),
    (Call("npu_attention_update", ["48 f32"] * 2, ["48x64 f32"] * 2, 0), "48x64 f32, None"),
    (
        Call(
            "npu_kv_quant_sparse_flash_attention",
            "2x6x8x576",
            *["2x99x1x656 i8"] * 2,
            *SPARSE[3:],
            2,
            2,
        ),
        "2x6x8x512",
    ),
    (
        Call(
            "npu_quant_lightning_indexer",
            "6x4x128 i8",
            "9x128x1x128 i8",
            "6x4",
            "6x4",
            "9x128x1",
            0,
            0,
            block_table="2x4 i32",
            layout_query="TND",
            layout_key="PA_BSND",
        ),
        "6x1x2048 i32",
    ),
    (
        Call(
            "npu_sparse_lightning_indexer_grad_kl_loss",
            *SPARSE[:2],
            *INDEXER,
            SPARSE[3],
            *["2x1x6x8 f32"] * 2,
            0.1,
        ),
        "2x6x4x128, 2x99x1x128, 2x6x4, 1 f32",
    ),
    (
        Call(
            "npu_chunk_gated_delta_rule",
            "6x2x32",
            "6x2x32",
            "6x4x16",
            beta="6x4",
            initial_state="2x4x16x32",
            actual_seq_lengths="2 i32",
            scale=1.0,
        ),
        "6x4x16, 2x4x16x32",
    ),
    # Caches.
    (Call("npu_scatter_pa_kv_cache", "6x2x64", "6x2x64", *CACHES, "6 i32"), "None"),
    (Call("npu_scatter_pa_cache", "6x2x64", "6 i32", key_cache=CACHES[0]), CACHES[0]),
    (Call("npu_gather_pa_kv_cache", *CACHES, "2x4 i32", "2 i32", "6x2x64", "6x2x64"), "None"),
    (Call("npu_scatter_nd_update_", "9x64", "6x1 i32", "6x64"), "9x64"),
    (
        Call(
            "npu_kv_rmsnorm_rope_cache",
            "6x1x1x576",
            "512",
            "6x1x1x64",
            "6x1x1x64",
            "6 i64",
            *LATENT_CACHES[::-1],
        ),
        "9x128x1x64, 9x128x1x512, 6x1x1x64, 6x1x1x512",
    ),
    (
        Call("npu_mla_prolog_v2", *LATENT, "6 i64", *LATENT_CACHES),
        "6x4x512, 6x4x64, 9x128x1x512, 9x128x1x64, 1 f32",
    ),
    (
        Call("npu_mla_prolog_v3", *LATENT, *LATENT_CACHES, query_norm_flag=True),
        "6x4x512, 6x4x64, 0 f32, 6x96, 0 f32",
    ),
    (
        Call(
            "npu_mla_prolog_v3",
            "6x256 i8",
            *LATENT[1:],
            *LATENT_CACHES,
            weight_quant_mode=2,
            kv_cache_quant_mode=1,
        ),
        "6x4x512 i8, 6x4x64, 6x4x1 f32, 0, 0 f32",
    ),
    # ATB takes its lengths on the host.
    (
        Call("_npu_flash_attention", *["6x2x64"] * 3, "128x128", "2 i32 host", 0.1, 2, 2, "6x2x64"),
        "None",
    ),
    (
        Call(
            "_npu_flash_attention_v3",
            *["6x2x64"] * 3,
            "128x128",
            "2 i32 host",
            0.1,
            2,
            2,
            out="6x2x64",
        ),
        "None",
    ),
    (
        Call("_npu_flash_attention_unpad", *["6x2x64"] * 3, "2 i32 host", 0.1, 2, 2, "6x2x64"),
        "None",
    ),
    (
        Call(
            "_npu_flash_attention_unpad_v2", *["6x2x64"] * 3, "2 i32 host", 0.1, 2, 2, out="6x2x64"
        ),
        "None",
    ),
    (
        Call(
            "_npu_paged_attention", "2x8x64", *CACHES, 2, 8, 0.1, "2x4 i32", "2 i32 host", "2x8x64"
        ),
        "None",
    ),
    (
        Call(
            "_npu_paged_attention_get_workspace",
            "2x8x64",
            *CACHES,
            2,
            8,
            0.1,
            "2x4 i32",
            "2 i32 host",
            "2x8x64",
        ),
        "0 u8",
    ),
    (
        Call(
            "_npu_paged_attention_splitfuse",
            "6x8x64",
            *CACHES,
            "2x4 i32",
            "2 i32",
            "6x128",
            "2 i32 host",
            2,
            8,
            0.1,
            "6x8x64",
        ),
        "None",
    ),
    (
        Call(
            "_npu_paged_attention_splitfuse_v2",
            "6x8x64",
            *CACHES,
            "2x4 i32",
            "2 i32",
            "6x128",
            "2 i32 host",
            2,
            8,
            0.1,
            out="6x8x64",
        ),
        "None",
    ),
    (Call("_npu_reshape_and_cache", "6x2x64", "6x2x64", *CACHES, "6 i32"), "None"),
    (Call("_npu_rotary_embedding", "6 i64", "6x512", "6x128", 64, "99x64", True), "None"),
    (Call("_npu_matmul_add_fp32", "6x8", "6x4", "8x4 f32"), "None"),
    (
        Call(
            "atb.npu_multi_head_latent_attention",
            "2x8x512 i8",
            "2x8x64",
            *LATENT_CACHES,
            "2x4 i32",
            [5, 9],
            8,
            0.1,
            1,
        ),
        "2x8x512",
    ),
    (
        Call(
            "atb.npu_ring_mla", *["6x4x128", "6x4x64"] * 2, "6x4x96", "512x512", "2 i32 host", 4, 4
        ),
        "6x4x96, 4x6 f32",
    ),
    (
        Call("atb.npu_paged_cache_load", *CACHES, "2x4 i32", torch.tensor([5, 9])),
        "14x2x64, 14x2x64",
    ),
    # Layers.
    (
        Call("npu_apply_rotary_pos_emb", "1x6x8x128", "1x6x2x128", *["1x6x1x128"] * 2),
        "1x6x8x128, 1x6x2x128",
    ),
    (Call("npu_interleave_rope", "6x8x1x64", *["6x1x1x64"] * 2), "6x8x1x64"),
    (Call("npu_mrope", "3x6 i64", "6x512", "6x128", "99x64", 64), "6x512, 6x128"),
    (Call("npu_clipped_swiglu", "6x8", dim=0), "3x8"),
    (Call("npu_top_k_top_p", "2x99", "2", "2 i32"), "2x99"),
    (Call("npu_hans_encode", "64", out=["256 i32", "32", "16", "8"]), "256 i32, 32, 16, 8"),
    (Call("npu_hans_decode", "32", "16", "8", "256 i32", out="64"), "64"),
    # Quantisation.
    (Call("npu_quantize", "6x64", "64 f32", None, torch.qint8), "6x64 i8"),
    (Call("npu_quantize", "6x64", "64", None, torch.quint4x2, -1, False), "6x8 i32"),
    (Call("npu_dynamic_quant", "2x6x64", dst_type=torch.quint4x2), "2x6x8 i32, 2x6 f32"),
    (Call("npu_dynamic_quant", "2x6x64", quant_mode="perchannel"), "2x6x64 i8, 2x64 f32"),
    (Call("npu_dynamic_block_quant", "6x300"), "6x300 i8, 6x3 f32"),
    (Call("npu_kronecker_quant", "6x4x16", "4x4", "16x16"), "6x4x2 i32, 6 f32"),
    (
        Call("npu_add_rms_norm_quant", "6x64", "6x64", "64", "64 f32", None),
        "6x64 i8, 6x64 i8, 6x64",
    ),
    (
        Call("npu_add_rms_norm_dynamic_quant", "6x64", "6x64", "64"),
        "6x64 i8, scalar i8, 6x64, 6 f32, scalar f32",
    ),
    (Call("npu_convert_weight_to_int4pack", "6x64 i32"), "6x8 i32"),
    (
        Call("npu_quant_matmul", "2x6x64 i8", "64x32 i8", "32 f32", output_dtype=torch.bfloat16),
        "2x6x32",
    ),
    (
        Call("npu_quant_matmul", "6x8 i32", "64x4 i32", "32 i64", output_dtype=torch.half),
        "6x32 f16",
    ),
    (
        Call(
            "npu_quant_matmul", "6x8 i32", "8x32 i32 transposed", "32 i64", output_dtype=torch.half
        ),
        "6x32 f16",
    ),
    (Call("npu_weight_quant_batchmatmul", "6x64", "64x4 i32", "32"), "6x32"),
    (
        Call("npu_matmul_compress_dequant", "6x64 i8", "999 i8", "8 i8", "1x32 i32", "1x32 u64"),
        "6x32 f16",
    ),
    (Call("npu_transpose_batchmatmul", "4x6x64", "4x64x32"), "6x4x32"),
    (
        Call(
            "npu_transpose_batchmatmul",
            "6x4x64",
            "4x64x32",
            perm_x1=[1, 0, 2],
            batch_split_factor=2,
        ),
        "2x6x64",
    ),
    # Experts.
    (grouped("12x64 i8", "2x64x4 i32", output_dtype=torch.bfloat16), "12x32"),
    (grouped("64x12 transposed", "12x32", group_type=2), "2x64x32"),
    (Call("npu_grouped_matmul", ["2x3x8", "5x8"], ["8x4", "8x6"], group_type=-1), "2x3x4, 5x6"),
    (Call("npu_grouped_matmul_add_", "2x64x32 f32", "12x64", "12x32", "2 i64"), "2x64x32 f32"),
    (
        Call(
            "npu_grouped_matmul_swiglu_quant_v2",
            "12x64 i8",
            ["2x64x32 i8"],
            ["2x32 f32"],
            "12 f32",
            "2 i64",
        ),
        "12x16 i8, 12 f32",
    ),
    (
        Call("npu_quant_grouped_matmul_dequant", "12x64 f16", "2x32x64 i8", "2x32 f32", "2 i64"),
        "12x32 f16",
    ),
    (
        Call(
            "npu_moe_token_permute_with_routing_map_grad",
            "12x64",
            "12 f32",
            "12 i32",
            "6x4 bool",
            4,
            6,
            False,
        ),
        "6x64, 6x4 f32",
    ),
    (
        Call(
            "npu_moe_init_routing_v2",
            *ROUTED,
            **COUNTED,
            active_expert_range=[2, 6],
            quant_mode=1,
        ),
        "12x64 i8, 12 i32, 4 i64, 12 f32",
    ),
    (
        Call("npu_moe_init_routing_v2", *ROUTED, **COUNTED, expert_capacity=3, drop_pad_mode=1),
        "8x3x64, 12 i32, 8 i64, 24 f32",
    ),
    # On 8 cards. Each has 4 of 32 experts, which all 48 tokens may choose twice.
    (Call("npu_all_gather_base_mm", "6x64", "64x32", GROUP, 8), "48x32, 48x64"),
    (Call("npu_mm_reduce_scatter_base", "48x64", "64x32", GROUP, 8), "6x32"),
    (Call("npu_mm_all_reduce_base", "2x6x64 i8", "64x32 i8", GROUP, dequant_scale="32"), "2x6x32"),
    (
        Call("npu_alltoallv_gmm", "16x64", "2x64x8", *COUNTS, permute_out_flag=True),
        "32x8, None, 32x64",
    ),
    (
        Call("npu_gmm_alltoallv", "16x8", "2x8x64", *COUNTS, mm_x="5x8", mm_weight="8x3"),
        "32x64, 5x3",
    ),
    (
        Call("npu_moe_distribute_dispatch", *ROUTED, *EXCHANGE),
        "96x64, 96 f32, 12 i32, 4 i64, 32 i32, 0 i32, 96 f32",
    ),
    (
        Call(
            "npu_moe_distribute_dispatch_v2",
            *ROUTED,
            *EXCHANGE,
            quant_mode=2,
            expert_scales="6x2 f32",
        ),
        "96x64 i8, 96 f32, 12288 i32, 4 i64, 224 i32, 0 i32, 96 f32",
    ),
    (
        Call(
            "npu_moe_distribute_combine",
            "96x64",
            "6x2 i32",
            "12 i32",
            "32 i32",
            "6x2 f32",
            *EXCHANGE,
        ),
        "6x64",
    ),
    (
        Call(
            "npu_moe_distribute_combine_v2",
            "96x64",
            "6x2 i32",
            "12288 i32",
            "32 i32",
            "6x2 f32",
            *EXCHANGE,
        ),
        "6x64",
    ),
]

ON_950 = [
    (Call("npu_dtype_cast", "2x6", FP4), "2x3 u8"),
    (Call("npu_dynamic_quant", "6x64", dst_type=HIF8, quant_mode="pertensor"), "6x64 u8, 1 f32"),
    (Call("npu_dynamic_mx_quant", "70x200"), "70x100 u8, 70x4x2 u8"),
    (
        Call("npu_dynamic_mx_quant", "70x200", axis=0, dst_type=torch.float8_e4m3fn),
        "70x200 e4m3, 2x200x2 u8",
    ),
    (Call("npu_dynamic_block_mx_quant", "70x200"), "70x100 u8, 70x4x2 u8, 2x200x2 u8"),
    (
        Call("npu_dynamic_mx_quant_with_dual_axis", "70x200"),
        "70x100 u8, 70x4x2 u8, 70x100 u8, 2x200x2 u8",
    ),
    (Call("npu_grouped_dynamic_mx_quant", "130x8", "3 i32", dst_type=292), "130x8 e4m3, 5x8x2 u8"),
    (Call("npu_rms_norm_dynamic_mx_quant", "6x128", "128"), "6x64 u8, 6x2x2 u8, 0 f32"),
    (
        Call("npu_add_rms_norm_dynamic_mx_quant", "6x128", "6x128", "128"),
        "6x64 u8, 6x128, 6x2x2 u8, 0 f32",
    ),
    (Call("npu_kronecker_quant", "6x8x16", "8x8", "16x16", dst_dtype=FP4), "6x64 u8, 6x2x2 u8"),
    (
        Call(
            "npu_quant_matmul",
            "6x32 u8",
            "64x16 u8",
            "1x32x2 u8",
            x1_dtype=FP4,
            x2_dtype=FP4,
            output_dtype=torch.bfloat16,
        ),
        "6x32",
    ),
    (Call("npu_add_quant_matmul_", "6x32 f32", "6x64 e4m3", "64x32 e4m3", "1x32x2 u8"), "6x32 f32"),
    (
        Call("npu_add_quant_gmm_", "2x6x32 f32", "6x64 e4m3", "64x32 e4m3", "3x32x2 u8", "2 i64"),
        "2x6x32 f32",
    ),
    (
        Call("npu_transpose_quant_batchmatmul", "6x4x64 e4m3", "4x64x32 e4m3", torch.float16),
        "6x4x32 f16",
    ),
    (
        grouped(
            "12x32 u8", "2x64x16 u8", x_dtype=FP4, weight_dtype=FP4, output_dtype=torch.bfloat16
        ),
        "12x32",
    ),
    (
        Call(
            "npu_grouped_matmul_swiglu_quant_v2",
            "12x64 e4m3",
            ["2x64x256 e4m3"],
            ["2x1x256x2 u8"],
            "12x1x2 u8",
            "2 i64",
            quant_dtype=292,
            weight_scale_dtype=E8M0,
        ),
        "12x128 e4m3, 12x2x2 u8",
    ),
    (
        Call("npu_moe_init_routing_v2", *ROUTED, **COUNTED, quant_mode=9),
        "12x32 u8, 12 i32, 8 i64, 12x1x2 u8",
    ),
    (
        Call("npu_all_gather_quant_mm", "6x64 e4m3", "64x32 e4m3", GROUP, 8, y_dtype=torch.float16),
        "48x32 f16, 48x64 e4m3, None",
    ),
    (
        Call("npu_quant_mm_reduce_scatter", "48x64", "64x32", GROUP, 8, amax_output=True),
        "6x32, 1 f32",
    ),
]


@pytest.mark.parametrize(("device", "cases"), [("910c", ON_A3), ("950", ON_950)], ids=["a3", "950"])
def test_outputs(device, cases):
    with dryrun.simulate(device, cards=8) as run:
        dist.init_process_group("hccl")
        assert [(call, spelled(call())) for call, _ in cases] == cases
    assert not objections(run)


@pytest.mark.filterwarnings("error")
def test_gradients(card):
    for call, expected in TRAINED:
        result = call(trains=True)
        assert spelled(result) == expected, call
        results = result if isinstance(result, tuple) else [result]
        sum(each.sum() for each in results if getattr(each, "requires_grad", False)).backward()
        leaves = [tensor for tensor in call.tensors if tensor.requires_grad]
        assert spelled([leaf.grad for leaf in leaves]) == spelled(leaves), call
    assert not objections(card)


REFUSED = [
    ("910b3", attention(Q, keep_prob=0), "keep_prob above 0"),
    ("910b3", attention(Q, heads=0), "head_num above 0"),
    ("910b3", attention(Q, heads=2), "cannot find 2 heads"),
    ("910b3", attention(Q, sparse_mode=9), "no sparse_mode 9"),
    ("910b3", attention(Q, layout="NBSD"), "not NBSD"),
    ("910b3", attention("10x4x64", layout="TND"), "needs actual_seq_qlen"),
    ("910b3", attention(Q, f"{Q} f16"), "one dtype"),
    ("910b3", attention(f"{Q} i32"), "DT_INT32"),
    ("910b3", attention("2x4x16x1024"), "at most 768, not 1024"),
    ("910b3", attention(Q, "2x4x16x32"), "head size, 64"),
    ("910b3", attention(Q, Q, "2x4x16x128"), "no value head larger"),
    ("910b3", attention("2x8x16x64", "2x3x16x64", heads=8), "3 heads to divide"),
    ("910b3", attention(Q, atten_mask="2x1x1x16 bool"), "not [2, 1, 1, 16]"),
    ("910b3", attention(Q, atten_mask="16x16 bool", sparse_mode=3), "mask of [2048, 2048]"),
    ("910b3", attention(Q, atten_mask="16x16"), "atten_mask as bool or uint8"),
    ("910a", attention(f"{Q} f16"), "does not exist"),
    ("910b3", infer("6x8x256", "6x2x256", **PREFILL), "64, 128 or 192"),
    ("910b3", infer("7x8x128", "7x2x128", **PREFILL), "last of the 7 queries, not at 6"),
    ("910b3", infer(Q, Q, input_layout="SBH"), "no layout SBH"),
    ("910b3", grouped("12x64", "2x64x8", group_type=None), "group_type of -1, 0 or 2"),
    ("910b3", grouped("12x64", "2x99x8"), "not 64 and 99"),
    ("910b3", Call("npu_rotary_mul", Q, Q, Q, "quarter"), "no rotary_mode quarter"),
    ("910b3", Call("npu_rotary_mul", Q, *["1x1x99x64"] * 2), "cannot broadcast"),
    ("910b3", Call("npu_moe_gating_top_k_softmax", "6x4", None, 5), "5 of 4 experts"),
    ("910b3", Call("npu_moe_gating_top_k", "6x4", 2, bias="4 f32"), "bias of bfloat16"),
    ("910b3", Call("npu_dynamic_mx_quant", "6x64"), "built for the chips [950]"),
    ("910a", Call("npu_swiglu", "6x64 f16"), "does not exist"),
    ("910b3", Call("npu_mm_reduce_scatter_base", "6x64", "64x8", GROUP, 8), "6 rows among 8"),
    ("910b3", Call("npu_all_gather_base_mm", "6x64", "64x8", GROUP, 4), "has 8 ranks"),
    ("910b3", Call("npu_all_gather_base_mm", "6x64", "64x8", "world", 8), "no HCCL communicator"),
]

DOUBTED = [
    (attention(Q, "1x4x16x64"), "one batch size"),
    (infer("6x8x256", "6x2x256", **PREFILL, atten_mask=TRIANGLE, sparse_mode=3), "later releases"),
    (Call("npu_rotary_mul", Q, "16x64", "16x64"), "3 dimensions, or of 4"),
    (Call("npu_rotary_mul", *["2x4x16x7"] * 3), "even head size"),
    (Call("npu_rms_norm", "6x64 f32", "64"), "weight of bfloat16 with an input of float32"),
    (Call("npu_rms_norm", "6x64", "64 f16"), "weight of float16 with an input of bfloat16"),
    (Call("npu_scaled_masked_softmax", "1x1x100x8192", "1x1x100x8192 bool"), "multiples of 32"),
    (Call("npu_cross_entropy_loss", "6x10", "5 i64"), "each of its 6 rows"),
    (Call("npu_cross_entropy_loss", "6x10", "6 f32"), "target as int64"),
    (Call("npu_cross_entropy_loss", "200001x2", "200001 i64"), "at most 200000 rows"),
    (Call("npu_gmm_alltoallv", "16x8", "2x8x64", *COUNTS), "listed for the A3"),
]


@pytest.mark.parametrize("device", ["910b3", "910a"])
def test_refusals(device):
    with dryrun.simulate(device, cards=8):
        dist.init_process_group("hccl")
        for call, words in (case[1:] for case in REFUSED if case[0] == device):
            with pytest.raises(RuntimeError, match=re.escape(words)):
                call()


def test_a_limit_that_only_a_document_gives_is_a_finding():
    with dryrun.simulate(cards=8) as run:
        dist.init_process_group("hccl")
        for call, _ in DOUBTED:
            call()
    found = objections(run)
    assert [words for _, words in DOUBTED if not any(words in each for each in found)] == []
    assert len(found) == len(DOUBTED)


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="npu")


def test_standard_attention_meets_the_kernels_limits(card):
    query = empty(2, 4, 16, 64)
    for shape in [(16,), (16, 16), (4, 16, 16), (1, 4, 16, 16), (2, 1, 1, 16), (1, 1, 16, 16)]:
        F.scaled_dot_product_attention(query, query, query, empty(*shape, dtype=torch.bool))
    assert not objections(card)
    with pytest.raises(RuntimeError, match="keep_prob"):
        F.scaled_dot_product_attention(query, query, query, dropout_p=1)
    with pytest.raises(RuntimeError, match="head size"):
        F.scaled_dot_product_attention(query, empty(2, 4, 16, 32), query)
    with pytest.raises(RuntimeError, match="value head"):
        F.scaled_dot_product_attention(query, query, empty(2, 4, 16, 128))


@pytest.mark.parametrize(
    ("kind", "expected"), [(0, [2, 2, 5]), (1, [2, 0, 3]), (2, [[1, 2], [3, 3], [0, 0], [0, 0]])]
)
def test_rows_are_counted_from_known_choices(card, kind, expected):
    choices = torch.tensor([[0, 1], [3, 1], [3, 3]], dtype=torch.int32, device="npu")
    named = {"expert_num": 4, "active_expert_range": [1, 4], "expert_tokens_num_type": kind}
    counts = torch.ops.npu.npu_moe_init_routing_v2(empty(3, 8), choices, **named)[2]
    assert counts.tolist() == expected


def test_guessed_counts_add_up_and_are_reported_as_guesses():
    with dryrun.simulate(cards=8) as run:
        dist.init_process_group("hccl")
        routing = Call("npu_moe_init_routing_v2", "5x8", "5x2 i32", expert_num=4)
        assert routing()[2].tolist() == [3, 6, 8, 10]
        assert Call("npu_moe_distribute_dispatch_v2", *ROUTED, *EXCHANGE)()[3].tolist() == [3] * 4
    assert [read.guessed for read in run.report.host_reads] == [True, True]


def test_routing_can_be_traced(card):
    with FakeTensorMode():
        assert spelled(Call("npu_moe_init_routing_v2", *ROUTED, **COUNTED)()[2]) == "8 i64"
        assert spelled(Call("npu_moe_distribute_dispatch", *ROUTED, *EXCHANGE)()[3]) == "4 i64"


def test_a_result_for_each_group_follows_the_values_of_the_ends(card):
    ends = torch.tensor([4, 12], device="npu")
    assert spelled(grouped("12x8", "2x8x6", group_list=ends, split_item=0)()) == "4x6, 8x6"


def test_updated_caches_and_given_outputs_take_no_memory(card):
    keys, values, output = empty(999, 128, 1, 64), empty(999, 128, 1, 512), empty(6, 8, 128)
    results = Call(
        "npu_kv_rmsnorm_rope_cache", "6x1x1x576", "512", *["6x1x1x64"] * 2, "6 i64", keys, values
    )()
    assert results[0] is keys
    assert results[1] is values
    given = {"out": [output, empty(1)], "workspace": empty(8)}
    call = infer("6x8x128", "6x8x128", name=".out", input_layout="TND", num_heads=8, **given)
    torch.npu.reset_peak_memory_stats()
    assert call()[0] is output
    assert torch.npu.max_memory_allocated() == torch.npu.memory_allocated()


def test_atbs_rotation_keeps_four_tables(card):
    arguments = (empty(6, dtype=torch.int64), empty(6, 64), empty(6, 64), 64, empty(1024, 64), True)
    before = torch.npu.memory_allocated()
    for _ in range(2):
        torch.ops.atb._npu_rotary_embedding(*arguments)
    assert torch.npu.memory_allocated() - before == 4 * (1024 * 64 * 2 + 512)


def test_a_format_cast_is_an_operator_too(card):
    import torch_npu

    torch.npu.config.allow_internal_format = True
    blocked = torch.ops.npu.npu_format_cast(empty(32, 32, dtype=torch.int32), 29)
    assert torch_npu.get_npu_format(torch_npu.npu_convert_weight_to_int4pack(blocked)) == 29
    assert torch_npu.get_npu_format(torch.ops.npu.npu_format_cast(blocked, empty(2))) == 2


def test_the_internals_that_projects_import_exist_and_say_that_they_do_nothing(card):
    from torch_npu.op_plugin.atb._atb_ops import _register_atb_extensions
    from torchair.core._concrete_graph import _is_symlist
    from torchair.npu_fx_compiler import _unpack_meta_list

    _register_atb_extensions()
    for function in (_is_symlist, _unpack_meta_list):
        with pytest.raises(NotImplementedError, match="does not simulate torchair"):
            function([])
