"""Whisper's timestamps: each segment of text stands between two, and time never goes back."""

import torch
from torch import Tensor

from octavo.core.rules import Timestamps


def enforce_timestamps(rule: Timestamps, logits: Tensor, output: list[int]) -> None:
    """Ban, in place, the tokens that may not follow `output`. This comes after every other ban."""
    words, times = logits[: rule.first], logits[rule.first :]
    words[-1] = -torch.inf  # <|notimestamps|>
    if not output:
        words.fill_(-torch.inf)
        if rule.latest_start is not None:
            times[rule.latest_start + 1 :] = -torch.inf
        return
    is_time = [token >= rule.first for token in output[-2:]]
    latest = max(output) - rule.first
    if is_time == [False, True]:  # A segment has ended. The next may begin at the same time.
        words[: rule.end_of_text] = -torch.inf
        times[:latest] = -torch.inf
    elif all(is_time):  # A segment has begun.
        times.fill_(-torch.inf)
    else:
        times[: latest + 1] = -torch.inf
    # The chance that a segment ends here is spread over many timestamps, so they count together.
    words.masked_fill_(times.logsumexp(0) > words.max(), -torch.inf)
