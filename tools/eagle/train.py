#!/usr/bin/env python
"""Train an EAGLE-3 head on what collect.py saved. If the head's folder has one, go on from it."""

import argparse
import json
import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from fitting import fit
from network import Network, normed
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import cross_entropy, linear, mse_loss

from octavo.core.options import ModelOptions
from octavo.weights.repository import Repository

DRAFT_VOCABULARY, DEPTH = 12288, 3
BATCH_TOKENS, FITTING_TOKENS, HELD_OUT = 450, 60_000, 32
COMMON, RARE = 1024, 512
"""A step's softmax is over the batch's own tokens, so many of the commonest, and some others."""
SHARPENING, STATE_LOSS = 1.25, 2.0


class Text(NamedTuple):
    """A prompt and its answer, with the target's states at each token."""

    tokens: Tensor
    states: Tensor
    prompt_length: int
    greedy: bool


class Drafts(NamedTuple):
    """The drafts of one depth."""

    states: Tensor
    rows: Tensor
    """For each, the row of the batch whose state it predicts."""
    logits: Tensor


class Batch:
    """Some texts, one after another."""

    def __init__(self, texts: list[Text]) -> None:
        self.tokens = torch.cat([text.tokens for text in texts])
        self.states = torch.cat([text.states for text in texts]).float()
        self.positions = torch.cat([torch.arange(len(text.tokens)) for text in texts])
        lengths = torch.tensor([len(text.tokens) for text in texts])
        self.left = lengths.repeat_interleave(lengths) - self.positions - 1
        prompts = torch.tensor([text.prompt_length for text in texts])
        self.in_answer = self.positions >= prompts.repeat_interleave(lengths) - 1

    def drafts(self, network: Network, candidates: Tensor) -> Iterator[Drafts]:
        """Draft from every token, as the engine would. A run ends with its first wrong draft."""
        rows = origins = (self.left > 1).nonzero()[:, 0]
        first = rows - self.positions[rows]
        visible = (rows <= rows[:, None]) & (first == first[:, None])
        state, cache, table = network.fc(self.states[rows]), None, network.table[candidates]
        for depth in range(DEPTH):
            taken = self.tokens[origins + depth + 1]
            state, cache = network(state, taken, self.positions[origins] + depth, cache, visible)
            rows = origins + depth + 1
            yield Drafts(state, rows, logits := network.logits(state, table))
            is_right = candidates[logits.argmax(1)] == self.tokens[rows + 1]
            going = is_right & (self.left[rows] > 1) & self.in_answer[origins]
            if not going.any():
                return
            state, origins = state[going], origins[going]
            visible = torch.cat([visible[going], torch.eye(len(origins), dtype=torch.bool)], 1)


def read_texts(folder: Path) -> tuple[list[Text], dict[str, str]]:
    """The texts, and what their files say of the model."""
    texts: list[Text] = []
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            about, read = file.metadata(), file.get_tensor
            runs = (read(name).split(read("lengths").tolist()) for name in ("tokens", "states"))
            texts += map(Text, *runs, read("prompt_lengths").tolist(), read("greedy").tolist())
    if not texts:
        raise SystemExit(f"{folder} has no data; run collect.py first")
    return texts, about


def batches(texts: list[Text]) -> Iterator[Batch]:
    """Batches without end, in a new order for each pass over the texts."""
    chosen: list[Text] = []
    while True:
        for text in random.sample(texts, len(texts)):
            chosen.append(text)
            if sum(len(each.tokens) for each in chosen) >= BATCH_TOKENS:
                yield Batch(chosen)
                chosen = []


def loss_of(network: Network, batch: Batch, gain: Tensor, common: Tensor) -> Tensor:
    """How far the drafts' probabilities and states are from the target's."""
    rare = network.vocabulary[torch.randint(len(network.vocabulary), (RARE,))]
    candidates = torch.cat([common, rare, batch.tokens]).unique()
    last = batch.states[:, -len(gain) :] * gain
    wanted = (linear(last, network.table[candidates]) * SHARPENING).softmax(1)
    wanted[wanted < 1e-12] = 0  # Or denormal numbers would slow every product down.
    summaries = normed(linear(batch.states, network.summary))
    weights = torch.where(batch.in_answer, 1.0, 0.3)
    total = torch.zeros(())
    for states, rows, logits in batch.drafts(network, candidates):
        losses = cross_entropy(logits, wanted[rows], reduction="none")
        losses = losses + STATE_LOSS * mse_loss(states, summaries[rows], reduction="none").mean(1)
        total = total + losses @ weights[rows]
    return total / BATCH_TOKENS


@torch.no_grad()
def acceptance(network: Network, texts: list[Text]) -> str:
    """At each depth, the share of right drafts among those whose predecessors were right."""
    counts = torch.zeros(DEPTH, 2)
    for batch in (Batch([text]) for text in texts):
        for depth, (_, rows, logits) in enumerate(batch.drafts(network, network.vocabulary)):
            is_right = network.vocabulary[logits.argmax(1)] == batch.tokens[rows + 1]
            counted = batch.in_answer[rows - depth - 1]
            counts[depth] += torch.stack([is_right[counted].sum(), counted.sum()])
    return ", ".join(f"{right / all:.3f}" for right, all in counts)


def train(data: Path, folder: Path, minutes: float, rate: float) -> None:
    texts, about = read_texts(data)
    held_out = [text for text in texts[:HELD_OUT] if text.greedy]
    texts = texts[HELD_OUT:]
    weights = Repository(ModelOptions(about["model"])).find("model.safetensors")
    with safe_open(weights, "pt") as file:
        table, gain = (
            file.get_tensor(f"model.{n}.weight").float() for n in ("embed_tokens", "norm")
        )
    counts = torch.cat([text.tokens for text in texts]).bincount(minlength=len(table))
    # A tokenizer numbers its tokens roughly by how common they are, which speaks for the unseen.
    commonest = (counts + 8000 / (1 + torch.arange(len(table)))).argsort(descending=True)
    network, saved = Network(table, DRAFT_VOCABULARY), folder / "training" / "state.safetensors"
    if saved.exists():
        network.load_state_dict(load_file(saved))
    network.vocabulary.copy_(commonest[:DRAFT_VOCABULARY].sort().values)
    if not saved.exists():
        some = Batch(texts[: FITTING_TOKENS // 150])
        rows = some.positions >= 16  # The prompts all begin alike.
        fit(network, some.tokens[rows], some.states[rows], gain)
    print(f"{int(counts.sum())} tokens; held-out acceptance {acceptance(network, held_out)}")

    dense = [each for each in network.parameters() if each is not network.embedding.weight]
    # Weights that were fitted differ in size by orders of magnitude, and the steps follow that.
    sizes = {network.fc.weight: 0.3 * _size(network.fc.weight) / 0.03}
    sizes[network.readout.weight] = 0.3 * _size(network.readout.weight) / 0.03
    groups = [{"params": each, "lr": rate * sizes.get(each, 1)} for each in dense]
    optimizers = (
        torch.optim.Adam(groups, betas=(0.9, 0.98), fused=True),
        torch.optim.SparseAdam([network.embedding.weight], lr=30 * rate),
    )
    peaks = [(group, group["lr"]) for each in optimizers for group in each.param_groups]
    start, reported = time.process_time(), 0
    for step, batch in enumerate(batches(texts), 1):
        done = (time.process_time() - start) / 60 / minutes
        if min(int(4 * done), 4) > reported:
            reported = int(4 * done)
            print(f"step {step}: held-out acceptance {acceptance(network, held_out)}", flush=True)
            saved.parent.mkdir(parents=True, exist_ok=True)
            save_file(network.state_dict(), saved)
            network.export(folder, json.loads(about["layers"]))
        if done >= 1:
            return
        for group, peak in peaks:
            group["lr"] = peak * min(step / 20, 1, 1.5 * (1 - done))
        loss_of(network, batch, gain, commonest[:COMMON]).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def _size(weight: Tensor) -> float:
    return weight.detach().square().mean().sqrt().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that collect.py wrote")
    parser.add_argument("head", type=Path, help="the folder for the head")
    parser.add_argument("--minutes", type=float, default=10, help="of CPU time, on all threads")
    parser.add_argument("--rate", type=float, default=6e-4, help="the peak learning rate")
    arguments = parser.parse_args()
    torch.set_flush_denormal(True)
    train(arguments.data, arguments.head, arguments.minutes, arguments.rate)
