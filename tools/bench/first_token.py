#!/usr/bin/env python
"""The time from a command to its first token, for `overheads.py`, or for the models named."""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from http.client import HTTPConnection

from octavo.core.options import DEFAULT_MODEL

TARGET = 1.5
"""The most that a start should take, as a multiple of `import torch`."""

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

GENERATE = """
from octavo import LLM, SamplingParams
llm = LLM({!r}, quantization={!r})
llm.generate("Hello", SamplingParams(max_tokens=1), use_tqdm=False)
"""

CHAT = """
from octavo import LLM, SamplingParams
messages = [dict(role="user", content="Hello")]
LLM({!r}).chat(messages, SamplingParams(max_tokens=1), use_tqdm=False)
"""

TRANSFORMERS = f"""
from transformers import AutoModelForCausalLM, AutoTokenizer
inputs = AutoTokenizer.from_pretrained({DEFAULT_MODEL!r})("Hello", return_tensors="pt")
AutoModelForCausalLM.from_pretrained({DEFAULT_MODEL!r}).generate(**inputs, max_new_tokens=1)
"""


def until_output(*arguments: str, **environment: str) -> float:
    """The seconds until a new Python with these arguments writes its first byte."""
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-u", *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | environment,
    ) as process:
        if not (process.stdout and process.stdout.read(1)):
            sys.exit(f"this failed: python {' '.join(arguments)}")
        seconds = time.perf_counter() - start
        process.kill()
    return seconds


def program(code: str, **environment: str) -> float:
    return until_output("-c", f"{code}\nprint()", **environment)


def with_empty_cache(model: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return program(GENERATE.format(model, None), OCTAVO_CACHE_DIR=folder)


def server() -> float:
    """The seconds until `octavo serve` has answered a chat."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    messages = [{"role": "user", "content": "Hello"}]
    body = json.dumps({"model": DEFAULT_MODEL, "messages": messages, "max_tokens": 1})
    start = time.perf_counter()
    command = sys.executable, "-m", "octavo", "serve", DEFAULT_MODEL, "--port", str(port)
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as process:
        status = None
        while status is None and process.poll() is None:
            time.sleep(0.02)
            with suppress(ConnectionRefusedError):
                client = HTTPConnection("127.0.0.1", port)
                headers = {"Content-Type": "application/json"}
                client.request("POST", "/v1/chat/completions", body, headers)
                status = client.getresponse().status
        seconds = time.perf_counter() - start
        process.kill()
    if status != 200:
        sys.exit(f"this failed: {' '.join(command)}")
    return seconds


def _generating(model: str) -> dict[str, Callable[[], float]]:
    return {
        f"LLM.generate, {method or '16-bit'}": partial(program, GENERATE.format(model, method))
        for method in (None, "int8", "int4")
    } | {"LLM.generate, with an empty cache": partial(with_empty_cache, model)}


SMALL = _generating(DEFAULT_MODEL) | {
    "LLM.chat": partial(program, CHAT.format(DEFAULT_MODEL)),
    "octavo generate": partial(until_output, "-m", "octavo", "generate", "Hello"),
    "octavo serve": server,
    "transformers, for comparison": partial(program, TRANSFORMERS),
}
EXPERTS = _generating(GRANITE)


def report(cases: dict[str, Callable[[], float]], rounds: int = 3) -> None:
    """Print each case's median. The cases take turns, and an untimed start fills the caches."""
    next(iter(cases.values()))()
    cases = {"import torch": partial(program, "import torch")} | cases
    runs = [[case() for case in cases.values()] for _ in range(rounds)]
    medians = list(map(statistics.median, zip(*runs, strict=True)))
    print(f"to the first token, and as a multiple of `import torch` (target: {TARGET})")
    for name, seconds in zip(cases, medians, strict=True):
        print(f"  {name}: {seconds:.2f} s, {seconds / medians[0]:.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="each is started once before it is timed")
    chats = {model: partial(program, CHAT.format(model)) for model in parser.parse_args().models}
    for chat in list(chats.values())[1:]:
        chat()
    report(chats)
