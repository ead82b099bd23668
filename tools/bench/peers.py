#!/usr/bin/env python
"""Measure Octavo beside other engines: in turn, in one run, on the same threads and token ids.

A result is a ratio of medians. docs/guide/performance.md has the workloads and the peers' builds.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from workloads import WORKLOADS, Generate, Requests, in_turn, on_octavo, seconds


def octavo(model: str, threads: int, options: str) -> Generate:
    import torch

    from octavo import LLM

    torch.set_num_threads(threads)
    return on_octavo(LLM(model, **json.loads(options)))


def openvino(model: str, threads: int, cache_type: str) -> Generate:
    import numpy as np
    import openvino as ov
    import openvino_genai as genai

    scheduler = genai.SchedulerConfig()
    scheduler.cache_size = 1
    properties = {"INFERENCE_NUM_THREADS": threads, "KV_CACHE_PRECISION": cache_type}
    pipeline = genai.ContinuousBatchingPipeline(model, scheduler, "CPU", properties)

    def generate(requests: Requests) -> list[int]:
        prompts = [ov.Tensor(np.array([prompt], np.int64)) for prompt, _ in requests]
        configs = [genai.GenerationConfig(max_new_tokens=n, ignore_eos=True) for _, n in requests]
        return [len(result.m_generation_ids[0]) for result in pipeline.generate(prompts, configs)]

    return generate


def transformers(model: str, threads: int, dtype: str) -> Generate:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(threads)
    network = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)

    def generate(requests: Requests) -> list[int]:
        return [
            network.generate(
                torch.tensor([prompt]), do_sample=False, min_new_tokens=n, max_new_tokens=n
            ).shape[1]
            - len(prompt)
            for prompt, n in requests
        ]

    return generate


def work(engine: str, model: str, threads: str, setting: str) -> None:
    """Serve one engine to the parent, a JSON line at a time."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Libraries print.
    load = {"octavo": octavo, "openvino": openvino, "transformers": transformers}[engine]
    generate = load(model, int(threads), setting)
    for line in sys.stdin:
        print(json.dumps(generate(json.loads(line))), file=replies, flush=True)


@contextmanager
def worker(python: str, *arguments: object) -> Iterator[Generate]:
    """An engine in a process, and perhaps an environment, of its own."""
    command = [python, __file__, "work", *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = os.environ | {"OPENVINO_TELEMETRY_OPTOUT": "1"}
    with subprocess.Popen(command, env=environment, **pipes) as process:

        def generate(requests: Requests) -> list[int]:
            print(json.dumps(requests), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield generate


@contextmanager
def llama_cpp(server: str, gguf: str, threads: int, slots: int) -> Iterator[Generate]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    flags = f"--port {port} -t {threads} -np {slots} -c 16384 -kvu --cache-ram 0 --log-disable"

    def complete(request: tuple[list[int], int]) -> int:
        body = {"prompt": request[0], "n_predict": request[1], "temperature": 0}
        # It fails on output that is not UTF-8 unless it streams.
        data = json.dumps(body | {"ignore_eos": True, "stream": True}).encode()
        with urllib.request.urlopen(f"{url}/completion", data, timeout=3600) as reply:
            last = reply.read().strip().rsplit(b"\n", 1)[-1]
        return json.loads(last.removeprefix(b"data: "))["tokens_predicted"]

    with (
        subprocess.Popen([server, "-m", gguf, *flags.split()]) as process,
        ThreadPoolExecutor(slots) as pool,
    ):
        try:
            while not _answers(f"{url}/health"):
                if process.poll() is not None:
                    raise RuntimeError(f"{server} could not load {gguf}")
                time.sleep(0.1)
            yield lambda requests: list(pool.map(complete, requests))
        finally:
            process.terminate()


def _answers(url: str) -> bool:
    try:
        urllib.request.urlopen(url, timeout=5).close()
    except OSError:
        return False
    return True


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--options", default="{}", help="Octavo's keywords, as JSON")
    add("--llama-cpp", nargs=2, metavar=("LLAMA_SERVER", "GGUF"))
    add("--openvino", nargs=2, metavar=("PYTHON", "EXPORTED_MODEL"))
    add("--openvino-cache", default="f16", help="its KV_CACHE_PRECISION")
    add("--transformers", metavar="DTYPE", help="also measure transformers, a request at a time")
    add("--workloads", nargs="+", choices=WORKLOADS, default=["decode", "prefill", "batch"])
    add("--repeats", type=int, default=3)
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))
    add("--json", type=Path, help="also save the medians here")
    return parser.parse_args(arguments)


def compare(a: argparse.Namespace) -> dict[str, dict[str, float]]:
    """Print and return each engine's median rate, by workload."""
    results = {}
    with ExitStack() as stack:
        starters = {"octavo": worker(sys.executable, "octavo", a.model, a.threads, a.options)}
        if a.llama_cpp:
            slots = 32 if "batch" in a.workloads else 1
            starters["llama.cpp"] = llama_cpp(*a.llama_cpp, a.threads, slots)
        if a.openvino:
            python, model = a.openvino
            starters["openvino"] = worker(python, "openvino", model, a.threads, a.openvino_cache)
        if a.transformers:
            arguments = "transformers", a.model, a.threads, a.transformers
            starters["transformers"] = worker(sys.executable, *arguments)
        engines = {}
        for name, starter in starters.items():  # One by one: loads that compete are slow.
            engines[name] = stack.enter_context(starter)
            seconds(engines[name], [(128, 4)])

        for workload in a.workloads:
            medians = in_turn(engines, WORKLOADS[workload], a.repeats)
            results[workload] = dict(medians)
            line = f"{workload:8}" + "".join(f"  {n} {rate:.1f}" for n, rate in medians.items())
            ours = medians.pop("octavo")
            ratio = f"  ({ours / max(medians.values()):.2f}x the fastest peer)" if medians else ""
            print(f"{line} tokens/s{ratio}", flush=True)
    if a.json:
        a.json.write_text(json.dumps(results, indent=2) + "\n")
    return results


if __name__ == "__main__":
    work(*sys.argv[2:]) if sys.argv[1:2] == ["work"] else compare(parse())
