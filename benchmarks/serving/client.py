"""Waits for a server on this machine, and asks it a few things with OpenAI's own client.

Usage: client.py PORT SERVER_PROCESS
"""

import contextlib
import sys
import time

import openai
import psutil


def connect(port: str, server: psutil.Process) -> tuple[openai.OpenAI, str]:
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    while server.status() != psutil.STATUS_ZOMBIE:
        with contextlib.suppress(openai.APIConnectionError):
            return client, client.models.list().data[0].id
        time.sleep(0.5)
    sys.exit("the server has ended")


def ask(client: openai.OpenAI, model: str) -> None:
    answer = client.completions.create(model=model, prompt="Hello", max_tokens=20, logprobs=2)
    assert answer.usage.completion_tokens == 20 and answer.choices[0].finish_reason == "length"
    chat = {"model": model, "messages": [{"role": "user", "content": "Hello"}]}
    assert client.chat.completions.create(**chat).choices[0].finish_reason == "stop"
    chunks = client.chat.completions.create(**chat, max_tokens=9, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == " This is "


if __name__ == "__main__":
    ask(*connect(sys.argv[1], psutil.Process(int(sys.argv[2]))))
