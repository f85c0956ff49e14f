"""The real vLLM, with few layers where that will do. `make serving` installs it."""

import importlib.util
import json
import re
import runpy
import socket

import pytest
from support import ROOT

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("vllm_ascend"), reason="vllm-ascend is not installed"
)
write_model = runpy.run_path(ROOT / "benchmarks/serving/models.py")["write"]

GENERATE = """
    from vllm import LLM, SamplingParams
    if __name__ == "__main__":
        llm = LLM("model", {})
        for answer in llm.generate(["Hello", "a" * 3000], SamplingParams(max_tokens=12)):
            print("ANSWER", answer.outputs[0].text)
"""


def test_a_start_up_is_that_of_a_real_card(shell):
    """Qwen3-0.6B on an A3 die, from vllm-ascend's Quickstart."""
    write_model("qwen3-0.6b", shell.folder / "model")
    result = shell.run(GENERATE.format(""), "--device", "910c")
    assert result.status == 0, result.stdout + result.stderr
    assert result.stdout.count("ANSWER  This is fil\n") == 2
    (engine,) = result.report["serving"]
    assert int(engine["weight_bytes"]) / 2**30 == pytest.approx(1.1397, rel=0.001)
    assert int(engine["kv_cache_tokens"]) == pytest.approx(514_688, rel=0.005)
    assert int(engine["load"]["output_tokens"]) == 24


def test_one_rank_stands_for_a_quantised_mixture_of_experts(shell):
    write_model("qwen3-30b-a3b-w8a8", shell.folder / "model", num_hidden_layers=2)
    result = shell.run(GENERATE.format("tensor_parallel_size=4, enable_expert_parallel=True"))
    assert "Error ignored" not in result.stdout + result.stderr
    assert result.status == 0, result.stdout + result.stderr
    (rank,), (engine,) = result.report["ranks"], result.report["serving"]
    assert rank["stands_for"] == "0-3"
    assert any(group["backend"] == "hccl" for group in rank["groups"])
    # One byte for each weight of a layer, two for the tables', and 30 MiB of angles.
    layer = 2048 * (128 * 3 * 768 + 2 * 4096 + 2 * 512)
    expected = (2 * layer + 2 * 2 * 151936 * 2048) / 4 + 30 * 2**20
    assert int(engine["weight_bytes"]) == pytest.approx(expected, rel=0.01)


def serve_then(shell, then, flags=""):
    write_model("llama-3-8b", shell.folder / "model", num_hidden_layers=2)
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    script = f"""
        vllm serve model --host 127.0.0.1 --port {port} {flags} &
        python {ROOT}/benchmarks/serving/client.py {port} $! || exit
        {then}
    """
    return shell.dryrun("run", "--json", "report.json", "bash", shell.write(script, "ci.sh"))


def test_a_server_answers_clients_and_ends_by_a_signal(shell):
    result = serve_then(shell, "kill -TERM $! && wait $!")
    assert result.status == 0, result.stdout + result.stderr
    (engine,) = json.loads((shell.folder / "report.json").read_text())["serving"]
    assert int(engine["load"]["output_tokens"]) == 20 + 64 + 9


def test_a_load_takes_the_cards_time_and_the_plan_agrees(shell):
    write_model("llama-3-8b", shell.folder / "model", num_hidden_layers=4)
    load = ("--load", "requests=16,concurrency=8,input=512,output=64", "--json", "report.json")
    found = []
    for command in ("run", "vllm serve model"), ("plan", "model --mode serve --cards 1"):
        result = shell.dryrun(command[0], *load, *command[1].split())
        assert result.status == 0, result.stdout + result.stderr
        found += json.loads((shell.folder / "report.json").read_text())["serving"]
    engine, planned = found
    assert int(planned["kv_cache_tokens"]) == pytest.approx(
        int(engine["kv_cache_tokens"]), rel=0.02
    )
    # Four layers and the output table, at the 1.25 TB a second of real products with few rows.
    reading = 2 * 4096 * (4 * (3 * 14336 + 2 * 4096 + 2 * 1024) + 128256) / 1.25e12
    # A step also has up to 200 small kernels, of some 5 microseconds each.
    for each in found:
        assert reading < each["load"]["each_later_token"]["p50"] < reading + 1e-3


def test_a_model_that_is_too_large_does_not_fit(shell):
    write_model("llama-3-70b", shell.folder / "model", num_hidden_layers=40)
    result = shell.run(GENERATE.format("enforce_eager=True"))
    assert result.status == 3 and "DOES NOT FIT" in result.stderr, result.stderr


def test_only_a_request_without_a_limit_gets_a_short_answer(shell):
    write_model("llama-3-8b", shell.folder / "model", num_hidden_layers=1)
    result = shell.run("""
        from vllm import LLM, SamplingParams
        if __name__ == "__main__":
            llm = LLM("model", enforce_eager=True, max_model_len=128)
            for settings in {"max_tokens": None}, {"max_tokens": 126}, {"stop": "fil"}:
                (answer,) = llm.generate({"prompt_token_ids": [5, 6]}, SamplingParams(**settings))
                print("LENGTH", len(answer.outputs[0].token_ids))
    """)
    assert result.status == 0, result.stdout + result.stderr
    assert re.findall(r"LENGTH (\d+)", result.stdout) == ["64", "126", "12"]
    assert int(result.report["serving"][0]["load"]["requests"]) == 3


@pytest.mark.parametrize(
    ("then", "status", "words"),
    [
        ("kill -TERM $PPID; wait", 0, "FITS"),
        ("sleep 600 & kill -TERM $PPID; wait", 1, "interrupted by SIGTERM"),
        ("pkill -KILL -P $! -f EngineCore; wait", 1, "engine was killed"),
    ],
)
def test_a_server_has_finished_only_if_it_alone_was_stopped(shell, then, status, words):
    result = serve_then(shell, then, "--enforce-eager")
    assert result.status == status and words in result.stderr, result.stdout + result.stderr


def test_too_few_visible_cards_are_refused(shell):
    write_model("llama-3-8b", shell.folder / "model", num_hidden_layers=1)
    command = "ASCEND_RT_VISIBLE_DEVICES=0,1 vllm serve model --port 0 --host 127.0.0.1 -tp 4"
    result = shell.dryrun("run", "env", *command.split())
    assert result.status == 1 and "needs 4 cards" in result.stderr, result.stderr
