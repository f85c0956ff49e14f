"""Runs scripts on virtual clusters, from one server process that has imported the frameworks.

Ranks fork from it, and so import nothing anew. The test process cannot serve: a process that has
run a backward pass cannot fork another that does.
"""

import atexit
import dataclasses
import functools
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

import dryrun
from dryrun import _core, messages, session
from dryrun.job import supervisor
from dryrun.job.program import Program
from dryrun.reports.outputs import Outputs

PRELUDE = """
import os, sys, torch, torch.distributed as dist
dist.init_process_group()
rank, world = dist.get_rank(), dist.get_world_size()
torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
def npu(values, **options): return torch.tensor(values, device="npu", **options)
"""
TRAINER = """
import sys, torch, transformers
config = transformers.LlamaConfig(
    vocab_size=8192, hidden_size=2048, intermediate_size=4096, num_hidden_layers=2
)
with torch.device("npu"):
    model = transformers.LlamaForCausalLM(config)
print(model.num_parameters())
arguments = transformers.TrainingArguments(
    "out", max_steps=2, per_device_train_batch_size=1, bf16=True, disable_tqdm=True, **OPTIONS
)
rows = [{"input_ids": list(range(64)), "labels": list(range(64))}] * 64
trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
trainer.train()
torch.empty(40 * 2**30, dtype=torch.uint8, device="npu")
trainer.evaluate()
"""


@dataclasses.dataclass
class Job:
    status: int
    report: object
    stdout: str
    stderr: str

    @property
    def stand_ins(self):
        return {rank.rank: rank.stands_for for rank in self.report.ranks}

    def check(self):
        assert self.status == 0, self.stderr
        return self


def run_job(folder, source, *arguments, prelude=PRELUDE, snapshot=None, **options):
    """`options` are those of `dryrun run`."""
    (folder / "job.py").write_text(prelude + textwrap.dedent(source))
    print(json.dumps([str(folder), arguments, snapshot, options]), file=_server().stdin, flush=True)
    status = int(_server().stdout.readline())
    report = messages.Report.FromString((folder / "report").read_bytes())
    return Job(status, report, (folder / "stdout").read_text(), (folder / "stderr").read_text())


def is_running(process):
    try:
        return psutil.Process(int(process)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def ends_soon(process):
    deadline = time.monotonic() + 20
    while is_running(process) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not is_running(process)


def traffic(rank):
    """{group: {collective: (calls, bytes)}}"""
    return {
        group.name: {row.name: (row.calls, row.bytes) for row in group.collectives}
        for group in rank.groups
    }


@functools.cache
def _server():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    server = subprocess.Popen([sys.executable, __file__], text=True, **pipes)
    atexit.register(server.communicate)
    return server


def _serve():
    # A shell that runs the tests in the background has it ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    with dryrun.simulate():
        import deepspeed.runtime.zero.muon.muon_optimizer  # noqa: F401
        import torch.distributed.pipelining  # noqa: F401
        from transformers import LlamaForCausalLM, Trainer  # noqa: F401
    for request in sys.stdin:
        folder, arguments, snapshot, options = json.loads(request)
        os.chdir(folder)
        multiprocessing.process.ORIGINAL_DIR = folder
        for number, name in ((1, "stdout"), (2, "stderr")):
            with Path(name).open("w") as file:
                os.dup2(file.fileno(), number)
        job = supervisor.Job(
            Program.python("job.py", *arguments),
            session.Options(**options),
            Outputs(snapshot=snapshot and Path(snapshot).absolute()),
            shares_imports=True,
        )
        report = supervisor.run(job).report
        Path("report").write_bytes(report)
        print(_core.exit_status(report), file=replies, flush=True)


if __name__ == "__main__":
    _serve()
