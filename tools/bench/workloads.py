"""The workloads of docs/guide/performance.md, for any engine."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

_LONG = 8000

Engine = TypeVar("Engine")

Requests = list[tuple[list[int], int]]
"""Each prompt, and how many tokens to generate for it."""
Generate = Callable[[Requests], list[int]]
"""Runs requests together, greedily and past EOS. Returns how many tokens each got."""


def random_prompt(size: int) -> list[int]:
    return random.choices(range(100, 49000), k=size)


def _time(generate: Generate, requests: Requests) -> float:
    time.sleep(0.1)  # The last engine's threads stop spinning.
    start = time.perf_counter()
    lengths = generate(requests)
    elapsed = time.perf_counter() - start
    if lengths != (asked := [new for _, new in requests]):
        raise RuntimeError(f"an engine generated {lengths} tokens, not {asked}")
    return elapsed


def seconds(generate: Generate, shapes: list[tuple[int, int]]) -> float:
    """The time for requests of these (in, out) lengths. New ids keep the prefix cache out of it."""
    return _time(generate, [(random_prompt(size), new) for size, new in shapes])


def decode(generate: Generate) -> float:
    return 127 / (seconds(generate, [(128, 128)]) - seconds(generate, [(128, 1)]))


def prefill(generate: Generate, length: int = 1024) -> float:
    return length / seconds(generate, [(length, 1)])


def long_decode(generate: Generate) -> float:
    """The decode rate after a long prompt, cached first so that its time adds no noise."""
    prompt = random_prompt(_LONG)
    generate([(prompt, 1)])
    return 127 / (_time(generate, [(prompt, 128)]) - _time(generate, [(prompt, 1)]))


def batch_shapes() -> list[tuple[int, int]]:
    r = random.Random(0)
    return [(r.randint(32, 256), r.randint(32, 192)) for _ in range(32)]


def batch(generate: Generate) -> float:
    shapes = batch_shapes()
    return sum(new for _, new in shapes) / seconds(generate, shapes)


WORKLOADS: dict[str, Callable[[Generate], float]] = {
    "decode": decode,
    "prefill": prefill,
    "batch": batch,
    "long-decode": long_decode,
    "long-prefill": partial(prefill, length=_LONG),
}


def in_turn(
    engines: Mapping[str, Engine], workload: Callable[[Engine], float], repeats: int
) -> dict[str, float]:
    """Each engine's median rate. They take turns, so that the machine's noise affects all alike."""
    rounds = [[workload(engine) for engine in engines.values()] for _ in range(repeats)]
    return dict(zip(engines, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def on_octavo(llm: Any, adapters: tuple[Any, ...] = (None,)) -> Generate:
    """A `Generate` for this `LLM`. Requests take the adapters in turn."""
    from octavo import SamplingParams

    def generate(requests: Requests) -> list[int]:
        prompts = [{"prompt_token_ids": prompt} for prompt, _ in requests]
        params = [SamplingParams(temperature=0, max_tokens=n, ignore_eos=True) for _, n in requests]
        chosen = [adapters[i % len(adapters)] for i in range(len(requests))]
        outputs = llm.generate(prompts, params, lora_request=chosen, use_tqdm=False)
        return [len(output.outputs[0].token_ids) for output in outputs]

    return generate
