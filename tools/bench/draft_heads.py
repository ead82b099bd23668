#!/usr/bin/env python
"""How much a draft head speeds up one stream, and how often it is right, by kind of prompt.

The prompts are model-written. None of their subjects is in tools/eagle/prompts.py.
The exit status is 1 if the speed-up over all of them is below the target.
"""

import argparse
import json
import sys
import time
from typing import Any

from workloads import in_turn

from octavo import LLM, SamplingParams
from octavo.core.options import DEFAULT_MODEL

TARGET = 1.5
PROMPTS = {
    "code": [
        "Write a Python function that converts Celsius to Fahrenheit.",
        "Write a Python function that returns the vowels of a sentence, with a docstring.",
        "Write a Python class for a shopping cart, with methods to add and remove items.",
        "Write a JavaScript function that computes a person's body mass index.",
    ],
    "explanation": [
        "How do vaccines protect people?",
        "Why do volcanoes erupt?",
        "What are the benefits of learning to play the piano?",
        "Explain what a compiler does.",
    ],
    "writing": [
        "Write an email to my landlord about a broken heater.",
        "Write a product description for a waterproof backpack.",
        "Tell a short story about a lighthouse keeper.",
        "Write a welcome speech for a school science fair.",
    ],
    "arithmetic": [
        "A baker makes 48 muffins and sells 19. How many remain? Think step by step.",
        "A tank holds 120 litres and loses 8 litres an hour. When is it empty?",
        "What is the area of a triangle with a base of 14 m and a height of 9 m?",
        "A jacket costs $80 and is reduced by a quarter. What is the new price?",
    ],
    "editing": [
        "Summarize: The town opened a new bridge on Monday after three years of work. It links the "
        "harbour to the old market, and is expected to cut the journey by twenty minutes.",
        "Make this more polite: Send me the sales figures by Friday. The last ones were late and "
        "full of errors, and I had to correct them myself.",
        "Correct the grammar: She don't like to walk to the station when it rain, so her brother "
        "drive her there on most morning.",
        "Turn this into bullet points: To plant a tree, dig a hole twice as wide as the roots, set "
        "the tree upright, fill the hole with soil, and water it well.",
    ],
}


def answer(llm: LLM, prompts: list[str], params: SamplingParams) -> tuple[list[Any], float]:
    """Each prompt's answer, one at a time, and the seconds that they took."""
    time.sleep(0.1)  # The last engine's threads stop spinning.
    start = time.perf_counter()
    chats = ([{"role": "user", "content": prompt}] for prompt in prompts)
    answers = [llm.chat(chat, params, use_tqdm=False)[0].outputs[0] for chat in chats]
    return [list(each.token_ids) for each in answers], time.perf_counter() - start


def measure(plain: LLM, drafting: LLM, kind: str, params: SamplingParams, repeats: int) -> Any:
    """Print a kind's row. Returns its tokens, and its seconds without the head and with it."""
    prompts, before = PROMPTS[kind], drafting._engine.stats()
    # This also puts the prompts in the prefix cache, so that what is timed is mostly decoding.
    expected, found = (answer(llm, prompts, params)[0] for llm in (plain, drafting))
    if found != expected and drafting.requests.limits.batch_invariant:
        raise RuntimeError("drafting changed an answer")
    after, tokens = drafting._engine.stats(), sum(map(len, found))

    def per_token(llm: LLM) -> float:
        answers, seconds = answer(llm, prompts, params)
        return seconds / sum(map(len, answers))

    def gained(field: str) -> list[int]:
        return [a - b for a, b in zip(getattr(after, field), getattr(before, field), strict=True)]

    accepted, drafted = gained("accepted_by_position"), gained("drafts_by_position")
    shares = " ".join(f"{a / d:.2f}" for a, d in zip(accepted, drafted, strict=True) if d)
    row = f"{kind}: {tokens / (tokens - sum(accepted)):.2f} tokens a step, accepted {shares}"
    if not repeats:
        print(row, flush=True)
        return tokens, 0, 0
    slow, fast = in_turn({"plain": plain, "drafting": drafting}, per_token, repeats).values()
    print(f"{row}; {1 / slow:.1f} to {1 / fast:.1f} tokens/s ({slow / fast:.2f}x)", flush=True)
    return tokens, tokens * slow, tokens * fast


def main(arguments: argparse.Namespace) -> str | None:
    params = SamplingParams(temperature=arguments.temperature, seed=0, max_tokens=arguments.tokens)
    with (
        LLM(arguments.model) as plain,
        LLM(arguments.model, speculative_config=arguments.speculative_config) as drafting,
    ):
        rows = [measure(plain, drafting, kind, params, arguments.repeats) for kind in PROMPTS]
    if not arguments.repeats:
        return None
    tokens, slow, fast = map(sum, zip(*rows, strict=True))
    print(f"all: {tokens / slow:.1f} to {tokens / fast:.1f} tokens/s ({slow / fast:.2f}x)")
    return f"below the target of {TARGET}" if slow / fast < TARGET else None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speculative_config", type=json.loads, help='such as {"model": HEAD}')
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--tokens", type=int, default=128, help="the most of an answer")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--repeats", type=int, default=3, help="0 measures only acceptance")
    sys.exit(main(parser.parse_args()))
