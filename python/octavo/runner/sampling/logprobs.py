"""Logprobs: of sampled tokens, and of prompts in bounded memory."""

from collections.abc import Callable, Sequence
from math import isnan

import numpy as np
import torch
from torch import Tensor

from octavo import ops
from octavo.core.messages import TokenLogprobs
from octavo.core.step import StepPlan, StepResult
from octavo.runner.device import download, upload
from octavo.runner.sequence_table import SequenceTable

NOT_FINITE = (
    "the model's logits are not finite, so they have no logprobs; check its weights, and if dtype "
    "is float16, try bfloat16"
)

_LOGITS_AT_ONCE = 8 << 20

LogitsOf = Callable[[list[int]], Tensor]
"""A function that runs the model's head on some rows of a step."""


def token_logprobs(
    logits: Tensor, targets: Tensor, num_top: int, as_logits: Sequence[bool] = ()
) -> Callable[[], list[TokenLogprobs]]:
    """Start on the logprobs of each row's target token. Calling the result waits for them.

    The rows that are marked in `as_logits` get their logits instead, unless a logprob is NaN.
    """
    own, ranks, top_tokens, top = ops.logprobs(logits, targets, num_top)
    if any(as_logits):
        swaps = (upload(as_logits, logits.device, np.bool_) & ~own.isnan())[:, None]
        own = logits.gather(1, targets[:, None].long()).where(swaps, own[:, None])[:, 0]
        top = logits.gather(1, top_tokens.long().where(swaps, 0)).where(swaps, top)
    fetch = download(own, ranks, top_tokens, top)
    return lambda: list(map(TokenLogprobs, *(each.tolist() for each in fetch())))


def prompt_logprobs(
    plan: StepPlan, logits_of: LogitsOf, vocab_size: int, table: SequenceTable
) -> Callable[[], StepResult]:
    """Start on the logprobs of the prompt tokens that this step's positions predict."""
    rows: list[int] = []
    targets, counts = [], {}
    row = num_top = 0
    chunks = zip(plan.seq_indices, plan.starts, plan.counts, strict=True)
    for i, (seq_index, start, count) in enumerate(chunks):
        admission = table.admissions[seq_index]
        if admission.logprobs_from is not None:
            first = max(start + 1, admission.logprobs_from)
            end = min(start + count + 1, admission.prompt_length)
            if first < end:
                rows += range(row + first - 1 - start, row + end - 1 - start)
                targets.append(table.tokens[seq_index, first:end])
                counts[i] = end - first
                num_top = max(num_top, admission.sampling.prompt_logprobs or 0)
        row += count
    if not counts:
        return StepResult

    size = max(_LOGITS_AT_ONCE // vocab_size, 1)
    pending = [
        token_logprobs(logits_of(rows[chunk * size : (chunk + 1) * size]), target, num_top)
        for chunk, target in enumerate(torch.cat(targets).split(size))
    ]

    def collect() -> StepResult:
        result, logprobs = StepResult(), (each for fetch in pending for each in fetch())
        for i, count in counts.items():
            result.prompt_logprobs[i] = [next(logprobs) for _ in range(count)]
            if any(isnan(each.logprob) for each in result.prompt_logprobs[i]):
                result.errors[i] = NOT_FINITE
        return result

    return collect
