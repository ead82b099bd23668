"""Continues several prompts at once, greedily. Sequences take blocks from one pool as they grow."""

import argparse
import json
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer
from torch import Tensor

from paged_decode.llama import BLOCK_SIZE, Llama, ScheduledBatch


def generate(
    model: Callable[[ScheduledBatch], Tensor],
    prompts: list[list[int]],
    count: int,
    blocks: int,
    device: str,
) -> list[list[int]]:
    """`count` more tokens for each prompt."""
    free = list(range(blocks))
    sequences = [list(prompt) for prompt in prompts]
    tables: list[list[int]] = [[] for _ in prompts]
    for turn in range(count):
        tokens, positions, slots, counts = [], [], [], []
        for sequence, table in zip(sequences, tables, strict=True):
            while len(table) * BLOCK_SIZE < len(sequence):
                table.append(free.pop())
            new = range(len(sequence) - 1 if turn else 0, len(sequence))
            tokens += [sequence[at] for at in new]
            positions += new
            slots += [table[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for at in new]
            counts.append(len(new))
        starts, lengths = [0, *accumulate(counts)], [len(sequence) for sequence in sequences]
        padded = [table + [0] * (blocks - len(table)) for table in tables]
        arrays = tokens, positions, slots, starts, lengths, padded
        logits = model(
            ScheduledBatch(*(torch.tensor(a, dtype=torch.int32, device=device) for a in arrays))
        )
        for sequence, token in zip(sequences, logits.argmax(1).tolist(), strict=True):
            sequence.append(token)
    return [sequence[len(prompt) :] for sequence, prompt in zip(sequences, prompts, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=24)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--compile", action="store_true", help="as one graph, by torch.compile")
    args = parser.parse_args()
    if "" in args.prompts:
        parser.error("a prompt may not be empty")

    folder = Path(args.model)
    if not folder.is_dir():
        folder = Path(snapshot_download(args.model, allow_patterns=["*.json", "*.safetensors"]))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompts = [tokenizer.encode(prompt).ids for prompt in args.prompts]
    blocks = sum((len(prompt) + args.tokens) // BLOCK_SIZE + 1 for prompt in prompts)
    model: Callable[[ScheduledBatch], Tensor] = Llama(folder, blocks, args.device)
    if args.compile:
        model = torch.compile(model, fullgraph=True)
    for answer in generate(model, prompts, args.tokens, blocks, args.device):
        print(json.dumps(tokenizer.decode(answer, skip_special_tokens=False)))
