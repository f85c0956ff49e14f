"""`dryrun fit`. Each search pays for importing PyTorch, so a few of them cover a lot."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

# With the allocator's pad, n GiB less 512 bytes take a segment of exactly n GiB.
HOLD = "lambda gib: torch.empty(gib * 2**30 - 512, dtype=torch.uint8, device=device)"


def probes(search):
    return {probe["value"]: probe["result"] for probe in search["probes"]}


def test_the_limit_is_that_of_each_card_with_its_retry(shell):
    shell.write("import sys; SIZE = int(sys.argv[1].removeprefix('--size='))", "settings.py")
    (shell.folder / "weights.safetensors").write_bytes(b"real")
    script = shell.write(
        f"""
        import os
        os.environ["HF_HOME"] = "/chosen"
        import huggingface_hub.constants, torch, torch_npu
        from safetensors.torch import save_file
        from settings import SIZE

        assert huggingface_hub.constants.HF_HOME == "/chosen"
        assert SIZE != 4, "four is unlucky"
        print("the program's own output")
        device, hold = "npu", {HOLD}
        # Both together are too much, so the larger fits only once the cache has been emptied.
        hold(10)
        save_file({{"weights": hold(SIZE)}}, "weights.safetensors")
        """
    )
    result = shell.dryrun(
        *("fit", "--vary", "size=1..512", "--device", "Ascend910B4", "--device", "910b3"),
        *("--json", "fit.json", "--html", "fit.html", script, "--size={size}"),
    )
    assert (result.status, result.stdout) == (0, ""), result.stderr
    report = json.loads((shell.folder / "fit.json").read_text())
    # 29.49 and 60.96 GiB, less 0.4 for the runtime.
    assert [(each["device"], each["best_value"]) for each in report["searches"]] == [
        ("910b4", 29),
        ("910b3", 60),
    ]
    assert (report["best_value"], report["fits"]) == (29, True)
    assert report["ranks"][0]["allocation_retries"] == "1"
    tried = probes(report["searches"][0])
    assert (tried[4], tried[29], tried[30]) == ("REJECTED", "FITS", "DOES_NOT_FIT")
    assert "skipped: AssertionError: four is unlucky" in result.stderr
    rows = [line.split()[:4] for line in result.stderr.splitlines()]
    assert ["910b3", "60", "60.40", "GiB"] in rows
    assert "needs 29.40 GiB" in (shell.folder / "fit.html").read_text()
    assert (shell.folder / "weights.safetensors").read_bytes() == b"real"


def test_fewest_cards_skips_counts_that_the_script_rejects(shell):
    script = shell.write(
        f"""
        import torch, torch.distributed as dist

        dist.init_process_group()
        cards = dist.get_world_size()
        if 12 % cards:
            raise SystemExit(f"{{cards}} cards do not divide 12 heads")
        device, hold = "cuda", {HOLD}
        shard = hold(120 // cards)
        dist.all_reduce(shard)
        """
    )
    result = shell.dryrun(
        *("fit", "--vary", "cards=1..12", "--device", "h100", "--budget", "25g"),
        *("--json", "fit.json", "--html", "fit.html", "--trace", "trace.json", script),
    )
    assert result.status == 0, result.stderr
    report = json.loads((shell.folder / "fit.json").read_text())
    assert (report["best_value"], report["cards"]) == (6, 6)
    tried = probes(report["searches"][0])
    assert (tried[4], tried[5], tried[6]) == ("DOES_NOT_FIT", "REJECTED", "FITS")
    # The page and the trace come from a rank's own process.
    assert 'id="timeline"' in (shell.folder / "fit.html").read_text()
    events = json.loads((shell.folder / "trace.json").read_text())["traceEvents"]
    assert "all_reduce" in [event["name"] for event in events]


@pytest.mark.parametrize(
    ("source", "count", "shown"),
    [
        ("import no_such_package", 1, "No module named 'no_such_package'"),
        ("import os; os.kill(os.getpid(), 9)", 3, "the command was ended by a signal (Killed)"),
    ],
)
def test_a_broken_program_is_no_out_of_memory(shell, source, count, shown):
    result = shell.dryrun("fit", "--vary", "n=1..3", shell.write(source), "{n}")
    assert result.status == 1
    assert result.stderr.count("skipped") == count
    assert shown in result.stderr


def test_a_program_that_never_uses_the_card_is_probed_once(shell):
    result = shell.dryrun("fit", "--vary", "n=1..512", shell.write("pass"), "{n}")
    assert (result.status, result.stderr.count("skipped")) == (1, 1)
    assert "NOTHING RAN" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--vary batch=1-8 script.py {batch}", "--vary takes NAME=LOW..HIGH"),
        ("--vary batch=8..1 script.py {batch}", "needs 1 <= LOW <= HIGH"),
        ("--vary batch=1..8 script.py --batch 1", "put {batch} among"),
        ("--vary cards=1..8 --cards 2 script.py", "both given and varied"),
        ("--vary cards=1..8 --device 910b3 --device 911 script.py", "unknown device '911'"),
    ],
)
def test_bad_usage_gets_one_line_before_any_probe(shell, arguments, message):
    shell.write("open('ran', 'w')")
    result = shell.dryrun("fit", *arguments.split())
    assert (result.status, result.stderr.count("\n")) == (2, 1)
    assert message in result.stderr
    assert not (shell.folder / "ran").exists()


def test_an_interrupted_search_leaves_nothing_behind(shell):
    script = shell.write("import time; time.sleep(600)")
    scratch = shell.folder / "scratch"
    scratch.mkdir()
    command = [sys.executable, "-m", "dryrun", "fit", "--vary", "n=1..8", script, "{n}"]
    variables = {**os.environ, "TMPDIR": str(scratch)}
    with subprocess.Popen(command, cwd=shell.folder, env=variables) as search:
        while search.poll() is None and not list(scratch.glob("*/processes/*.json")):
            time.sleep(0.05)
        started = psutil.Process(search.pid).children(recursive=True)
        search.send_signal(signal.SIGTERM)
    assert search.returncode == 1
    assert len(started) >= 3 and not any(process.is_running() for process in started)
    assert not list(scratch.iterdir())
