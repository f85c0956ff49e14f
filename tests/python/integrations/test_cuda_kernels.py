"""flex_attention, flash-attn, Liger and bitsandbytes, in one script on a virtual H100."""

import importlib.util
import json

import pytest
from support import Shell

MIB = 2**20
SCRIPT = """
    import importlib.util, json, torch
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    facts = {}

    def measure(name, function):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        try:
            kept = function()
        except (RuntimeError, NotImplementedError) as error:
            facts[name] = str(error)
            return None
        after = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
        facts[name] = [size - before for size in after]
        return kept

    def half(*shape):
        return torch.empty(shape, dtype=torch.bfloat16, device="cuda", requires_grad=True)

    documents = torch.arange(16384, device="cuda") // 1000
    visible = lambda b, h, i, j: (j <= i) & (documents[i] == documents[j])
    arguments = visible, None, None, 16384, 16384
    measure("eager mask", lambda: create_block_mask(*arguments, device="cuda"))
    mask = measure("mask", lambda: torch.compile(create_block_mask)(*arguments, device="cuda"))
    q, k, v = half(1, 32, 16384, 128), half(1, 8, 16384, 128), half(1, 8, 16384, 128)
    fused = torch.compile(flex_attention, dynamic=False)
    out = measure("flex", lambda: fused(q, k, v, block_mask=mask, enable_gqa=True))
    gradient = torch.empty_like(out)
    measure("flex backward", lambda: out.backward(gradient))
    small, slopes = half(1, 8, 1024, 64), half(8)
    measure("unfused", lambda: flex_attention(*[small.detach()] * 3))
    fused(small, small, small, lambda s, b, h, i, j: s + slopes[h] * (j - i)).sum().backward()
    facts["captured"] = [list(slopes.grad.shape), str(slopes.grad.dtype)]

    torch.cuda.empty_cache()
    import flash_attn_2_cuda as flash

    q, k = half(2, 4000, 32, 80), half(2, 4000, 8, 80)
    options = 0.0, 1.0, True, -1, -1, 0.0, False, None
    out, lse, *_ = measure("flash", lambda: flash.fwd(q, k, k, None, None, *options))
    given = [torch.empty_like(x) for x in (q, k, k)]
    tensors = out, q, k, k, out, lse, *given
    measure("flash backward", lambda: flash.bwd(*tensors, None, *options, None))
    ends = torch.tensor([0, 3000, 8000], dtype=torch.int32, device="cuda")
    packed = [x.flatten(0, 1) for x in tensors]
    rest = None, 5000, 5000, 0.0, 1.0, False, *options[2:], None
    measure("varlen backward", lambda: flash.varlen_bwd(*packed, ends, ends, *rest))
    one, cache = half(1, 1, 32, 128), half(1, 16384, 8, 128)
    rest = *[None] * 10, 1.0, True, -1, -1, 0.0, False, 0
    measure("decoding", lambda: flash.fwd_kvcache(one, cache, cache, *rest))
    by_heads = [x.detach().transpose(1, 2) for x in (one, cache, cache)]
    measure("flex decoding", lambda: fused(*by_heads, enable_gqa=True))
    measure("flash in fp32", lambda: flash.fwd(q.float(), k, k, None, None, *options))

    @torch.library.custom_op("flash_attn::backward", mutates_args=())
    def operator(query: torch.Tensor) -> torch.Tensor:
        return flash.bwd(*tensors, None, *options, None)[3]

    operator.register_fake(lambda query: query.new_empty(0))
    measure("through an operator", lambda: operator(q.detach()))

    if all(map(importlib.util.find_spec, ("triton", "liger_kernel"))):
        from liger_kernel.ops.swiglu import LigerSiLUMulFunction

        a, b = half(4096, 4096), half(4096, 4096)
        measure("liger", lambda: LigerSiLUMulFunction.apply(a, b))

    if importlib.util.find_spec("bitsandbytes"):
        import bitsandbytes as bnb

        torch.cuda.empty_cache()
        weight = half(8192, 8192).detach()
        quantize = bnb.functional.quantize_4bit
        packed, state = measure("nf4", lambda: quantize(weight, quant_type="nf4"))
        measure("dequantised", lambda: bnb.functional.dequantize_4bit(packed, state))
        weight.requires_grad_().grad = torch.empty_like(weight)
        for kind in (bnb.optim.AdamW8bit, bnb.optim.PagedAdamW32bit):
            optimizer = kind([weight])
            measure(kind.__name__, optimizer.step)
    print(json.dumps(facts))
"""


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    # Expandable segments split every block, so each tensor counts its own size.
    done = Shell(tmp_path_factory.mktemp("kernels")).run(
        SCRIPT, "--device", "h100", PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True"
    )
    assert done.status == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def facts(result):
    """Most are the bytes that a call keeps, and the most that it takes."""
    return json.loads(result.stdout)


def test_compiled_flex_attention_stores_no_scores(facts):
    output, statistic, key = 128 * MIB, 32 * 16384 * 4, 32 * MIB
    assert facts["flex"] == [output + statistic, output + 2 * statistic]
    assert facts["flex backward"][1] == output + 2 * key + statistic
    assert facts["captured"] == [[8], "torch.bfloat16"]


def test_uncompiled_flex_attention_stores_them_and_is_told(facts, result):
    assert facts["unfused"][1] > 8 * 1024 * 1024 * 4
    assert "flex_attention ran outside torch.compile" in result.stderr


def test_only_an_uncompiled_block_mask_is_made_whole(facts):
    assert facts["eager mask"][1] > 16384**2
    assert facts["mask"][0] == facts["eager mask"][0] and facts["mask"][1] < 2 * MIB


def test_flash_attention_takes_the_buffers_of_its_source(facts):
    output, statistic, generator_state = 2 * 4000 * 32 * 80 * 2, 2 * 32 * 4000 * 4, 512
    assert facts["flash"] == [output + statistic + generator_state] * 2
    # Rows are padded to 128 and heads to 96, and each query head has its own key gradient.
    for name, rows in (("flash backward", 2 * 4096), ("varlen backward", 8000 + 2 * 128)):
        assert facts[name][1] == rows * 32 * 4 * (1 + 96) + 2 * output
    assert facts["through an operator"] == [2 * 32 * 4096 * 4, facts["flash backward"][1]]
    assert "only support fp16 and bf16" in facts["flash in fp32"]


def test_decoding_splits_the_keys_and_keeps_a_result_for_each_part(facts):
    # Eight key heads on 264 half-cores: 32 parts are busiest, and nothing fewer comes within 85%.
    # Inductor's rule, twice the cores for each key head, also gives 32.
    statistic, results = 32 * 32 * 4, 32 * 32 * 128 * 4
    assert facts["decoding"][1] - facts["decoding"][0] == statistic + results
    # Beside the output: two numbers for each query, and the four tensors of a full block mask.
    assert facts["flex decoding"][1] == 32 * 128 * 2 + 6 * 512 + 2 * statistic + results


@needs("triton")
@needs("liger_kernel")
def test_a_liger_kernel_keeps_only_its_output(facts):
    assert facts["liger"] == [32 * MIB] * 2


@needs("bitsandbytes")
def test_bitsandbytes_takes_the_bits_that_it_promises(facts, result):
    weights, table = 8192**2, 512
    assert facts["nf4"][0] == weights // 2 + weights // 64 * 4 + table
    assert facts["dequantised"] == [2 * weights] * 2
    assert facts["AdamW8bit"][0] == 2 * (weights + weights // 256 * 4 + 256 * 4)
    assert facts["PagedAdamW32bit"][1] == 0 and "managed memory" in result.stderr
