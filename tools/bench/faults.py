#!/usr/bin/env python
"""Start `octavo serve` on a free local port, and kill its engine again and again under load.

Clients stream a fixed set of requests of many kinds, round and round. Each answer must equal the
one that the same server gave before the first kill. A kill comes at a random moment within a second
of /ready's first 200, and every twentieth is a freeze, which takes --step-timeout to notice.

The model is a tiny Llama with random weights. With --fork, engines are forked from a process that
has imported torch, which makes a restart many times cheaper.

Other arguments go to the server. docs/guide/performance.md has the figures.
"""

import argparse
import asyncio
import itertools
import json
import random
import re
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import aiohttp
import psutil
from serving import server
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

Json = dict[str, Any]

CLIENTS = 16
SCHEMA = {"type": "array", "items": {"enum": ["red", "green", 1, None]}, "minItems": 40}
KINDS: list[Json] = [
    {"temperature": 0},
    {"top_p": 0.9, "logprobs": 2},
    {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.5},
    {"n": 3, "top_k": 50},
    {"echo": True, "logprobs": 1},
    {"structured_outputs": {"json": SCHEMA}, "ignore_eos": False},
    {"use_beam_search": True, "n": 2, "max_tokens": 8, "stream": False},
]


def write_model(folder: Path) -> None:
    """The config of a two-layer Llama, and a tokenizer with a token for each byte."""
    names = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(names[:1])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": names[0]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 257}
    config |= {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    config |= {"num_attention_heads": 4, "bos_token_id": 0, "eos_token_id": 0}
    (folder / "config.json").write_text(json.dumps(config))


def engine_of(server: psutil.Process) -> psutil.Process:
    def has_mark(process: psutil.Process) -> bool:
        return any("engine_main" in word or "forkserver" in word for word in process.cmdline())

    (child,) = filter(has_mark, server.children())
    return (child.children() or [child])[0]


def bodies(count: int) -> list[Json]:
    rng = random.Random(0)
    return [
        {
            "prompt": [rng.randrange(1, 257) for _ in range(rng.randint(8, 96))],
            "max_tokens": rng.randint(24, 96),
            "seed": seed,
            "temperature": 1,
            **dict.fromkeys(["stream", "ignore_eos", "return_token_ids"], True),
        }
        | kind
        for seed, kind in zip(range(count), itertools.cycle(KINDS))
    ]


async def answer(session: aiohttp.ClientSession, body: Json) -> dict[int, Json] | str:
    """Each choice's chunks joined, or the error."""
    async with session.post("/v1/completions", json=body) as response:
        text = await response.text()
    choices: dict[int, Json] = {}
    for event in text.removesuffix("data: [DONE]\n\n").strip().split("\n\n"):
        if "error" in (chunk := json.loads(event.removeprefix("data: "))):
            return str(chunk["error"])
        for choice in chunk["choices"]:
            joined = choices.setdefault(choice["index"], {"text": "", "ids": [], "logprobs": []})
            joined["text"] += choice["text"]
            joined["ids"] += choice.get("token_ids") or []
            joined["logprobs"] += (choice.get("logprobs") or {}).get("token_logprobs", [])
            joined["end"] = choice["finish_reason"]
    return choices


async def is_ready(session: aiohttp.ClientSession) -> bool:
    """Liveness must hold all along."""
    async with session.get("/health", raise_for_status=True), session.get("/ready") as probe:
        return probe.ok


async def restarts(session: aiohttp.ClientSession) -> int:
    async with session.get("/metrics") as response:
        (count,) = re.findall(r"^vllm:engine_restarts_total.* (.*)", await response.text(), re.M)
    return int(float(count))


async def run(url: str, process: psutil.Process, kills: int, minutes: float) -> None:
    deadline = time.monotonic() + 60 * minutes
    outcomes, done = Counter[str](), asyncio.Event()
    outages: list[float] = []

    async def client() -> None:
        while not done.is_set():
            body, expected = next(cases)
            before, got = len(outages), await answer(session, body)
            outcomes[
                "lost" if isinstance(got, str) else "equal" if got == expected else "unequal"
            ] += 1
            outcomes["interrupted"] += len(outages) > before
            if got != expected:
                print(body, got, expected, sep="\n", flush=True)

    async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout(total=None)) as session:
        requests = bodies(6 * len(KINDS))
        undisturbed = await asyncio.gather(*(answer(session, body) for body in requests))
        if errors := [each for each in undisturbed if isinstance(each, str)]:
            sys.exit(f"requests failed before any kill: {errors}")
        if await restarts(session):
            sys.exit("the engine stalled before any kill; raise --step-timeout")
        cases = itertools.cycle(zip(requests, undisturbed, strict=True))
        clients = [asyncio.create_task(client()) for _ in range(CLIENTS)]
        for kill in range(1, kills + 1):
            await asyncio.sleep(random.random())
            engine = engine_of(process)
            (engine.kill if kill % 20 else engine.suspend)()
            outages.append(-time.monotonic())
            # Until the death is noticed, the server is still ready.
            while not (
                await is_ready(session)
                and await restarts(session) >= kill
                and await is_ready(session)
            ):
                await asyncio.sleep(0.25)
            outages[-1] += time.monotonic()
            print(f"kill {kill}: ready after {outages[-1]:.1f} s; {dict(outcomes)}", flush=True)
            if time.monotonic() > deadline:
                break
        done.set()
        await asyncio.gather(*clients)
        print(f"{len(outages)} kills, {await restarts(session)} restarts")
    print(
        *(f"{outcomes[key]} {key}" for key in ("equal", "unequal", "lost", "interrupted")), sep=", "
    )
    print(f"ready after {statistics.median(outages):.1f} s (median), {max(outages):.1f} s at most")
    if outcomes["unequal"] or outcomes["lost"]:
        sys.exit(1)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--minutes", type=float, default=60, help="stop killing after so many")
    parser.add_argument("--fork", action="store_true")
    arguments, flags = parser.parse_known_args()
    script = str(Path(__file__).with_name("forking_server.py")) if arguments.fork else None
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder))
        with server([folder, "--load-format", "dummy", *flags], script) as (url, process):
            asyncio.run(run(url, process, arguments.kills, arguments.minutes))


if __name__ == "__main__":
    main()
