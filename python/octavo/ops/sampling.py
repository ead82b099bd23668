"""Ops on `[rows, vocabulary]` float32 logits. Every other argument has one entry a row."""

from typing import NamedTuple

import torch
from torch import Tensor

from octavo.ops.runtime.fallbacks import replaceable
from octavo.ops.runtime.native import _C


class Logprobs(NamedTuple):
    """The result of `logprobs`, with an entry for each row of logits."""

    logprobs: Tensor
    """The logprob of each row's target."""
    ranks: Tensor
    """One more than the number of likelier tokens."""
    top_tokens: Tensor
    """`[rows, count]`, best first, ties by id."""
    top_logprobs: Tensor


@replaceable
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
    """Penalise, in place, the tokens that row `r` has seen: `history[slots[r], :lengths[r]]`.

    The repetition penalty counts the prompt; presence and frequency count only what follows it.
    """
    counts = torch.empty(logits.shape, dtype=torch.int32, device=logits.device)
    seen = history, slots, prompt_lengths, lengths
    _C.penalize(logits, *seen, repetition, presence, frequency, counts)


@replaceable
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
    """Sample an int32 token for each row, after temperature, min-p, top-k (0 for all) and top-p.

    The noise is a function of the int64 seed, the position and the token alone. Temperature 0 is
    greedy. A row gives -1 if it holds a NaN, or if its largest logit is not finite.

    Given a `history`, row `r` also writes its token, or 0 for -1, to
    `history[slots[r], positions[r]]`.
    """
    tokens = torch.empty(logits.shape[:1], dtype=torch.int32, device=logits.device)
    _C.sample(tokens, logits, temperature, min_p, top_k, top_p, seeds, positions, history, slots)
    return tokens


@replaceable
def logprobs(logits: Tensor, targets: Tensor, count: int) -> Logprobs:
    """The log-softmax of each row's int32 target, and of its `count` most likely tokens.

    In a row for which `sample` gives -1, they are all NaN.
    """
    rows = len(logits)
    out = Logprobs(
        logits.new_empty(rows),
        logits.new_empty(rows, dtype=torch.int32),
        logits.new_empty(rows, count, dtype=torch.int32),
        logits.new_empty(rows, count),
    )
    _C.logprobs(*out, logits, targets)
    return out
