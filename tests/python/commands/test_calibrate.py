"""`dryrun calibrate`, on small recordings written here by hand, and on a real one."""

import csv
import json

import click
import pytest
import torch

import dryrun
from dryrun import _core, messages, session
from dryrun.commands.calibrate import calibrate
from dryrun.errors import SetupError
from dryrun.recordings import overlay

KERNEL_COLUMNS = [
    *("Name", "Type", "Start Time(us)", "Duration(us)"),
    *("Input Shapes", "Input Data Types", "Output Shapes", "Output Data Types"),
]
BLOCK_COLUMNS = [
    *("Name", "Size(KB)", "Allocation Time(us)", "Release Time(us)"),
    "Allocation Total Allocated(MB)",
]


def kernel(name, microseconds, inputs, output):
    dtypes = ";".join(["DT_BF16"] * len(inputs.split(";")))
    return [
        name,
        name.split("_")[-1],
        microseconds,
        f'"{inputs}"',
        dtypes,
        f'"{output}"',
        "DT_BF16",
    ]


PRODUCT = ["aclnnMatmul_MatMulV3Common_MatMulV3", 300, "512,1024;2048,1024", "512,2048"]
NORM = ["RmsNorm", 40, "512,1024;1024", "512,1024"]
# Each call: its operator, its kernels, and its result's and workspace's blocks in KiB.
CALLS = [
    ("aten::matmul", [kernel(*PRODUCT)], 2048.5, 7168.5),
    ("npu::npu_rms_norm", [kernel(*NORM)], 1024.5, 3072.5),
    (
        "npu::npu_rms_norm",
        [kernel("aclnnContiguous_SliceAiCore_Slice", 10, "512,2048", "512,1024"), kernel(*NORM)],
        1024.5,
        5120.5,
    ),
    ("aten::matmul", [kernel(PRODUCT[0], 70, "2048,2048;2048,2048", "2048,2048")], 8192.5, None),
]


def write_table(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


def record(folder, calls=CALLS, total=900):
    """The card runs a millisecond behind the host."""
    folder.mkdir(parents=True)
    kernels, blocks = [KERNEL_COLUMNS], [BLOCK_COLUMNS, ["aten::empty", 0.5, "", "5\t", ""]]
    for number, (operator, own, result, workspace) in enumerate(calls):
        now = 1_700_000_000_000_000 + 500 * number
        kernels += ([*row[:2], f"{now + 1000 + i}.125\t", *row[2:]] for i, row in enumerate(own))
        blocks.append([operator, result, f"{now}\t", "", 900])
        if workspace:
            blocks.append([operator, workspace, f"{now + 20}\t", f"{now + 40}\t", total])
    write_table(folder / "kernel_details.csv", kernels)
    write_table(folder / "operator_memory.csv", blocks)
    modules = [("APP", 1000), ("HCCL", 400), ("RUNTIME", 60), ("RUNTIME", 90), ("GE", 30)]
    write_table(folder / "npu_module_mem.csv", [("Component", "Total Reserved(MB)"), *modules])
    return folder


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Calibrates into mine.textproto, and returns what the command says."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, output="mine.textproto"):
        calibrate.main([*map(str, arguments), "--output", str(output)], standalone_mode=False)
        return capsys.readouterr().err

    return run


def cost(call):
    """Its workspace's block in KiB, and its microseconds."""
    with dryrun.simulate(overlays=["mine.textproto"]):
        import torch_npu

        kept = []

        def bf16(*shape):
            kept.append(torch.empty(shape, dtype=torch.bfloat16, device="npu"))
            return kept[-1]

        start, end = (torch.npu.Event(enable_timing=True) for _ in range(2))
        # The card is kept busy, so that it never waits for the host.
        bf16(2**28).fill_(1)
        start.record()
        kept.append(call(bf16, torch_npu.npu_rms_norm))
        end.record()
        end.synchronize()
        scratch = torch.npu.max_memory_allocated() - torch.npu.memory_allocated()
        return scratch / 1024, round(1000 * start.elapsed_time(end))


def test_recorded_calls_cost_what_they_did(run, tmp_path):
    assert "Found the call of 3 of 3 workspaces." in run(record(tmp_path / "flat"))
    assert cost(lambda bf16, _: bf16(2, 256, 1024) @ bf16(2048, 1024).t()) == (7168.5, 300)
    assert cost(lambda bf16, _: bf16(2048, 2048) @ bf16(2048, 2048)) == (0, 70)
    assert cost(lambda bf16, norm: norm(bf16(512, 1024), bf16(1024))) == (3072.5, 40)
    assert cost(lambda bf16, norm: norm(bf16(512, 2048)[:, :1024], bf16(1024))) == (5120.5, 50)
    # Other shapes keep the built-in rule: 16 MiB and 256 bytes.
    assert cost(lambda bf16, norm: norm(bf16(64, 1024), bf16(1024)))[0] == 16384.5


def test_a_real_layout_names_its_stack_and_its_whole_process(run, tmp_path):
    tables = record(tmp_path / "out/host_1_ascend_pt/ASCEND_PROFILER_OUTPUT")
    (tables.parent / "profiler_info_0.json").write_text(json.dumps({"cann_version": "8.3.RC1"}))
    write_table(tables / "memory_record.csv", [("Component", "Total Reserved(MB)"), ("APP", 1650)])
    run("out", "--device", "910b4")
    card = session.Run(session.Options(device="mine.textproto")).profile
    assert (card.product_name, card.runtime_overhead, card.caveat) == ("Ascend910B4", "250MiB", [])
    assert 'stack: "cann-8.3"' in (tmp_path / "mine.textproto").read_text()


def test_the_modules_alone_give_an_overhead_with_a_caveat(run, tmp_path):
    assert "Overhead: 120 MiB" in run(record(tmp_path / "flat"))
    assert "caveat" in (tmp_path / "mine.textproto").read_text()


def test_calls_that_disagree_get_no_workspace(run, tmp_path):
    said = run(record(tmp_path / "a"), record(tmp_path / "b", [(*CALLS[1][:3], 4096.5)]))
    assert "Unknown or varying for some shapes of npu_rms_norm" in said
    assert cost(lambda bf16, norm: norm(bf16(512, 1024), bf16(1024))) == (16384.5, 40)


def test_recordings_that_hide_workspaces_give_only_times(run, tmp_path):
    assert "TASK_QUEUE_ENABLE=2" in run(record(tmp_path / "queued", total=3))
    assert cost(lambda bf16, norm: norm(bf16(512, 1024), bf16(1024))) == (16384.5, 40)
    (record(tmp_path / "timed") / "operator_memory.csv").unlink()
    assert "profile_memory=True" in run("timed")
    assert "workspace {" not in (tmp_path / "mine.textproto").read_text()


def test_only_the_costliest_shapes_get_rules(run, tmp_path, monkeypatch):
    monkeypatch.setattr(overlay, "MOST_SHAPES", 1)
    assert "the rarer shapes of matmul" in run(record(tmp_path / "flat"))
    assert cost(lambda bf16, _: bf16(512, 1024) @ bf16(2048, 1024).t())[1] == 300
    assert cost(lambda bf16, _: bf16(2048, 2048) @ bf16(2048, 2048))[1] != 70


def test_its_definitions_replace_none_of_a_record(run, tmp_path):
    from google.protobuf import text_format

    def defined(records):
        return {text.split("=")[0].split("(")[0].strip() for each in records for text in each.let}

    run(record(tmp_path / "flat"))
    written = text_format.Parse((tmp_path / "mine.textproto").read_text(), messages.Profile())
    built_in = messages.Catalogue.FromString(_core.built_in_records())
    assert defined(written.record).isdisjoint(defined(built_in.record))


def test_text_from_the_user_stays_text(run, tmp_path):
    odd = 'x\\\' " } memory: "1GiB"\n# é'
    strange = [(odd, [kernel(odd, 5, "64", "64")], 0.5, None), *CALLS]
    (tmp_path / odd).write_text('base: "910b4"')
    run(record(tmp_path / f"{odd} folder", strange), "--device", odd)
    card = session.Run(session.Options(device="mine.textproto")).profile
    assert card.memory == "29.49GiB"
    assert [each.name for each in card.record] == ["matmul", "npu_rms_norm"]


def test_a_file_saved_on_windows_reads_the_same(run, tmp_path):
    table = record(tmp_path / "flat") / "kernel_details.csv"
    run("flat", output="clean.textproto")
    table.write_bytes(b"\xef\xbb\xbf" + table.read_bytes() + b",,,\r\n\r\n")
    run("flat")
    assert (tmp_path / "mine.textproto").read_text() == (tmp_path / "clean.textproto").read_text()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"Duration(us)", b"Time", "has no column 'Duration.us.'"),
        (b",300,", b",nan,", "line 2: Duration.us. is 'nan'"),
        (b"1700000000001000.125", b"1.7E+15", "line 2: Start Time.us. is '1.7E.15'"),
        (b"512,2048", b"512x2048", "line 2: Output Shapes"),
        (b",300,", b",", "line 2: it has 7 cells"),
        (b"RmsNorm", b"\xff", "is not UTF-8"),
        (b"DT_BF16", b"N/A", "ProfilerLevel.Level1"),
    ],
)
def test_a_bad_table_is_named_and_nothing_is_written(run, tmp_path, old, new, message):
    table = record(tmp_path / "flat") / "kernel_details.csv"
    table.write_bytes(table.read_bytes().replace(old, new))
    with pytest.raises(SetupError, match=message):
        run("flat")
    assert not (tmp_path / "mine.textproto").exists()


@pytest.mark.parametrize(
    ("arguments", "output", "message"),
    [
        (["absent"], "x", "absent does not exist"),
        (["empty"], "x", "no kernel_details.csv under empty"),
        (["flat/kernel_details.csv"], "x", "is not a folder"),
        ([], "x", "paths"),
        (["flat", "--device", "h100"], "x", "no Ascend card"),
        (["flat", "--stack", "cann-1"], "x", "cann-8.3"),
        (["flat"], "empty", "cannot write empty"),
        (["flat"], "flat/operator_memory.csv", "also an input"),
        (["flat"], "link", "also an input"),
        (["flat", "--device", "card"], "card", "also an input"),
    ],
)
def test_bad_usage(run, tmp_path, arguments, output, message):
    table = record(tmp_path / "flat") / "operator_memory.csv"
    before = table.read_bytes()
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").hardlink_to(table)
    (tmp_path / "card").write_text('base: "910b4"')
    with pytest.raises((SetupError, click.UsageError), match=message):
        run(*arguments, output=output)
    assert table.read_bytes() == before


def test_a_real_recording_is_not_exact_for_another_card(run, ground_truth):
    """A 910B2 has more cores than the recorded card, and its own rule asks for more."""
    run(ground_truth / "ascend-profiles/llm-rank0")
    card = session.Run(session.Options(device="910b2", overlays=["mine.textproto"]))
    query, key = ({"shape": [4096, 1, width], "dtype": "bfloat16"} for width in (2048, 1024))
    mask = {"shape": [2048, 2048], "dtype": "bool"}
    arguments = {"query": query, "key": key, "value": key, "atten_mask": mask}
    arguments |= {"head_num": 16, "input_layout": "SBH", "sparse_mode": 2}
    found = card.simulator.prepare("npu_fusion_attention", arguments, [query])
    assert (found["workspace"] + 32, found["evidence"]) == (69_207_552, "extrapolated")


def test_attention_is_known_by_its_whole_shape_in_any_version(run, tmp_path):
    name, shape = "aclnnFlashAttentionScoreV3_FlashAttentionScore_FlashAttentionScore", "512,1,256"
    attention = kernel(name, 777, ";".join([shape] * 3), shape)
    run(record(tmp_path / "flat", [("npu::npu_fusion_attention", [attention], 256.5, None)]))

    def microseconds(length, batch):
        def attend(bf16, _):
            heads = [bf16(length, batch, 256) for _ in range(3)]
            return torch.ops.npu.npu_fusion_attention(*heads, 2, "SBH")

        return cost(attend)[1]

    assert microseconds(512, 1) == 777 != microseconds(128, 4)


@pytest.mark.parametrize(
    ("function", "operator"),
    [("GroupedMatmulV4", "npu_grouped_matmul"), ("MoeTokenPermute", "npu_moe_token_permute")],
)
def test_a_function_of_torch_npu_finds_its_operator(run, tmp_path, function, operator):
    launched = kernel(f"aclnn{function}_{function}_{function}", 9, "64,64", "64,64")
    run(record(tmp_path / "flat", [(f"npu::{operator}", [launched], 8.5, None)]))
    assert f'name: "{operator}' in (tmp_path / "mine.textproto").read_text()
