#!/usr/bin/env python3
"""Scores one multiple-choice task with lm-eval through transformers, Octavo and Octavo's server.

Each question has four answers of several tokens, after a shared few-shot prefix of 400 tokens or
just over. Times are of scoring alone, in float32, with a cold prefix cache.
"""

import argparse
import random
import sys
import tempfile
import time
from pathlib import Path

from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI

from octavo.core.options import DEFAULT_MODEL
from octavo.evaluation import OctavoLM

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.server.running import Server


def task(count_tokens, questions):
    rng = random.Random(0)

    def question():
        a, b = rng.randrange(10, 50), rng.randrange(10, 50)
        return f"Question: What is {a} plus {b}?\nAnswer:", a + b

    prefix = ""
    while count_tokens(prefix) < 400:
        prefix += "{} {}\n\n".format(*question())
    asked = [question() for _ in range(questions)]
    pairs = [(prefix + text, f" {total + off}") for text, total in asked for off in (0, 1, -2, 10)]
    return [Instance("loglikelihood", {}, pair, i) for i, pair in enumerate(pairs)]


def timed(lm, requests):
    lm.loglikelihood([Instance("loglikelihood", {}, ("Warm", " up"), 0)])
    start = time.perf_counter()
    scores = [score for score, _ in lm.loglikelihood(requests)]
    return time.perf_counter() - start, scores


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--questions", type=int, default=8)
    given = parser.parse_args()
    model = given.model

    ours = OctavoLM(model, dtype="float32")
    requests = task(lambda text: len(ours.tok_encode(text)), given.questions)
    runs = {"octavo": timed(ours, requests)}
    ours.llm.close()
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(Path(folder, "log"), model, "--dtype", "float32") as server,
    ):
        url = f"{server.url}/v1/completions"
        client = LocalCompletionsAPI(
            model=model, base_url=url, tokenizer_backend="huggingface", batch_size=32
        )
        runs["local-completions"] = timed(client, requests)
    runs["hf"] = timed(HFLM(model, dtype="float32", device="cpu", batch_size=4), requests)

    baseline, expected = runs["hf"]
    for name, (seconds, scores) in runs.items():
        error = max(abs(a - b) for a, b in zip(scores, expected, strict=True))
        print(f"{name:18} {seconds:6.2f} s {baseline / seconds:5.1f}x  differs by {error:.1e}")


if __name__ == "__main__":
    main()
