"""Runs the examples of the pages on planning, CI and the report."""

import multiprocessing
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys

import pytest

# Every command is forked from one process that has paid for the imports.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["transformers.models.llama.modeling_llama"])


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def become(command, folder):
    os.chdir(folder)
    output = os.open("output", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    for stream in (1, 2):
        os.dup2(output, stream)
    sys.argv = shlex.split(command)
    runpy.run_module(sys.argv[0], run_name="__main__")


def run(command, folder):
    process = PROCESSES.Process(target=become, args=(command, folder))
    process.start()
    process.join()
    output = (folder / "output").read_text()
    assert process.exitcode == 0, output
    return output


def without_figures(text):
    return " ".join(re.sub(r"(?<![^\s=+(])[\d.,]+\b", "N", text).split())


def gibibytes(text):
    return [float(size) for size in re.findall(r"([\d.]+) GiB", text)]


@pytest.mark.parametrize(
    "name", ["capacity-planning", "ci", "layouts", "report", "serving", "step-time"]
)
def test_the_examples_run_and_print_what_is_shown(name, root, tmp_path):
    (tmp_path / "examples").symlink_to(root / "examples")
    output = None
    for language, text in blocks(root / f"docs/{name}.md"):
        if language == "python" and text.startswith("# "):
            (tmp_path / text.split()[1]).write_text(text)
        elif language == "python":
            exec(compile(text, "example.py", "exec"), {})
        elif language == "cpp":
            assert text in (root / "tests/cpp/gtest_helpers_test.cc").read_text()
        elif language == "sh":
            for command in text.splitlines():
                output = run(command, tmp_path)
        elif output is not None:
            for line in text.splitlines():
                # That depends on the machine.
                shown = line.partition("by the kernel")[0]
                assert without_figures(shown) in without_figures(output)
                for size in gibibytes(shown):
                    assert pytest.approx(size, rel=0.01) in gibibytes(output), shown
            output = None


def test_the_published_error_is_not_stale(root, ground_truth):
    benchmark = runpy.run_path(root / "benchmarks/roofline_error.py")
    table = benchmark["table"](ground_truth / "ascend-profiles")
    assert table in (root / "docs/accuracy.md").read_text()


def test_the_workflow_passes_actionlint(root):
    actionlint = shutil.which("actionlint", path=f"{root}/.tools/bin:{os.environ['PATH']}")
    if actionlint is None:
        pytest.skip("actionlint is not installed")
    subprocess.run([actionlint, root / "examples/github-actions.yml"], check=True)
