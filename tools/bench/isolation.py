#!/usr/bin/env python
"""Measure what one heavy request costs the other clients of a server.

Each case gets a new `octavo serve` on a free local port, with a stream running. The table has the
longest pause in that stream, the growth in memory of all the server's processes, and the outcome.
The exit status is 1 if a pause reaches 1 s, the growth reaches 500 MB, or a case fails.

Other arguments go to the server. docs/guide/performance.md has the figures.
"""

import argparse
import asyncio
import gc
import io
import json
import random
import resource
import string
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from itertools import pairwise
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import aiohttp
import psutil
from serving import server

MAX_PAUSE_SECONDS = 1.0
MAX_GROWTH_MB = 500
CONTROLS = "nothing", "prompts"
"""Ordinary requests. They show the pause of a full step, which the processor sets."""
MB = 10**6
COMPLETIONS = "/v1/completions"
PROMPTS = [str(number) for number in range(1024)]


class Target(NamedTuple):
    """The server that a case is sent to, and what cases need to know of its model."""

    url: str
    session: aiohttp.ClientSession
    vocabulary: int
    context: int
    letter: int
    """The token "a"."""


Send = Callable[[], Awaitable[str]]
"""Sends a case, and says what became of it."""


def post(target: Target, path: str = COMPLETIONS, **fields: Any) -> Send:
    """A case that posts a body. It is encoded beforehand, or that would count as a pause."""
    body = json.dumps({"prompt": "Hi", "max_tokens": 8} | fields, separators=(",", ":")).encode()

    async def send() -> str:
        async with target.session.post(path, data=io.BytesIO(body)) as response:
            if response.ok:
                async for _ in response.content.iter_any():
                    pass
                return "200"
            return f"{response.status} {(await response.json())['error']['message']:.70}"

    return send


def connect(target: Target) -> Awaitable[tuple[asyncio.StreamReader, asyncio.StreamWriter]]:
    address = urlsplit(target.url)
    return asyncio.open_connection(address.hostname, address.port)


def header(target: Target) -> Send:
    async def send() -> str:
        reader, writer = await connect(target)
        writer.write(b"GET /health HTTP/1.1\r\nhost: localhost\r\nx: ")
        for _ in range(60):
            writer.write(b"x" * MB)
            await writer.drain()
        writer.write(b"\r\n\r\n")
        status = await reader.readline()
        writer.close()
        return status.decode().partition(" ")[2].strip()

    return send


def crowd(target: Target, sent: bytes = b"") -> Send:
    """A case of 10,000 connections that send only this. Its outcome is a new client's."""

    async def send() -> str:
        writers = []
        try:
            for _ in range(100):
                for _, writer in await asyncio.gather(*(connect(target) for _ in range(100))):
                    writer.write(sent)
                    writers.append(writer)
            async with aiohttp.ClientSession(target.url) as session:
                return await post(target._replace(session=session))()
        finally:
            for writer in writers:
                writer.close()

    return send


def words(count: int, letters: int) -> list[str]:
    return ["".join(random.choices(string.ascii_lowercase, k=letters)) for _ in range(count)]


def text() -> str:
    return " ".join(random.choices(words(5000, 7), k=2 * MB))


def bias(target: Target, **fields: Any) -> Send:
    biases = {token: round(random.random(), 2) for token in range(target.vocabulary)}
    return post(target, logit_bias=biases, **fields)


def stop_strings(target: Target) -> Send:
    stop = ["a" * (1000 - number) + "b" for number in range(64)]
    return post(target, stop=stop, logit_bias={target.letter: 100}, n=8, max_tokens=1200)


def grammar(target: Target, n: int) -> Send:
    source = "start: s\ns: s s | s s s | /[a-z ]/"
    return post(target, guided_grammar=source, n=n, max_tokens=200, min_tokens=200)


WIDE_GRAMMAR = "\n".join(
    [
        'start: "12" x',
        "x: " + " | ".join(f"y{number}" for number in range(300)),
        *(f'y{number}: x x | "a"' for number in range(300)),
    ]
)
UNSENT_BODY = b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9\r\n\r\n"

CASES: dict[str, Callable[[Target], Send]] = {
    "nothing": lambda t: post(t, max_tokens=64, ignore_eos=True),
    "prompts": lambda t: post(t, prompt=PROMPTS, max_tokens=1),
    "salt": lambda t: post(t, prompt=PROMPTS, cache_salt="s" * 8 * MB, max_tokens=1),
    "text": lambda t: post(t, prompt=text()),
    "truncate": lambda t: post(t, prompt=text(), truncate_prompt_tokens=128),
    "truncate-chat": lambda t: post(
        t,
        "/v1/chat/completions",
        messages=[{"role": "user", "content": text()}],
        truncate_prompt_tokens=128,
    ),
    "truncate-run": lambda t: post(t, prompt="a" * 16 * MB, truncate_prompt_tokens=128),
    "tokenize": lambda t: post(t, "/tokenize", prompt="The sky is blue. " * (16 * MB // 17)),
    "tokenize-digits": lambda t: post(t, "/tokenize", prompt="1" * 16 * MB, return_token_strs=True),
    "token-ids": lambda t: post(t, prompt=[300] * 4 * MB, truncate_prompt_tokens=128),
    "arrays": lambda t: post(t, prompt=[[]] * 5 * MB),
    "arrays-allowed": lambda t: post(t, unknown=[[]] * 500_000),
    "header": header,
    "silent": crowd,
    "half-heads": lambda t: crowd(t, b"GET /health HTTP/1.1\r\nx: " + b"x" * 60_000),
    "unsent-bodies": lambda t: crowd(t, UNSENT_BODY),
    "stop": stop_strings,
    "bias": lambda t: bias(t, max_tokens=64, ignore_eos=True),
    "bias-n": lambda t: bias(t, n=128),
    "bias-prompts": lambda t: bias(t, prompt=PROMPTS[:128]),
    "bad-words": lambda t: post(t, bad_words=words(1024, 64), max_tokens=64, ignore_eos=True),
    "bad-words-n": lambda t: post(t, bad_words=words(1024, 6), n=128),
    "bad-words-prompts": lambda t: post(t, bad_words=words(1024, 6), prompt=PROMPTS, max_tokens=1),
    "grammar": lambda t: grammar(t, 1),
    "grammar-n": lambda t: grammar(t, 64),
    "grammar-wide": lambda t: post(t, guided_grammar=WIDE_GRAMMAR, n=4, max_tokens=200),
    "regex-n": lambda t: post(
        t, guided_regex="(.*a.{30}|.*e.{25}|.* .{28})X", n=128, max_tokens=32
    ),
}


class Measurement(NamedTuple):
    """What one case cost the server, and how it ended."""

    pause: float
    growth: float
    seconds: float
    outcome: str

    @property
    def is_good(self) -> bool:
        answered = self.outcome[0] in "24" and not self.outcome.startswith("429")
        return answered and self.pause < MAX_PAUSE_SECONDS and self.growth < MAX_GROWTH_MB


def family(process: psutil.Process) -> list[psutil.Process]:
    return [process, *process.children(recursive=True)]


def resident_mb(process: psutil.Process) -> float:
    total = 0
    for each in family(process):
        with suppress(psutil.Error):
            total += each.memory_info().rss
    return total / MB


async def stream(target: Target, arrivals: list[float]) -> None:
    body = {"prompt": "Hi", "max_tokens": target.context - 8, "stream": True, "ignore_eos": True}
    while True:
        async with target.session.post(COMPLETIONS, json=body, raise_for_status=True) as response:
            async for _ in response.content.iter_any():
                arrivals.append(time.monotonic())


async def measure(
    case: str, url: str, process: psutil.Process, caps: argparse.Namespace
) -> Measurement:
    async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout()) as session:
        async with session.post("/tokenize", json={"prompt": "a"}) as response:
            about = await response.json()
        target = Target(url, session, caps.vocab_size, about["max_model_len"], about["tokens"][-1])
        send, arrivals = CASES[case](target), []
        streaming = asyncio.create_task(stream(target, arrivals))
        while len(arrivals) < 16:
            if streaming.done():
                streaming.result()
            await asyncio.sleep(0.05)
        before, growth, start = resident_mb(process), 0.0, time.monotonic()
        arrivals[:] = [start]
        sending, outcome = asyncio.ensure_future(send()), None
        while outcome is None:
            await asyncio.wait([sending], timeout=0.02)
            growth = max(growth, resident_mb(process) - before)
            if growth > caps.max_mb:
                outcome = f"stopped at {caps.max_mb} MB"
            elif time.monotonic() - start > caps.max_seconds:
                outcome = f"stopped at {caps.max_seconds} s"
            elif sending.done():
                outcome = repr(error) if (error := sending.exception()) else sending.result()
        seconds = time.monotonic() - start
        if outcome.startswith("stopped"):
            process.kill()  # Its engine goes with it.
        else:
            await asyncio.sleep(MAX_PAUSE_SECONDS)  # Cleaning up may pause the stream too.
        arrivals.append(time.monotonic())
        for task in sending, streaming:
            task.cancel()
        await asyncio.gather(sending, streaming, return_exceptions=True)
    return Measurement(max(b - a for a, b in pairwise(arrivals)), growth, seconds, outcome)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), metavar="CASE")
    parser.add_argument("--max-mb", type=int, default=2000, help="growth that stops a case")
    parser.add_argument("--max-seconds", type=int, default=120, help="time that stops a case")
    parser.add_argument("--vocab-size", type=int, default=49152, help="the model's")
    parser.add_argument(
        "--one-server", action="store_true", help="quicker, but freed memory hides later growth"
    )
    arguments, flags = parser.parse_known_args()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    random.seed(0)
    gc.disable()  # A collection here would count as the server's pause.
    print("| Case | Longest pause, s | Growth, MB | Seconds | Outcome |\n|---|---|---|---|---|")
    failed, running = [], None
    with ExitStack() as stack:
        for case in arguments.cases:
            running = running or stack.enter_context(server(flags))
            result = asyncio.run(measure(case, *running, arguments))
            print("| `{}` | {:.2f} | {:.0f} | {:.1f} | {} |".format(case, *result), flush=True)
            failed += [] if result.is_good or case in CONTROLS else [case]
            if not (arguments.one_server and result.outcome[0] in "24"):
                stack.close()
                running = None
    if failed:
        sys.exit(f"over the limits: {', '.join(failed)}")


if __name__ == "__main__":
    main()
