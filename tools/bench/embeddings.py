#!/usr/bin/env python
"""Embeds 1,000 sentences of mixed length with Octavo and with sentence-transformers, in turn."""

import argparse
import random
import time
from pathlib import Path

import numpy as np
from sentence_transformers import SentenceTransformer

from octavo import LLM

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ROUNDS = 3


def sentences(count: int) -> list[str]:
    """Runs of 3 to 100 words from the manual, most of them short."""
    page = Path(__file__).parents[2] / "docs/internals/architecture.md"
    words = [word for word in page.read_text().split() if word.isalpha()]
    rng = random.Random(0)
    lengths = [min(max(int(rng.lognormvariate(2.7, 0.7)), 3), 100) for _ in range(count)]
    starts = [rng.randrange(len(words) - length) for length in lengths]
    return [" ".join(words[s : s + n]) for s, n in zip(starts, lengths, strict=True)]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    texts, llm, library = sentences(1000), LLM(MODEL), SentenceTransformer(MODEL, device="cpu")
    engines = {
        "Octavo": lambda: [each.outputs.embedding for each in llm.embed(texts, use_tqdm=False)],
        "sentence-transformers": lambda: library.encode(texts),
    }
    seconds, vectors = {name: [] for name in engines}, {}
    for _ in range(ROUNDS):
        for name, run in engines.items():
            start = time.perf_counter()
            vectors[name] = run()
            seconds[name].append(time.perf_counter() - start)
    for name, each in seconds.items():
        print(f"{name}: {len(texts) / min(each):.0f} sentences/s")
    print(f"lowest cosine: {np.multiply(*vectors.values()).sum(1).min():.6f}")


if __name__ == "__main__":
    main()
