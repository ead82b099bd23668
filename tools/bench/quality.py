#!/usr/bin/env python
"""Measure what quantisation costs: perplexity, and KL divergence from the 16-bit model.

The text is the Python language reference that ships with Python, in windows of 512 tokens.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from unittest import mock

import torch
from libllama import LlamaCpp

from octavo import LLM, SamplingParams
from octavo.core.options import DEFAULT_MODEL
from octavo.models.decoder import Decoder

WINDOW = 512
TOPICS = "objects", "execmodel", "types", "customization"
MODES = [{"quantization": mode} for mode in ("int8", "fp8", "int4")] + [
    {"kv_cache_dtype": dtype} for dtype in ("fp8_e4m3", "fp8_e5m2")
]


def logprobs(llm: LLM, window: list[int]) -> torch.Tensor:
    """The whole distribution after each token but the last, taken from the model's logits."""
    rows, logits_of = [], Decoder.logits

    def keep(model: Decoder, hidden: torch.Tensor) -> torch.Tensor:
        logits = logits_of(model, hidden)
        rows.append(logits.cpu().log_softmax(-1))
        return logits

    with mock.patch.object(Decoder, "logits", keep):
        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        llm.generate({"prompt_token_ids": window}, params, use_tqdm=False)
    return torch.cat(rows)[: len(window) - 1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("modes", nargs="*", type=json.loads, help="Octavo's keywords, as JSON")
    parser.add_argument("--llama-cpp", metavar="LIBLLAMA", help="also score each mode's GGUF file")
    args = parser.parse_args()

    with LLM(args.model) as llm:
        text = " ".join(" ".join(topics[name] for name in TOPICS).split())
        tokens = torch.tensor(
            llm.get_tokenizer().encode(text, verbose=False)[: args.windows * WINDOW]
        )
        windows = tokens.split(WINDOW)
        exact = [logprobs(llm, window.tolist()) for window in windows]

    def scores(rows: torch.Tensor, window: torch.Tensor) -> torch.Tensor:
        return rows.gather(1, window[1:, None])

    base = torch.cat(list(map(scores, exact, windows))).mean().neg().exp()
    print(f"{len(tokens)} tokens, 16-bit perplexity {base:.3f}", flush=True)

    def report(name: str, logprobs_of: Callable[[list[int]], torch.Tensor]) -> None:
        own, divergences = [], []
        for window, expected in zip(windows, exact, strict=True):
            rows = logprobs_of(window.tolist())
            own.append(scores(rows, window))
            divergences.append((expected.exp() * (expected - rows)).sum(1))
        perplexity, divergence = torch.cat(own).mean().neg().exp(), torch.cat(divergences).mean()
        figures = f"{perplexity:.3f} ({perplexity / base - 1:+.2%}), KL {divergence:.4f}"
        print(f"{name}: {figures}", flush=True)

    for mode in args.modes or MODES:
        with LLM(**{"model": args.model, "skip_tokenizer_init": True} | mode) as llm:
            report(json.dumps(mode), partial(logprobs, llm))
        if args.llama_cpp and mode.get("model", "").endswith(".gguf"):
            report("llama.cpp on that file", LlamaCpp(args.llama_cpp, mode["model"]).logprobs)


if __name__ == "__main__":
    main()
