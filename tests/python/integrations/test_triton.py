"""Triton kernels on the virtual NPU, with no compiler and no driver."""

import pytest
import torch

from dryrun import runs
from dryrun.integrations.triton.writes import written_parameters

triton = pytest.importorskip("triton", reason="this build of PyTorch comes without Triton")
tl = triton.language
MIB = 2**20


@triton.jit
def double(source, target, count, block: tl.constexpr = 64):
    offsets = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(target + offsets, 2 * tl.load(source + offsets), offsets < count)


@triton.jit
def put(value, pointer):
    tl.atomic_add(pointer, value)


@triton.jit
def scatter_through_a_helper(values, indices, table):
    row = table
    row += tl.load(indices).to(tl.int64)
    put(tl.load(values), pointer=row)


@triton.jit
def store_through_blocks(source, left, right, flag):
    chosen = tl.where(tl.load(flag), left, right)
    block = tl.make_block_ptr(chosen, (8,), (1,), (0,), (8,), (0,))
    tl.store(tl.advance(block, (8,)), tl.load(source).to(source.dtype.element_ty))


@triton.jit
def store_through_descriptors(source, target):
    target.store([0], source.load([0]))


@triton.jit
def call_unknown_code(first, second, function: tl.constexpr):
    function(first, tl.load(second))


def known(tensor):
    def guesses():
        return sum(read.count for read in runs.current().report.host_reads if read.guessed)

    before = guesses()
    tensor.tolist()
    return guesses() == before


def pair():
    return torch.arange(8, device="npu"), torch.zeros(8, dtype=torch.int64, device="npu")


@pytest.mark.parametrize(
    ("kernel", "written"),
    [
        (double, {"target"}),
        (scatter_through_a_helper, {"table"}),
        (store_through_blocks, {"left", "right"}),
        (store_through_descriptors, {"target"}),
        (call_unknown_code, {"first", "function"}),
    ],
)
def test_the_source_tells_what_a_kernel_may_write(kernel, written):
    assert written_parameters(kernel) - {"block"} == written


def test_a_launch_forgets_only_what_it_writes_and_allocates_nothing(card):
    source, target = pair()
    before, version = torch.npu.max_memory_allocated(), target._version
    double[lambda meta: (triton.cdiv(8, meta["block"]),)](source, target, 8, num_warps=2)
    assert known(source)
    assert not known(target)
    assert (torch.npu.max_memory_allocated(), target._version) == (before, version)
    assert "Install triton-ascend" in str(card.report)


def test_a_warm_up_and_an_empty_grid_launch_nothing(card):
    source, target = pair()
    double[(0,)](source, target, 8)
    compiled = double.warmup(torch.int64, target, 8, grid=(1,))
    assert known(target)
    compiled[(1, 1, 1)](source, target, 8, 64)
    assert not known(target)


def test_bad_launches_fail_as_on_a_card(card):
    source, target = pair()
    with pytest.raises(ValueError, match=r"source of double cannot be accessed"):
        double[(1,)](source.cpu(), target, 8)
    with pytest.raises(TypeError, match="count"):
        double[(1,)](source, target)


def test_tuning_takes_its_buffer_once_and_stores_no_choice(card, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    configs = [triton.Config({"block": size}) for size in (32, 64)]
    counted = triton.heuristics({"count": lambda given: given["source"].numel()})(double)
    tuned = triton.autotune(configs, key=[])(counted)
    tuned.cache_results = True
    source, target = pair()
    for extra in (256, 0):
        torch.npu.reset_peak_memory_stats()
        tuned[(1,)](source, target)
        assert (torch.npu.max_memory_allocated() - torch.npu.memory_allocated()) // MIB == extra
    assert tuned.best_config is configs[0] and not (tmp_path / "cache").exists()


def test_the_driver_describes_the_card(card):
    driver = triton.runtime.driver.active
    assert driver.get_current_target().backend == "npu"
    properties = driver.utils.get_device_properties(0)
    assert (properties["num_aicore"], properties["num_vectorcore"]) == (20, 40)


def test_liger_runs_its_ascend_kernels(card):
    operators = pytest.importorskip("liger_kernel.ops")
    gate = torch.empty(2048, 2048, device="npu", requires_grad=True)
    operators.LigerSiLUMulFunction.apply(gate, gate.detach()).sum().backward()
    assert gate.grad.shape == gate.shape and "Triton kernels were recorded" in str(card.report)


def test_kernels_run_in_compiled_graphs_and_custom_operators(card):
    @torch.library.triton_op("dryrun_tests::double", mutates_args=["target"])
    def operator(source: torch.Tensor, target: torch.Tensor) -> None:
        torch.library.wrap_triton(double)[(1,)](source, target, 8)

    def direct(source, target):
        double[(1,)](source, target, 8)

    for function in (operator, *(torch.compile(f, fullgraph=True) for f in (operator, direct))):
        source, target = pair()
        function(source, target)
        assert known(source)
        assert not known(target)
