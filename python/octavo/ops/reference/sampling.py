"""The references of the ops that read logits."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from octavo.ops.sampling import Logprobs


def penalize(
    logits: Tensor,
    history: Tensor,
    slots: Tensor,
    prompt_lengths: Tensor,
    lengths: Tensor,
    repetition: Tensor,
    presence: Tensor,
    frequency: Tensor,
) -> None:
    for r, row in enumerate(logits):
        seen = history[slots[r], : lengths[r]]
        row[seen] = torch.where(row > 0, row / repetition[r], row * repetition[r])[seen]
        counts = seen[prompt_lengths[r] :].bincount(minlength=len(row))
        row -= frequency[r] * counts + presence[r] * (counts > 0)


def sample(
    logits: Tensor,
    temperature: Tensor,
    min_p: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    seeds: Tensor,
    positions: Tensor,
    history: Tensor | None = None,
    slots: Tensor | None = None,
) -> Tensor:
    tokens = []
    for r, row in enumerate(_nan_as_infinity(logits).cpu()):
        if not row.max().isfinite():
            tokens.append(-1)
        elif temperature[r] == 0:
            tokens.append(int(row.argmax()))
        else:
            p = (row / float(temperature[r])).softmax(-1)
            p[p < float(min_p[r]) * p.max()] = 0
            ranked, order = row.sort(descending=True)
            if 0 < top_k[r] < len(row):
                p[row < ranked[int(top_k[r]) - 1]] = 0
            if top_p[r] < 1:
                short = p[order].cumsum(0) < float(top_p[r]) * p.sum()
                p[row < ranked[short.sum()]] = 0
            u = _noise(int(seeds[r]), int(positions[r]), len(row))
            tokens.append(int((p / -torch.log1p(-u)).argmax()))
    sampled = torch.tensor(tokens, dtype=torch.int32, device=logits.device)
    if history is not None:
        history[slots, positions] = sampled.clamp(min=0)
    return sampled


def logprobs(logits: Tensor, targets: Tensor, count: int) -> Logprobs:
    logits = _nan_as_infinity(logits)
    scores = logits.log_softmax(-1).float()
    top = logits.argsort(descending=True, stable=True)[:, :count]
    own = targets.long()[:, None]
    ranks = (logits > logits.gather(1, own)).sum(1) + 1
    return Logprobs(scores.gather(1, own)[:, 0], ranks.int(), top.int(), scores.gather(1, top))


def _nan_as_infinity(logits: Tensor) -> Tensor:
    return logits.double().masked_fill(logits.isnan(), torch.inf)


def _noise(seed: int, position: int, vocabulary: int) -> Tensor:
    """The uniform numbers of `csrc/core/noise.h`."""

    def mix64(x: int) -> int:
        x = (x + 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    high, low = divmod(mix64(mix64(seed) + position), 2**32)
    x: Any = np.arange(vocabulary, dtype=np.uint32) ^ np.uint32(low)
    for addend in 0, high:
        x = x + np.uint32(addend)
        x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
        x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
        x = x ^ x >> 16
    return torch.from_numpy(((x >> 1) + 0.5) / 2**31)
