"""`dryrun run`, `devices` and `replay`, as a user types them."""

import json
import pickle
import signal
import subprocess
import sys

import pytest

GIB = 2**30
TRAINING = """
    import sys, torch, torch_npu
    model = torch.nn.Linear(32768, 32768, bias=False, device="npu")
    optimizer = torch.optim.Adam(model.parameters(), foreach=False)
    for step in range(5):
        model(torch.empty(1, 32768, device="npu")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        print("step", step, *sys.argv[1:])
"""


def test_the_llama_example_fits(shell, root):
    result = shell.dryrun(
        "run", "--json", "r.json", root / "examples/llama_train.py", "--steps", "2"
    )
    assert result.status == 0, result.stderr
    assert "dryrun: FITS on 910b3" in result.stderr and "dryrun" not in result.stdout
    report = json.loads((shell.folder / "r.json").read_text())
    # Llama-3-8B has 8,030,261,248 parameters.
    parameter_bytes = int(report["ranks"][0]["peak"]["parameter_bytes"])
    assert parameter_bytes == pytest.approx(2 * 8_030_261_248, rel=1e-4)
    assert (
        report["fits"]
        and report["host_reads"] is not None
        and report["compilations"]["count"] == "0"
    )


def test_the_speech_decoder_example(shell, root):
    result = shell.dryrun("run", root / "examples/speech_decoder.py")
    off, on = result.stdout.splitlines()
    # Linear's 1,000 inputs pad to 1,008. As [1, O, I, K], the first stage's [1536, 768, 16] has
    # one row, which pads to sixteen; so has every convolution with one group.
    convolutions = 1536 * 768 * 16 + 768 * 384 * 10 + 384 * 192 * 8 + 192 * 96 * 6
    padding = 2 * (1536 * 8 + 15 * convolutions + (16 * 16 - 1) * 96 * 7)
    assert off.endswith(" 0 of padding") and on.endswith(f" {padding:,} of padding")


def test_a_budget_and_a_step_limit(shell):
    result = shell.run(TRAINING, "--steps", "1", "--budget", "8 GiB")
    assert (result.status, result.stdout, result.report["fits"]) == (3, "", False)
    assert "fewer than two" in result.stderr


@pytest.mark.parametrize(("policy", "steps"), [("report", "5"), ("raise", "0")])
def test_out_of_memory(shell, policy, steps):
    (shell.folder / "small.textproto").write_bytes(
        b'\xef\xbb\xbfbase: "910b3"\r\nmemory: "10GiB"\r\n'
    )
    result = shell.run(TRAINING, "--device", "small.textproto", "--oom", policy)
    assert (result.status, result.report["steps"]) == (3, steps)
    # Beside the 4 GiB weight, backward makes its gradient transposed and then copies it.
    assert result.report["ranks"][0]["out_of_memory"]["location"] == "script.py:6"


def test_level_0_leaves_memory_out_and_level_2_is_explained(shell):
    source = "import torch; torch.empty(2**40, device='npu')"
    result = shell.run(source, MS_SIMULATION_LEVEL="0")
    assert (result.status, result.report["ranks"]) == (0, [])
    result = shell.run("", MS_SIMULATION_LEVEL="2")
    assert "treated as level 1" in result.stderr


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("1 / 0", 1),
        ("raise SystemExit(7)", 1),
        ("import torch; torch.ones(1, device='npu'); raise SystemExit", 0),
        ("import os; os._exit(4)", 1),
        ("import os; os.abort()", 1),
    ],
)
def test_any_ending_still_reports(shell, source, status):
    result = shell.run(source)
    assert result.status == status
    assert result.report["outcome"] == ("FAILED" if status else "FINISHED")


def test_ctrl_c_still_reports(shell):
    script = shell.write("import time; print('ready', flush=True); time.sleep(600)")
    command = [sys.executable, "-m", "dryrun", "run", script]
    with subprocess.Popen(
        command,
        cwd=shell.folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert "it was interrupted" in process.communicate()[1]
    assert process.returncode == 1


def test_a_folder_of_outputs_does_not_hide_the_package_of_its_name(shell):
    (shell.folder / "json").mkdir()
    (shell.folder / "data").write_text("[]")
    assert shell.dryrun("run", "-m", "json.tool", "data").stdout == "[]\n"


def test_arguments_after_the_program_are_its_own(shell):
    shell.write("import sys; print(__name__, sys.argv[1:])", "job.py")
    for program in (["job.py"], ["-m", "job"]):
        result = shell.dryrun("run", *program, "--device", "x", "--help")
        assert result.stdout == "__main__ ['--device', 'x', '--help']\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--device", "tpu", "job.py"], "910b3"),
        (["--device", "broken.textproto", "job.py"], "line 1"),
        (["missing.py"], "no such file"),
        (["-m", "missing"], "no module"),
        (["--json", "nowhere/r.json", "job.py"], "cannot write"),
        (["--json", "job.py", "job.py"], "also an input"),
        (["--budget", "lots", "job.py"], "lots"),
        (["--steps", "0", "job.py"], "--steps"),
        (["--transfer", "--device", "h100", "job.py"], "NPU"),
    ],
)
def test_bad_usage_gets_one_line_before_the_script_starts(shell, arguments, cause):
    shell.write("print('started')", "job.py")
    shell.write("memory = 3", "broken.textproto")
    result = shell.dryrun("run", *arguments)
    assert (result.status, result.stdout) == (2, "")
    assert cause in result.stderr and result.stderr.count("\n") == 1


def test_a_bad_allocator_setting(shell):
    result = shell.run("", PYTORCH_NPU_ALLOC_CONF="expandable_segments:True,max_split_size_mb:64")
    assert result.status == 2 and "expandable_segments" in result.stderr


def test_devices_lists_the_contracts_cards(shell):
    names = {line.split()[0] for line in shell.dryrun("devices").stdout.splitlines()}
    assert names >= {"910a", "910b2", "910b3", "910b4", "910c", "310p"}
    assert names >= {"a100-40gb", "a100-80gb", "h100", "h200", "l40s", "rtx-4090", "rtx-3060"}


def test_a_runs_own_snapshot_replays_to_its_figures(shell):
    run = shell.run(TRAINING, "--snapshot", "run.pickle")
    assert shell.dryrun("replay", "run.pickle", "--json", "replay.json").status == 0
    replayed = json.loads((shell.folder / "replay.json").read_text())["ranks"][0]
    assert replayed["peak_reserved_bytes"] == run.report["ranks"][0]["peak_reserved_bytes"]
    assert shell.dryrun("replay", "run.pickle", "--device", "rtx-3060").status == 3


class Code:
    def __reduce__(self):
        return open, ("ran", "w")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (pickle.dumps(Code()), "refers to code"),
        (pickle.dumps({"segments": [], "device_traces": [[]]})[:-9], "truncated"),
        (pickle.dumps({"weights": 1}), "not a memory snapshot"),
        (b"", "not a memory snapshot"),
        (None, "over the limit"),
    ],
)
def test_replay_refuses_bad_files(shell, content, cause):
    with (shell.folder / "bad.pickle").open("wb") as file:
        file.truncate(64 * GIB) if content is None else file.write(content)
    result = shell.dryrun("replay", "bad.pickle")
    assert result.status == 2 and cause in result.stderr and result.stderr.count("\n") == 1
    assert not (shell.folder / "ran").exists()
