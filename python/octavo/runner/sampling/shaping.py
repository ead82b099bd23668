"""The logits of the distribution that a token was drawn from.

The sampling kernel applies temperature, min-p, top-k and top-p without writing them out. This does
the same, in the same order, for processed logprobs. No row's result depends on another row.
"""

import numpy as np
import torch
from torch import Tensor

from octavo.core.messages import Sampling
from octavo.runner.device import upload

_LOGITS_AT_ONCE = 1 << 21


def shape_logits(logits: Tensor, settings: list[Sampling], tokens: Tensor) -> None:
    """Divide each row by its temperature, and send the tokens that it cuts off to minus infinity.

    Only rows that ask for processed values change. Greedy ones have no distribution, and do not.
    `tokens` were sampled, and so stay even if rounding put them just beyond a cut.
    """
    device, vocabulary = logits.device, logits.shape[1]
    rows = [row for row, s in enumerate(settings) if s.is_processed and _is_shaped(s)]
    size = max(_LOGITS_AT_ONCE // vocabulary, 1)
    for start in range(0, len(rows), size):
        chosen = [settings[row] for row in rows[start : start + size]]
        index = upload(rows[start : start + size], device, np.int64)
        values = logits[index]
        columns = [(s.temperature, s.min_p, s.top_p, not s.gives_logits) for s in chosen]
        temperature, min_p, top_p, shifts = upload(columns, device, np.float32).split(1, 1)
        if any(map(_is_cut, chosen)):
            top_k = upload([[s.top_k or vocabulary] for s in chosen], device, np.int64)
            floor = _lowest_kept(values, temperature, min_p, top_k, top_p)
            floor = floor.minimum(values.gather(1, tokens[index, None].long()))
            values.masked_fill_(values < floor, -torch.inf)
        # Logprobs do not depend on a shift, and with it a low temperature loses no digits.
        values -= values.amax(1, keepdim=True) * shifts
        logits[index] = values.div_(temperature)


def _is_cut(s: Sampling) -> bool:
    return s.min_p > 0 or s.top_k > 0 or s.top_p < 1


def _is_shaped(s: Sampling) -> bool:
    return s.temperature > 0 and (s.temperature != 1 or _is_cut(s))


def _lowest_kept(
    logits: Tensor, temperature: Tensor, min_p: Tensor, top_k: Tensor, top_p: Tensor
) -> Tensor:
    """Each row's smallest logit that all three cuts keep. Equal logits share their fate."""
    ranked = _descending(logits)
    weights = ((ranked - ranked[:, :1]) / temperature).exp_()
    is_kept = (weights >= min_p) & (ranked >= ranked.gather(1, top_k - 1))
    mass = weights.mul_(is_kept).cumsum(1, dtype=torch.float64)
    short_of_goal = (mass < top_p * mass[:, -1:]).sum(1, keepdim=True)
    last = is_kept.sum(1, keepdim=True) - 1
    return ranked.gather(1, last.where(top_p == 1, short_of_goal).clamp_(min=0))


def _descending(logits: Tensor) -> Tensor:
    if logits.is_cuda:
        return logits.sort(descending=True).values
    return torch.from_numpy(np.sort(logits.numpy())).flip(1)  # Unlike torch's, it is vectorised.
