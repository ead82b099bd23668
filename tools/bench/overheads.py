#!/usr/bin/env python
"""What Octavo costs besides its kernels: start-up, peak memory, scheduling and growth."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from itertools import chain
from pathlib import Path

import first_token

from octavo.core.messages import Request
from octavo.core.options import DEFAULT_MODEL
from octavo.core.step import Limits, StepResult
from octavo.engine.scheduler import Scheduler

BATCH = """
from octavo import LLM
from workloads import batch, on_octavo
batch(on_octavo(LLM(model)))
"""

EXPERTS = """
from octavo import LLM
from workloads import on_octavo, seconds
seconds(on_octavo(LLM("ibm-granite/granite-3.1-1b-a400m-instruct")), [(1024, 16)])
"""

# Three layers and a small vocabulary, so that whatever grows outside the kernels shows.
SCALED = """
import random, resource, time
from octavo import LLM, SamplingParams
small = dict(num_hidden_layers=3, vocab_size=4096, max_position_embeddings=16384)
llm = LLM(model, load_format="dummy", skip_tokenizer_init=True, hf_overrides=small)

def run(requests, size, new):
    prompts = [random.choices(range(4096), k=size) for _ in range(requests)]
    params = SamplingParams(temperature=0, max_tokens=new, ignore_eos=True)
    llm.generate(prompts, params, use_tqdm=False)
    return time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6

before, after = run(1, 512, 2), run(*shape)
print(f"{after[0] - before[0]:.2f} s, and {after[1] - before[1]:.0f} MB more", flush=True)
"""


def fresh_process(code: str) -> float:
    """Run `code` in a new Python, and return its peak memory in MB."""
    program = f"import os\nmodel = {DEFAULT_MODEL!r}\n{code}\nos._exit(0)"
    command = sys.executable, "-c", program
    process = subprocess.Popen(command, cwd=Path(__file__).parent, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"this program failed:\n{program}")
    return usage.ru_maxrss * 1024 / 1e6


def startup() -> None:
    first_token.report(first_token.SMALL)


def startup_experts() -> None:
    first_token.report(first_token.EXPERTS)


def memory() -> None:
    print(f"peak memory of the batch workload: {fresh_process(BATCH):.0f} MB")


def experts() -> None:
    print(f"peak memory of Granite's experts on 1,024 tokens: {fresh_process(EXPERTS):.0f} MB")


def growth() -> None:
    usual = (32, 128, 128), (1, 1024, 1), (1, 128, 128)
    tenfold = (320, 128, 128), (1, 10240, 1), (1, 128, 1280)
    for requests, size, new in chain(*zip(usual, tenfold, strict=True)):
        tokens = size + new - 1
        layer = tokens * 2 * 3_538_944 + tokens**2 * 2 * 576
        work, cache = requests * (3 * layer + new * 2 * 4096 * 576), requests * tokens * 3 * 768
        shape = f"{requests} x ({size} in, {new} out)"
        print(
            f"{shape}, {work / 1e9:.1f} GFLOP, {cache / 1e6:.1f} MB of keys and values: ",
            end="",
            flush=True,
        )
        fresh_process(f"shape = {requests, size, new}\n{SCALED}")


def scheduling() -> None:
    for running, waiting in (32, 0), (32, 10_000), (256, 0), (256, 10_000):
        limits = Limits(
            vocab_size=1,
            max_length=2048,
            max_sequences=running,
            max_step_tokens=8192,
            pages=100_000,
            page_size=16,
        )
        scheduler, times = Scheduler(limits, prefix_caching=True, drafter=None), []
        for i in range(running + waiting):
            scheduler.add(Request(id=str(i), prompt=[i] * 20, max_tokens=1000))
        for _ in range(320):
            start = time.perf_counter()
            step = scheduler.plan()
            scheduler.commit(step, StepResult(tokens={i: [0] for i in step.plan.sampled}))
            times.append(time.perf_counter() - start)
        mean = statistics.mean(times[1:]) * 1e6
        print(f"scheduling, {running} running and {waiting} waiting: {mean:.0f} us a step")


MEASURES: dict[str, Callable[[], None]] = {
    f.__name__: f for f in (startup, startup_experts, memory, experts, growth, scheduling)
}

if __name__ == "__main__":
    if set(sys.argv[1:]) - set(MEASURES):
        sys.exit(f"{__doc__}\nName any of {', '.join(MEASURES)}; the default is all.")
    for name in sys.argv[1:] or MEASURES:
        MEASURES[name]()
