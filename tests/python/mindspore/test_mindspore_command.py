"""MindSpore programs that need a process of their own."""

import importlib.util
import json
import re
import subprocess

import pytest

from dryrun.mindspore.cann import cann

needs_mindspore = pytest.mark.skipif(
    importlib.util.find_spec("mindspore") is None, reason="MindSpore is not in this environment"
)
GIB = 2**30


@needs_mindspore
def test_a_7b_model_trains_with_hand_derived_bytes(shell, root):
    result = shell.dryrun("run", "--json", "report.json", root / "examples/train_ms.py")
    assert result.status == 0, result.stderr
    assert [line.split(":")[0] for line in result.stdout.splitlines()] == [
        "step 0",
        "step 1",
        "peak",
    ]
    assert "host read" not in result.stderr
    assert "without fragments" in result.stderr
    assert "called CANN's" not in result.stderr
    block = [4096] * 2 + [4096 * 4096] * 4 + [4096 * 11008] * 3
    # Each is a multiple of 512 bytes, so its padding takes 512 more.
    weights = sum(2 * count + 512 for count in [*block * 32, 4096, *[32000 * 4096] * 2])
    peak = json.loads((shell.folder / "report.json").read_text())["ranks"][0]["peak"]
    assert int(peak["parameter_bytes"]) == int(peak["gradient_bytes"]) == weights
    assert int(peak["optimizer_state_bytes"]) == 2 * weights + 2 * 512


@needs_mindspore
def test_mindspores_own_dryrun_code_and_its_ranks_and_limits(shell):
    result = shell.run(
        """
        import os, sys
        import mindspore as ms
        from mindspore.communication import get_group_size, get_rank, init
        from mindspore.utils import dryrun

        dryrun.set_simulation()
        ms.runtime.set_memory(max_size="10GB")
        init()
        a = ms.mint.zeros((3, 3))
        print(dryrun.mock(True, a[0, 0] > 0.5), os.environ["MS_SIMULATION_LEVEL"])
        print(get_rank(), get_group_size(), ms.ops.AllGather()(a).shape, "torch" in sys.modules)

        @ms.jit
        def total(x):
            return ms.ops.AllReduce()(x).sum()

        total(a).asnumpy()
        ms.mint.empty(11 * 2**30, dtype=ms.uint8)
        """,
        RANK_SIZE="8",
        RANK_ID="3",
    )
    assert result.stdout == "True 1\n3 8 (24, 3) False\n"
    assert result.status == 3
    assert result.stderr.count("host read") == 1
    assert "cannot obtain real tensor value" not in result.stderr
    assert [read["guessed"] for read in result.report["host_reads"]] == [True]
    (rank,) = result.report["ranks"]
    assert (rank["rank"], int(rank["dynamic_pool"]["budget_bytes"])) == (3, 10 * GIB)


@needs_mindspore
def test_the_documented_uses_of_mock_with_import_dryrun(shell):
    script = shell.write(
        """
        import mindspore as ms
        import numpy as np
        import dryrun

        a = ms.Tensor(np.ones((3, 3), np.float32))
        print(bool(dryrun.mock(False, a[0, 0] > 0.5)), bool(dryrun.mock(False, (a > 0.5).any)))

        dryrun.set_simulation()
        a = ms.Tensor(np.zeros((3, 3), np.float32))
        print(dryrun.mock(True, a[0, 0] > 0.5))
        for _ in range(3):
            (a @ a).asnumpy()
        print((a + 2).sum(), ms.get_context("device_target"), ms.runtime.memory_allocated() > 0)
        """
    )
    result = shell.python(script)
    assert (result.status, result.stdout) == (0, "True True\nTrue\n18.0 Ascend True\n"), (
        result.stderr
    )
    assert result.stderr.count("host read") == 1
    assert "FITS on 910b3" in result.stderr


def write_package(shell, version):
    (shell.folder / "mindspore").mkdir()
    shell.write("from .version import __version__", "mindspore/__init__.py")
    shell.write(f"__version__ = {version!r}", "mindspore/version.py")


def write_library(path, symbols, *options):
    path.parent.mkdir(parents=True, exist_ok=True)
    source = "".join(f"void {name}(void) {{}}\n" for name in symbols)
    command = ["cc", "-shared", "-o", path, *options, "-xc", "-"]
    subprocess.run(command, input=source, text=True, check=True)


@pytest.mark.parametrize("lack", ["library", "symbol", "dependency"])
def test_another_release_is_told_exactly_what_stops_it(shell, lack):
    write_package(shell, "2.11.0")
    lib = shell.folder / "mindspore/lib"
    symbols = [name for name in cann.entry_point_names() if "9mindspore" in name]
    dump = "_ZN9mindspore22EnableExecuteOrderDumpEv"
    newer = shell.folder / "libacl_newer.so"
    write_library(newer, [], "-Wl,-soname,libacl_newer.so")
    write_library(lib / "plugin/libmindspore_ascend.so.2", [], "-Wl,--no-as-needed", newer)
    write_library(lib / "plugin/ascend/libd_collective.so", set(symbols) - {dump})
    write_library(lib / "libmindspore_backend_common.so", [] if lack == "symbol" else [dump])
    if lack != "library":
        write_library(lib / "libmindspore_memory_pool.so", [])
    result = shell.run("import mindspore")
    assert result.status == 2
    expected = {
        "library": "lacks lib/libmindspore_memory_pool.so, which",
        "symbol": f"lacks the symbol {dump}, which",
        "dependency": "links libacl_newer.so, which",
    }
    assert expected[lack] in result.stderr.splitlines()[-1]


@needs_mindspore
def test_an_untested_release_and_an_unknown_function_are_warned_of(shell):
    script = shell.write(
        """
        import ctypes
        from dryrun import releases, set_simulation
        releases.TESTED["mindspore"] = ("1.0",)
        set_simulation()
        import mindspore as ms
        ms.mint.ones(3).asnumpy()
        assert ctypes.CDLL("libascendcl.so").aclrtGetRunMode(None) == 0
        """
    )
    result = shell.python(script)
    assert result.status == 0, result.stderr
    assert "has not been tested with dry runs" in result.stderr
    assert re.findall(r"called CANN's (\w+)", result.stderr) == ["aclrtGetRunMode"]


@needs_mindspore
def test_a_sharded_graph_ends_by_a_normal_exit(shell):
    script = shell.write(
        """
        import dryrun
        dryrun.set_simulation()
        import mindspore as ms
        from mindspore import communication, nn, ops
        from mindspore.common.initializer import initializer

        ms.set_context(mode=ms.GRAPH_MODE)
        ms.set_device("Ascend")
        communication.init()
        ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", full_batch=True)

        class Columns(nn.Cell):
            def __init__(self):
                super().__init__()
                self.weight = ms.Parameter(initializer("normal", (4096, 8192)))
                self.product = ops.MatMul().shard(((1, 1), (1, 4)))

            def construct(self, x):
                return self.product(x, self.weight).mean()

        with nn.utils.no_init_parameters():
            net = Columns()
            optimizer = nn.Adam(net.trainable_params())
        train = nn.TrainOneStepCell(net, optimizer)
        for _ in range(2):
            train(ms.Tensor([[1.0] * 4096]))
        print(net.weight.shape)
        """
    )
    result = shell.python(script, RANK_SIZE="4", RANK_ID="0")
    assert (result.status, result.stdout) == (0, "(4096, 2048)\n"), result.stderr
    assert "called CANN's" not in result.stderr


@needs_mindspore
def test_the_doctor_resolves_every_patch(shell):
    result = shell.dryrun("doctor")
    assert "Patches with mindspore\n  all resolve" in result.stdout, result.stdout
    assert result.status == 0


@pytest.mark.parametrize(
    ("version", "options", "variables", "message"),
    [
        ("2.10.0", ["--device", "h100"], {}, "need an Ascend card, and h100 is none"),
        ("2.10.0", ["--device", "910a"], {}, "on a 910a MindSpore uses GE"),
        ("2.10.0", [], {"MS_ALLOC_CONF": "vmm_align_size:3MB"}, "must be a multiple of 2MB"),
        ("2.10.0", [], {"RANK_SIZE": "8", "RANK_ID": "8"}, "RANK_ID below it, not '8' and '8'"),
        ("2.10.0", [], {}, "has no Ascend plugin"),
    ],
)
def test_what_cannot_run_gets_one_line(shell, version, options, variables, message):
    write_package(shell, version)
    result = shell.run("import mindspore", *options, **variables)
    assert result.status == 2
    assert message in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr


@needs_mindspore
def test_the_pool_agrees_with_mindspores_own(shell, root):
    result = shell.python(root / "benchmarks/mindspore_pool.py", "--requests", "1000")
    assert result.status == 0, result.stdout + result.stderr
    rows = [line.split() for line in result.stdout.splitlines() if line.endswith("agree")]
    assert len(rows) == 4
    assert all(int(row[-3]) > 500 for row in rows)
