#!/usr/bin/env python3
"""Replays agents' conversations whose contexts total ten times the KV cache, through a server.

The agents take turns, so each finds its context evicted. A turn adds the model's answer and a
tool's output. The server is restarted before the last turn, and its files are dropped from the
system's page cache. A server without tiers then computes some of the same prompts whole, and must
give the same answers. The exit status is 1 if a target is missed. Other flags go to the server.
"""

import argparse
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import openai
from serving import server

from octavo.core.options import DEFAULT_MODEL

LEAST_HIT, LEAST_RATIO, LEAST_OVERFLOW = 0.9, 5, 10
TURNS = "first turn", "from host memory", "from disk, after a restart"
WORDS = "file line test error value name path list open read write call type data time".split()  # noqa: SIM905
ANSWER_TOKENS, TOOL_WORDS, TEMPLATE_TOKENS, PAGE = 8, 40, 12, 16


class Turn(NamedTuple):
    messages: list[dict[str, str]]
    answer: str
    first_token_seconds: float
    prompt_tokens: int
    cached_tokens: int


def ask(client: openai.OpenAI, messages: Any, salt: str | None = None) -> Turn:
    start, first, answer = time.perf_counter(), None, ""
    for chunk in client.chat.completions.create(
        model="model",
        messages=messages,
        max_tokens=ANSWER_TOKENS,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"cache_salt": salt},
    ):
        if chunk.choices and (chunk.choices[0].delta.content or chunk.choices[0].finish_reason):
            first = first or time.perf_counter()
            answer += chunk.choices[0].delta.content or ""
    usage = chunk.usage
    cached = usage.prompt_tokens_details.cached_tokens
    return Turn(messages, answer, first - start, usage.prompt_tokens, cached)


@contextmanager
def connected(flags: list[str]) -> Iterator[openai.OpenAI]:
    with server([*flags, "--served-model-name", "model"]) as (url, _):
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
        ask(client, [{"role": "user", "content": "Warm up."}])
        yield client


def drop_from_page_cache(folder: str) -> int:
    """Returns the size of the files."""
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    for path in files:
        with path.open("rb") as file:
            os.fdatasync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return sum(path.stat().st_size for path in files)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--agents", type=int, default=12)
    parser.add_argument("--words", type=int, default=900, help="in the first prompt")
    parser.add_argument("--recomputed", type=int, default=3, help="agents to compare with")
    parser.add_argument("--host-gib", default="1")
    parser.add_argument("--folder", help="on the disk to measure; a temporary one is made in it")
    given, others = parser.parse_known_args()

    rng = random.Random(0)

    def text(words: int) -> str:
        return " ".join(rng.choices(WORDS, k=words))

    def next_turn(client: openai.OpenAI, last: Turn) -> Turn:
        added = [("assistant", last.answer), ("user", f"Output: {text(TOOL_WORDS)}")]
        return ask(client, [*last.messages, *({"role": r, "content": c} for r, c in added)])

    longest = given.words + len(TURNS) * (ANSWER_TOKENS + TEMPLATE_TOKENS) + 2 * (TOOL_WORDS + 4)
    pages = longest // PAGE + 2
    plain = [given.model, "--num-gpu-blocks-override", str(pages), *others]
    with tempfile.TemporaryDirectory(dir=given.folder) as folder:
        tiered = [*plain, "--kv-offloading-size", given.host_gib, "--kv-offloading-dir", folder]
        with connected(tiered) as client:
            roles = [("system", given.words - TOOL_WORDS), ("user", TOOL_WORDS)]
            first = [
                ask(client, [{"role": role, "content": text(words)} for role, words in roles])
                for _ in range(given.agents)
            ]
            second = [next_turn(client, last) for last in first]
        on_disk = drop_from_page_cache(folder)
        with connected(tiered) as client:
            third = [next_turn(client, last) for last in second]

    overflow = sum(turn.prompt_tokens for turn in second) / (pages * PAGE)
    print(f"The contexts are {overflow:.1f} times the cache, and {on_disk / 1e6:.0f} MB on disk.")
    print("| Turn | Prompt | Least hit | First token, s | Slowest | Recomputed | Ratio | Same |")
    passed = overflow >= LEAST_OVERFLOW
    with connected([*plain, "--kv-offloading-size", "0"]) as client:
        for name, turns in zip(TURNS, (first, second, third), strict=True):
            again = [ask(client, turn.messages, salt=name) for turn in turns[: given.recomputed]]
            same = all(a.answer == b.answer for a, b in zip(again, turns, strict=False))
            hit = min(turn.cached_tokens / turn.prompt_tokens for turn in turns)
            seconds = [turn.first_token_seconds for turn in turns]
            median = statistics.median(seconds)
            whole = statistics.median(turn.first_token_seconds for turn in again)
            print(
                f"| {name} | {turns[0].prompt_tokens} | {hit:.1%} | {median:.3f} "
                f"| {max(seconds):.3f} | {whole:.3f} | {whole / median:.2f} | {same} |"
            )
            passed &= same and (
                turns is first or (hit >= LEAST_HIT and whole >= LEAST_RATIO * median)
            )
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
