"""A job is a command and every process under it: all are on the card, and give one verdict."""

import os
import shlex
import signal
import subprocess
import sys

import pytest
from cluster_jobs import ends_soon, run_job

GIB = 2**30
# Prints the card's name if the process is in a dry run, without starting one.
WHERE = "import sys; print(sys.modules['dryrun.runs'].current().profile.name)"
PRELUDE = """
import ctypes, multiprocessing, os, signal, subprocess, sys, threading, time, torch
def hold(gib): return torch.empty(gib * 2**30, dtype=torch.uint8, device="npu")
def hold_briefly(gib): hold(gib)
def start(work, *arguments, how="fork"):
    process = multiprocessing.get_context(how).Process(target=work, args=arguments)
    process.start()
    return process
"""


def job(tmp_path, source, **options):
    return run_job(tmp_path, source, prelude=PRELUDE, **options)


@pytest.mark.parametrize(
    "command",
    [
        "python where.py",
        "python -u -m where",
        "python -I where.py",
        "python -W ignore -Ec 'import where'",
        "env -i {python} where.py",
        "PYTHONPATH=elsewhere LD_PRELOAD= python where.py",
        "'cd . && PYTHONPATH=elsewhere python where.py'",
        "'export A=1; python where.py'",
        "-- bash train.sh",
        "train.sh",
        "python -c 'import subprocess as s, sys; s.run([sys.executable, \"where.py\"], env={{}})'",
        "python -c 'import os; os.environ.clear(); os.system(\"{python} where.py\")'",
    ],
)
def test_every_way_to_start_python_leads_to_the_card(shell, command):
    shell.write(WHERE, "where.py")
    shell.write("unset PYTHONPATH DRYRUN_JOB\npython where.py", "train.sh")
    words = shlex.split(command.format(python=sys.executable))
    result = shell.dryrun("run", "--device", "910b4", *words)
    assert (result.stdout, result.status) == ("910b4\n", 1), result.stderr
    assert "NOTHING RAN" in result.stderr


def test_the_environments_own_sitecustomize_still_runs(shell):
    (shell.folder / "own").mkdir()
    shell.write("answer = 42", "own/sitecustomize.py")
    result = shell.run("import sitecustomize; print(sitecustomize.answer)", PYTHONPATH="own")
    assert result.stdout == "42\n", result.stderr


def test_an_interpreter_without_dryrun_may_not_load_a_framework(shell):
    assert shell.python("-m", "venv", "--without-pip", "other").status == 0
    shell.write("print('the real one')", "torch.py")
    shell.write(
        "other/bin/python -c 'print(1)'\nother/bin/python -c 'import torch'\nsleep 600", "a.sh"
    )
    result = shell.dryrun("run", "bash", "a.sh")
    assert (result.status, result.stdout) == (2, "1\n")
    assert "other/bin/python, which cannot import dryrun" in result.stderr


CHILDREN = {
    "fork": "start(hold, 100).join()",
    "spawn": "start(hold, 100, how='spawn').join()",
    "subprocess": "subprocess.run([sys.executable, __file__, 'child'])",
    "exec": "os.execv(sys.executable, [sys.executable, __file__, 'child'])",
    "pool": "(pool := multiprocessing.Pool(1)).apply(hold_briefly, [100]); pool.terminate()",
}


@pytest.mark.parametrize("how", CHILDREN)
def test_a_child_that_does_not_fit_fails_the_job(tmp_path, how):
    source = f"""
        if sys.argv[1:]: hold(100)
        elif __name__ == "__main__": {CHILDREN[how]}
    """
    result = job(tmp_path, source)
    assert (result.status, result.report.error) == (3, ""), result.stderr
    assert result.report.ranks[0].peak_allocated_bytes == pytest.approx(100 * GIB, abs=2**21)


def test_processes_on_one_card_add_up_only_while_both_run(tmp_path):
    in_turn = job(tmp_path, "start(hold, 40).join(); start(hold, 40).join()")
    assert in_turn.check().report.ranks[0].peak_allocated_bytes == pytest.approx(40 * GIB, 1e-4)
    source = """
        both = multiprocessing.Barrier(2)
        def work(): kept = hold(40); both.wait()
        for process in [start(work), start(work)]: process.join()
    """
    assert job(tmp_path, source).status == 3
    on_two_cards = """
        both = multiprocessing.Barrier(2)
        def work(card): os.environ["ASCEND_RT_VISIBLE_DEVICES"] = card; kept = hold(40); both.wait()
        for process in [start(work, "2"), start(work, "5")]: process.join()
    """
    assert [card.device_index for card in job(tmp_path, on_two_cards).check().report.ranks] == [
        2,
        5,
    ]


LOSSES = {
    "a thread died of ZeroDivisionError": "threading.Thread(target=lambda: 1 / 0).start()",
    "ZeroDivisionError": "start(lambda: 1 / 0).join()",
    "exited with status 5": "start(lambda: (hold(1), os._exit(5))).join()",
    "was killed": "start(lambda: (hold(1), os.kill(os.getpid(), 9))).join()",
    "Terminated": "start(lambda: (hold(1), signal.raise_signal(15), time.sleep(60))).join()",
    "KeyError": "open('b.py', 'w').write('{}[0]'); os.system('python b.py')",
    "AttributeError": "if __name__ == '__main__':\n def f(): 0\n start(f, how='spawn').join()",
    "interrupted": "try: signal.raise_signal(2)\nexcept KeyboardInterrupt: pass",
    "Segmentation fault": "ctypes.string_at(0)",
    # Tuples are hashed with no check of the stack's depth.
    "in native code": "deep = ()\nfor _ in range(10**6): deep = (deep,)\nhash(deep)",
}


@pytest.mark.parametrize("error", LOSSES)
def test_a_job_that_lost_part_of_its_work_does_not_fit(tmp_path, error):
    parts = ["kept = hold(1)", LOSSES[error]]
    # A fork can use the card only if its parent has not yet done so.
    result = job(tmp_path, "\n".join(parts[::-1] if "hold" in parts[1] else parts))
    assert (result.status, result.report.fits) == (1, False), result.stderr
    assert error in result.report.error and result.report.ranks[0].peak_allocated_bytes >= GIB


def test_an_error_raised_for_running_out_of_memory_is_out_of_memory(tmp_path):
    source = "try: hold(100)\nexcept RuntimeError: raise SystemError('the step failed')"
    assert job(tmp_path, source, oom="raise").status == 3


def test_helpers_may_fail_or_be_killed(tmp_path):
    source = """
        subprocess.run([sys.executable, "-c", "import flash_attn"])
        subprocess.run([sys.executable, "-m", "json.tool", "/dev/null"])
        sys.last_value = KeyError("as pytest leaves after an expected failure")
        sleeper = start(time.sleep, 600); sleeper.kill(); sleeper.join()
        for batch in torch.utils.data.DataLoader(range(4), num_workers=2): batch.npu()
    """
    assert job(tmp_path, source, cards=2).check().report.fits


def test_exit_handlers_still_have_the_card_and_stdout_may_be_replaced(shell):
    result = shell.run(
        """
        import atexit, sys, torch
        class Tee:
            write = flush = lambda *_: None
        sys.stdout = Tee()
        atexit.register(torch.empty, 2**28, device="npu")
        """
    )
    assert result.status == 0 and "Traceback" not in result.stderr
    assert int(result.report["ranks"][0]["peak_allocated_bytes"]) >= GIB


def test_the_step_limit_in_a_child_ends_the_job(shell):
    shell.write(
        """
        import threading, time, torch
        threading.Thread(target=time.sleep, args=[600]).start()
        weight = torch.ones(4, device="npu", requires_grad=True)
        optimizer = torch.optim.SGD([weight])
        while True: weight.sum().backward(); optimizer.step()
        """,
        "train.py",
    )
    result = shell.dryrun("run", "--steps=2", "--snapshot=s", "python train.py; echo next; exit 9")
    assert (result.status, result.stdout) == (0, ""), result.stderr
    assert "in the first 2 steps" in result.stderr and (shell.folder / "s").stat().st_size


def test_work_in_the_background_counts_and_nothing_outlives_the_job(shell):
    shell.write("import torch; torch.empty(2**40, device='npu')", "train.py")
    shell.write(
        "setsid sleep 600 >/dev/null 2>&1 & echo $!; (sleep 1; nohup python train.py) &", "a.sh"
    )
    result = shell.dryrun("run", "bash", "a.sh")
    assert result.status == 3 and ends_soon(result.stdout.strip()), result.stderr


def test_a_command_that_fails_is_not_saved_by_a_child_that_fits(shell):
    result = shell.dryrun("run", "python -c 'import torch; torch.ones(1).npu()'; exit 4")
    assert result.status == 1 and "the command exited with status 4" in result.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_hung_program_still_reports(shell, number):
    script = shell.write(
        """
        import ctypes, os, torch
        kept = torch.empty(2**28, device="npu")
        print(os.getpid(), flush=True)
        mutex = ctypes.create_string_buffer(64)
        for _ in range(2): ctypes.PyDLL(None).pthread_mutex_lock(mutex)
        """
    )
    (scratch := shell.folder / "tmp").mkdir()
    with subprocess.Popen(
        [sys.executable, "-m", "dryrun", "run", "--html", "r.html", script],
        cwd=shell.folder,
        env={**os.environ, "TMPDIR": str(scratch)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    ) as command:
        program = command.stdout.readline().strip()
        command.send_signal(number)
        report = command.communicate(timeout=60)[1]
    assert command.returncode == 1 and "INCOMPLETE" in report and "1.00 GiB allocated" in report
    assert ends_soon(program) and (shell.folder / "r.html").exists()
    assert not list(scratch.glob("dryrun-*"))


@pytest.mark.parametrize(
    ("rest", "status"),
    [
        ("job.py | true", 1),
        ("job.py >&-", 1),
        ("job.py 2>/dev/full", 1),
        ("--trace /dev/full job.py", 2),
        ("--html /dev/full job.py", 2),
    ],
)
def test_the_report_survives_outputs_that_fail(shell, rest, status):
    shell.write("print('step 1')", "job.py")
    line = f"set -o pipefail; {sys.executable} -m dryrun run --json r.json {rest}"
    done = subprocess.run(["bash", "-c", line], cwd=shell.folder, capture_output=True, text=True)
    assert (shell.folder / "r.json").exists() and "dryrun/" not in done.stderr
    assert done.returncode == status and ("cannot write /dev/full" in done.stderr) == (status == 2)


def test_a_file_name_in_another_encoding(shell):
    locale = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    result = shell.run("", "--trace", "迹.json", **locale)
    assert "Traceback" not in result.stderr and (shell.folder / "迹.json").exists()
