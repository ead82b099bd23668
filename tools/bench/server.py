#!/usr/bin/env python
"""Start `octavo serve` on a free local port, and measure it.

throughput: the batch workload streamed over HTTP, in turn with the same offline.
soak:       rounds of 500 concurrent streams, a third of them cut off at random.

Other arguments go to the server. docs/guide/performance.md has the figures.
"""

import argparse
import asyncio
import random
import re
import statistics
import sys

import aiohttp
import psutil
from serving import server
from workloads import Requests, batch, on_octavo, random_prompt, seconds

from octavo import LLM
from octavo.cli.bench.load import BenchRequest, LoadGenerator
from octavo.cli.flags import parse
from octavo.cli.serve import Serve


def throughput(flags: list[str], rounds: int) -> None:
    def streamed(requests: Requests) -> list[int]:
        jobs = [BenchRequest(*request) for request in requests]
        traces = asyncio.run(LoadGenerator(base_url=url).run(jobs, [0] * len(jobs), len(jobs)))
        if errors := [trace.error for trace in traces if trace.error]:
            sys.exit(f"requests failed: {errors}")
        return [trace.output_tokens for trace in traces]

    with server(flags) as (url, _), LLM.from_engine_args(parse(Serve, flags).engine) as llm:
        ways = {"offline": on_octavo(llm), "streamed": streamed}
        for way in ways.values():
            seconds(way, [(16, 4)])
        offline, over_http = zip(
            *([batch(way) for way in ways.values()] for _ in range(rounds)), strict=True
        )
    for name, rates in zip(ways, (offline, over_http), strict=True):
        print(f"{name:10}", *(f"{rate:.1f}" for rate in rates), "output tokens/s")
    print(f"ratio {statistics.median(over_http) / statistics.median(offline):.3f}")


async def stream(session: aiohttp.ClientSession) -> str:
    tokens = random.randint(8, 32)
    body = {"prompt": random_prompt(random.randint(8, 48)), "max_tokens": tokens}
    body |= {"stream": True, "ignore_eos": True, "stream_options": {"include_usage": True}}
    cut_after = random.randrange(tokens) if random.random() < 1 / 3 else None
    events = []
    async with session.post("/v1/completions", json=body, raise_for_status=True) as response:
        while len(events) != cut_after and (event := await response.content.readuntil(b"\n\n")):
            events.append(event)
        if cut_after is not None:
            response.close()
            return "error" if any(e.startswith(b'data: {"error"') for e in events) else "cut"
    return "whole" if b'"completion_tokens":%d,' % tokens in events[-2] else "error"


async def soak(url: str, process: psutil.Process, rounds: int) -> None:
    (engine,) = process.children()
    connector = aiohttp.TCPConnector(limit=0)
    print("whole   cut error  running waiting  cache use  server MiB  engine MiB")
    async with aiohttp.ClientSession(url, connector=connector) as session:
        for _ in range(rounds):
            ends = await asyncio.gather(*(stream(session) for _ in range(500)))
            await asyncio.sleep(1)
            async with session.get("/metrics") as response:
                gauges = re.findall(r"^vllm:(?:num_req|kv_c).* (.*)", await response.text(), re.M)
            print(
                *(f"{ends.count(end):5}" for end in ("whole", "cut", "error")),
                *(f"{float(value):8g}" for value in gauges),
                *(f"{each.memory_info().rss / 2**20:11.1f}" for each in (process, engine)),
                flush=True,
            )
            if "error" in ends or any(map(float, gauges)):
                sys.exit("a stream failed, or pages are still held")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("benchmark", choices=["throughput", "soak"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments, flags = parser.parse_known_args()
    if arguments.benchmark == "throughput":
        throughput(flags, arguments.rounds)
    else:
        with server(flags) as (url, process):
            asyncio.run(soak(url, process, arguments.rounds))


if __name__ == "__main__":
    main()
