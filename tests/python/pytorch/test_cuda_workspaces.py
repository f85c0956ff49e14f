"""What PyTorch's CUDA kernels ask the allocator for, and which of them it chooses.

Each case is a few statements, of which the last is measured. One process runs them all.
"""

import json

import pytest
import torch
from support import Shell

MIB, GIB = 2**20, 2**30
RUNNER = """
    import json, sys, dryrun, torch
    from torch import bfloat16 as bf16, channels_last, nn
    from torch.autograd import grad
    from torch.nn import functional as F
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention as attend

    def new(*shape, dtype=torch.float32):
        return torch.empty(shape, dtype=dtype, device="cuda", requires_grad=dtype.is_floating_point)

    def heads(count, tokens=8192, size=128, dtype=bf16):
        return new(1, tokens, count, size, dtype=dtype).transpose(1, 2)

    def last(x):
        return x.detach().to(memory_format=channels_last).requires_grad_()

    def choice(q, k, mask=None, dropout=0.0, **options):
        return SDPBackend(torch._fused_sdp_choice(q, k, k, mask, dropout, **options)).name

    def measure(source):
        *before, call = source.split("; ")
        names = dict(globals())
        exec("\\n".join(before), names)
        torch.cuda.memory._record_memory_history()
        try:
            value = eval(call, names)
        except RuntimeError as error:
            value = str(error)
        signs = {"alloc": 1, "free_requested": -1}
        events = torch.cuda.memory._snapshot()["device_traces"][0]
        requests = [signs[one["action"]] * one["size"] for one in events if one["action"] in signs]
        torch.use_deterministic_algorithms(False)
        return {"requests": requests, "value": value if isinstance(value, str | list) else None}

    results = {}
    with dryrun.simulate("h100"):
        for card, source in json.load(open(sys.argv[1])):
            with dryrun.simulate(card) as run:
                results[card + source] = measure(source)
            results[card + source]["notes"] = list(run.report.notes)
    print(json.dumps(results))
"""

# Every request of these calls in a real card's snapshot of a language model's training step, from
# NiuHuangxiaozi/assignment2-systems 9d868b9b1463. A negative size is a release.
RECORDED = {
    "x = new(10, 200, 512); x.sum((0, 1))": [2048, 8388608, 16, -16, -8388608],
    "w, i = new(10000, 512), new(10, 200, dtype=torch.int64); y = w[i]; grad(y, w, y)": [
        *[20480000, 16000, 16000, -16000, 16000, 16000, 16000, 1, -1],
        *[-16000] * 4,
    ],
    # Its logits[:, -1, :]. That release made a slice of each colon, and each has a gradient.
    "x = new(10, 200, 10000); whole = torch.ops.aten.slice; "
    "y = whole(whole(x).select(1, -1), 1); grad(y, x, y)": [
        400000,
        80000000,
        -400000,
        80000000,
        -80000000,
    ],
}

# The requests of 1 MiB or more, results first, worked out by hand from PyTorch's source.
SCORES = "q, k = heads(32), heads(8); "
PLACES = "x, i = new(1024, 1024).detach(), new(1024, dtype=torch.int64); v = x.new_ones(()); "
ACCUMULATION = PLACES + "x.index_put_((i[:, None], i), v, accumulate=True)"
DERIVED = {
    # A sum casts its whole input first, unless it goes from half to single precision.
    "x = new(16384, 16384, dtype=torch.bool); x.sum()": [2 * GIB],
    "x = new(16384, 16384, dtype=bf16); x.sum(dtype=torch.float32)": [],
    "x = new(16384, 16384); x.count_nonzero()": [256 * MIB, 2 * GIB],
    "x = new(256, 131072, dtype=bf16); x.cumsum(1, dtype=torch.float32)": [128 * MIB] * 2,
    # Four pieces of 16,384 rows, each shared among 16 blocks of 128 sums.
    "x = new(65536, 32768); x.sum(0)": [4 * 32768 * 16 * 128],
    # Values, indices, the indices before sorting, and cub's second buffers for both.
    "x = new(256, 131072); x.sort()": [128 * MIB, 256 * MIB, 256 * MIB, 384 * MIB + 255],
    "x = new(256, 131072).T; x.sort(0)": [128 * MIB, 256 * MIB, 256 * MIB, 384 * MIB + 255],
    "x = new(1024, 4096); x.sort()": [16 * MIB, 32 * MIB],
    # Without accumulation, nothing is sorted.
    PLACES + "x.index_put_((i[:, None], i), v)": [],
    # Two sums and a factor for each channel, and two factors for each group.
    "x, w = new(1024, 512, 4), new(512); y = F.group_norm(x, 256, w); grad(y, x, y)": [
        *[8 * MIB, 2 * MIB, 2 * MIB, MIB, MIB, 2 * MIB]
    ],
    # The input is converted to the weight's layout, or the other way round.
    "x, w = new(8, 64, 64, 64), last(new(32, 64, 1, 1)); F.conv2d(x, w)": [4 * MIB, 8 * MIB],
    "x, w = last(new(8, 512, 16, 16)), new(512, 512, 3, 3); F.conv2d(x, w, padding=1)": [
        *[4 * MIB, 9 * MIB]
    ],
    "x, w = last(new(8, 512, 16, 16)), last(new(512, 512, 3, 3)); F.conv2d(x, w, padding=1)": [
        4 * MIB
    ],
    # Three gradients, the rows' sums, the query's gradient in fp32, and the keys' for each head.
    SCORES + "y = attend(q, k, k, enable_gqa=True); y.grad_fn(y.detach())": [
        *[64 * MIB, 16 * MIB, 16 * MIB, MIB, 128 * MIB, 64 * MIB, 64 * MIB]
    ],
    # The same, with 64 tiles of 128 by 128 numbers and a lock for each head.
    "q = heads(32); y = attend(q, q, q, new(8192, 8192, dtype=bf16).detach()); "
    "y.grad_fn(y.detach())": [*[64 * MIB] * 3, MIB, 32 * 64 * (128 * 128 + 4) * 4],
    # 64 tiles on 216 half-cores are kept busiest by a multiple of 3 parts, and 3 comes within 85%.
    "q, k = heads(32, 128), heads(32); attend(q, k, k)": [MIB, 3 * 32 * 128 * 128 * 4],
    "q, k = heads(32, 128), heads(32); attend(q, k, k, dropout_p=0.1)": [MIB],
}

GROUPS = "EFFICIENT_ATTENTION" if torch.__version__ >= "2.14" else "MATH"
NEWEST = "CUDNN_ATTENTION" if torch.__version__ >= "2.11" else "FLASH_ATTENTION"
MASK = "m = new(8192, 8192, dtype=torch.bool); "
# From PyTorch's sdp_utils.cpp.
CHOICES = [
    ("a100-80gb", SCORES + "choice(q, k, enable_gqa=True)", "FLASH_ATTENTION"),
    ("a100-80gb", SCORES + MASK + "choice(q, q, m)", "EFFICIENT_ATTENTION"),
    ("a100-80gb", SCORES + MASK + "choice(q, q, m.T)", "MATH"),
    ("a100-80gb", SCORES + MASK + "choice(q, k, m, enable_gqa=True)", GROUPS),
    ("a100-80gb", SCORES + "choice(q.float(), k.float(), enable_gqa=True)", GROUPS),
    ("a100-80gb", SCORES + "choice(q.float(), k[:, :1].float())", GROUPS),
    ("a100-80gb", SCORES + "choice(q, k)", "MATH"),
    ("h100", SCORES + "choice(q, q)", NEWEST),
    ("h100", SCORES + "choice(q, q, dropout=0.1)", "FLASH_ATTENTION"),
    ("h100", SCORES + "choice(q, q, new(8192, 8192, dtype=bf16))", "EFFICIENT_ATTENTION"),
    ("h100", SCORES + "torch.use_deterministic_algorithms(True); choice(q, q)", "FLASH_ATTENTION"),
    ("h100", "q = heads(8, size=160); choice(q, q)", "FLASH_ATTENTION"),
    ("rtx-4090", "q = heads(8, size=200); choice(q, q)", "EFFICIENT_ATTENTION"),
    ("rtx-4090", "q = heads(8, size=200).detach(); choice(q, q)", "FLASH_ATTENTION"),
    (
        "h100",
        SCORES + "order = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION]; "
        "sdpa_kernel(order, set_priority=True)(choice)(q, q)",
        "EFFICIENT_ATTENTION",
    ),
]

REFUSALS = {
    "x = new(4, 4, dtype=torch.int64); x.softmax(0)": "int64",
    "x = new(4, 4, dtype=torch.int64); x @ x": "int64",
    "F.cross_entropy(new(4, 4), new(4, dtype=torch.int32))": "int32",
    "torch.linalg.svd(new(4, 4, dtype=bf16))": "bfloat16",
    "x, s = new(16, 16, dtype=torch.float8_e4m3fn).detach(), new().detach(); "
    "torch._scaled_mm(x, x.T, s, s, out_dtype=bf16)": "compute capability 8.9",
}

# The CPU's kernels keep a channels-last layout where CUDA's do, and so are the reference.
LAYERS = [
    "nn.Conv2d(4, 8, 3)",
    "nn.Conv2d(4, 4, 3, groups=4)",
    "nn.ConvTranspose2d(4, 8, 3)",
    "nn.BatchNorm2d(4)",
    "nn.BatchNorm2d(4).eval()",
    "nn.LayerNorm(6)",
    "nn.MaxPool2d(2)",
    "nn.AvgPool2d(2)",
    "nn.AdaptiveAvgPool2d(2)",
    "nn.Upsample(scale_factor=2)",
    "nn.Upsample(scale_factor=2, mode='bilinear')",
]
STRIDES = (
    "xs = [last(torch.ones(2, 4, 6, 6, device=device)) for device in ('cpu', 'cuda')]; "
    "ys = [{}.to(x.device)(x) for x in xs]; "
    "[[y.stride(), grad(y, x, y)[0].stride()] for x, y in zip(xs, ys)]"
)
EMBEDDING = (
    "w = new(128256, 4096, dtype=bf16); y = F.embedding(new(65536, dtype=torch.int64), w); "
    "grad(y, w, y)"
)
# Before pull request 77100 of May 2022, one long vector was sorted as a few short ones still are.
OLD_SORT = "x = new(100, 999999); x.sort()"
BOOL_SORT = "x = new(69878, 10677, dtype=torch.bool); x.sort()"


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    shell = Shell(tmp_path_factory.mktemp("cuda"))
    sources = [*RECORDED, *DERIVED, *REFUSALS, *map(STRIDES.format, LAYERS)]
    sources += [ACCUMULATION, EMBEDDING, OLD_SORT, BOOL_SORT]
    cases = [("a100-80gb", source) for source in sources]
    cases += [case[:2] for case in CHOICES]
    done = shell.python(shell.write(RUNNER), shell.write(json.dumps(cases), "cases.json"))
    assert done.status == 0, done.stderr
    found = json.loads(done.stdout)
    return lambda source, card="a100-80gb": found[card + source]


def peak(requests):
    return max(sum(requests[: end + 1]) for end in range(len(requests)))


@pytest.mark.parametrize("source", RECORDED)
def test_requests_are_those_of_a_real_card(results, source):
    assert results(source)["requests"] == RECORDED[source]


@pytest.mark.parametrize("source", DERIVED)
def test_requests_are_those_of_the_source(results, source):
    result = results(source)
    assert [size for size in result["requests"] if size >= MIB] == DERIVED[source]
    assert result["value"] is None


def test_accumulation_sorts_every_place_that_the_indices_broadcast_to(results):
    # Four arrays of indices, cub's two, and the value for each place.
    expected = (4 * 8 + 2 * 8 + 4) * MIB
    assert peak(results(ACCUMULATION)["requests"]) == pytest.approx(expected, abs=MIB / 2)


def test_every_rule_can_be_applied(results):
    for source in [*RECORDED, *DERIVED, *map(STRIDES.format, LAYERS)]:
        assert not any("could not be applied" in note for note in results(source)["notes"]), source


def test_an_embeddings_gradient_sums_in_fp32(results):
    partial_sums = (65536 // 10 + 65536) * 4096 * 4
    assert sorted(results(EMBEDDING)["requests"])[-2:] == [128256 * 4096 * 2, partial_sums]


def test_sorts_take_what_people_reported(results):
    # pytorch/pytorch issue 77049: 18,380 MiB for 1,526 MiB of floats, which were sorted in two
    # rounds. cub's index of one round's tiles stops growing at 2**28 elements.
    floats = 4 * 100 * 999999
    assert peak(results(OLD_SORT)["requests"]) / floats + 1 == pytest.approx(
        18380 / 1526, rel=0.003
    )
    # Issue 147628: about 20 GB.
    assert peak(results(BOOL_SORT)["requests"]) + 69878 * 10677 == pytest.approx(20e9, rel=0.01)


def test_a_sum_of_flags_runs_out_of_memory_where_a_real_card_did(shell):
    # pytorch/pytorch issue 55366. The overhead is its capacity less the reserved and free memory.
    profile = 'base: "rtx-4090" memory: "14.73GiB" runtime_overhead: "0.94GiB"'
    card = shell.write(profile, "card.textproto")
    source = """
        import torch
        torch.ones(2900 * 2**20, dtype=torch.bool, device="cuda").sum(dtype=torch.int32)
    """
    done = shell.run(source, "--device", card, "--oom", "raise")
    assert done.status == 3
    assert "Tried to allocate 11.33 GiB" in done.stderr
    assert "2.83 GiB is allocated" in done.stderr


@pytest.mark.parametrize(("card", "source", "kernel"), CHOICES)
def test_attention_gets_the_kernel_that_pytorch_would_choose(results, card, source, kernel):
    assert results(source, card)["value"] == kernel


@pytest.mark.parametrize("source", REFUSALS)
def test_what_cuda_refuses_is_refused(results, source):
    assert REFUSALS[source] in results(source)["value"]


@pytest.mark.parametrize("layer", LAYERS)
def test_channels_last_is_kept_in_both_directions(results, layer):
    on_host, on_card = results(STRIDES.format(layer))["value"]
    assert on_card == on_host
