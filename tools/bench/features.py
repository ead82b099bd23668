#!/usr/bin/env python
"""What threads, ranks, adapters, drafts and offloading cost or gain, beside an engine without them.

The exit status is 1 if a ratio is below its target.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from workloads import Generate, batch, decode, in_turn, on_octavo, prefill, seconds

from octavo import LLM, CompletionOutput, LoRARequest, SamplingParams
from octavo.core.options import DEFAULT_MODEL

# The least ratios. A ratio of two equal engines strays about 0.05 from 1.
CROWDED, TWO_RANKS, NO_LOSS, COPYING = 0.45, 0.9, 0.95, 2.0

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
EDIT = '''Copy this function exactly, but rename it to summarise_orders.

def total_orders(orders, tax_rate):
    """Return the number of paid orders, and their value with tax."""
    count = 0
    value = 0.0
    for order in orders:
        if order["status"] != "paid":
            continue
        count += 1
        for item in order["items"]:
            value += item["price"] * item["quantity"]
        if order.get("discount"):
            value -= order["discount"]
    if value < 0:
        raise ValueError("the discounts are larger than the orders")
    return {"count": count, "value": round(value * (1 + tax_rate), 2)}
'''


missed: list[str] = []


def report(title: str, rates: dict[str, float], target: float | None) -> None:
    plain, changed = rates.values()
    each = ", ".join(f"{name} {rate:.1f}" for name, rate in rates.items())
    goal = f", target {target}" if target else ""
    print(f"{title}: {each} tokens/s ({changed / plain:.2f}x{goal})", flush=True)
    if target and changed / plain < target:
        missed.append(title)


def compare_batches(
    title: str, engines: dict[str, Generate], repeats: int, target: float | None = None
) -> None:
    for generate in engines.values():
        seconds(generate, [(32, 2)] * 8)
    report(title, in_turn(engines, batch, repeats), target)


def compare_ranks(model: str, repeats: int, **layout: int) -> None:
    with LLM(model) as one, LLM(model, **layout) as two:
        engines = {"one rank": on_octavo(one), "two ranks": on_octavo(two)}
        compare_batches(f"{model} {layout}", engines, repeats, TWO_RANKS)


def threads(repeats: int) -> None:
    """Each power of two of threads, and all of them, beside one."""
    cores = torch.get_num_threads()
    with LLM(DEFAULT_MODEL) as llm:

        def on(count: int) -> Generate:
            return lambda requests: torch.set_num_threads(count) or on_octavo(llm)(requests)

        for count in sorted({min(2**i, cores) for i in range(1, cores.bit_length() + 1)}):
            for workload in decode, prefill:
                rates = in_turn(
                    {"1 thread": on(1), f"{count} threads": on(count)}, workload, repeats
                )
                report(workload.__name__, rates, None)


def crowded(repeats: int) -> None:
    """Other processes spin on half of the cores."""
    spin = sys.executable, "-c", "while True: pass"

    def rate(workload: Callable[[Generate], float], others: int) -> float:
        with ExitStack() as stack:
            for _ in range(others):
                stack.callback(stack.enter_context(subprocess.Popen(spin)).kill)
            time.sleep(1.5)  # The engine forgets how crowded the last round was.
            return workload(on_octavo(llm))

    others = {"alone": 0, "on half of the cores": max(torch.get_num_threads() // 2, 1)}
    with LLM(DEFAULT_MODEL) as llm:
        for workload in decode, prefill:
            report(workload.__name__, in_turn(others, partial(rate, workload), repeats), CROWDED)


def pipeline(repeats: int) -> None:
    compare_ranks(DEFAULT_MODEL, repeats, pipeline_parallel_size=2)


def tensor(repeats: int) -> None:
    compare_ranks(GRANITE, repeats, tensor_parallel_size=2)


def adapters(repeats: int) -> None:
    import peft
    from transformers import AutoModelForCausalLM

    def save(folder: str, number: int) -> LoRARequest:
        config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
        base = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL)
        peft.get_peft_model(base, config).save_pretrained(path := f"{folder}/{number}")
        return LoRARequest(str(number), number, path)

    with (
        tempfile.TemporaryDirectory() as folder,
        LLM(DEFAULT_MODEL) as plain,
        LLM(DEFAULT_MODEL, enable_lora=True, max_loras=8) as adapted,
    ):
        eight = tuple(save(folder, number) for number in range(1, 9))
        engines = {"base": on_octavo(plain), "eight adapters": on_octavo(adapted, eight)}
        compare_batches("rank 16 on every linear layer", engines, repeats)


def compare_drafting(
    title: str,
    engines: dict[str, LLM],
    prompts: list[Any],
    params: SamplingParams,
    repeats: int,
    target: float = NO_LOSS,
) -> None:
    def answer(llm: LLM) -> list[CompletionOutput]:
        return [each.outputs[0] for each in llm.generate(prompts, params, use_tqdm=False)]

    def rate(llm: LLM) -> float:
        time.sleep(0.1)  # The last engine's threads stop spinning.
        start = time.perf_counter()
        return sum(len(each.token_ids) for each in answer(llm)) / (time.perf_counter() - start)

    # This also puts the prompts in the prefix cache, so that what is timed is decoding. A draft
    # model has no such cache: it reads a prompt again whenever it is to draft for it.
    plain, drafted = map(answer, engines.values())
    if [each.token_ids for each in plain] != [each.token_ids for each in drafted]:
        raise RuntimeError("drafting changed an answer")
    accepted = sum(each.num_accepted_draft_tokens for each in drafted)
    title += f", {accepted} of {sum(len(each.token_ids) for each in plain)} tokens drafted"
    report(title, in_turn(engines, rate, repeats), target)


def ngram(repeats: int) -> None:
    config = {"method": "ngram", "num_speculative_tokens": 5}
    with LLM(DEFAULT_MODEL) as plain, LLM(DEFAULT_MODEL, speculative_config=config) as drafting:
        engines = {"plain": plain, "drafting": drafting}
        edit = plain.get_tokenizer().apply_chat_template(
            [{"role": "user", "content": EDIT}], add_generation_prompt=True, tokenize=False
        )
        greedy = SamplingParams(temperature=0, max_tokens=128)
        compare_drafting("copy and edit", engines, [edit], greedy, repeats, COPYING)
        compare_drafting("copy and edit, 8 streams", engines, [edit] * 8, greedy, repeats)

        # The worst case: so few tokens that there often is a draft, sampled so that it is wrong.
        few = list(range(1000, 1032))
        noise = SamplingParams(temperature=100, seed=0, allowed_token_ids=few, max_tokens=256)
        prompt = {"prompt_token_ids": random.Random(0).choices(few, k=512)}
        compare_drafting("random tokens", engines, [prompt], noise, repeats)


def draft(repeats: int) -> None:
    model, config = "openai-community/gpt2", {"model": "distilbert/distilgpt2"}
    with LLM(model) as plain, LLM(model, speculative_config=config) as drafting:
        params = SamplingParams(temperature=0.8, seed=0, max_tokens=128, ignore_eos=True)
        engines = {"plain": plain, "drafting": drafting}
        compare_drafting("distilgpt2 for gpt2", engines, ["Once upon a time"], params, repeats)
        years = [f"In the year {1900 + 10 * i}," for i in range(8)]
        compare_drafting("distilgpt2 for gpt2, 8 streams", engines, years, params, repeats)


def offload(repeats: int) -> None:
    """Prompts that never come again, so that every page is written and evicted in vain."""

    def workload(generate: Generate) -> float:
        return 8 * 16 / seconds(generate, [(128, 16)] * 8)

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        both = {"kv_offloading_size": 0.1, "kv_offloading_dir": folder}
        # No file fits in this, which fails every write as a full disk does.
        full = {"kv_offloading_dir": folder, "kv_offloading_disk_size": 1e-9}
        engines = {
            name: on_octavo(stack.enter_context(LLM(num_gpu_blocks_override=80, **options)))
            for name, options in {"no tiers": {}, "both tiers": both, "a full disk": full}.items()
        }
        for generate in engines.values():
            seconds(generate, [(128, 2)] * 8)
        rates = in_turn(engines, workload, repeats)
    for name in "both tiers", "a full disk":
        report(name, {each: rates[each] for each in ("no tiers", name)}, NO_LOSS)


MEASURES: dict[str, Callable[[int], None]] = {
    f.__name__: f for f in (threads, crowded, pipeline, tensor, adapters, ngram, draft, offload)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="+", choices=MEASURES)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    for name in arguments.measures:
        MEASURES[name](arguments.repeats)
    sys.exit(f"below target: {'; '.join(missed)}" if missed else 0)
