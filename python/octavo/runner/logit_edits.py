"""The edits to a row of logits that only a few requests ask for."""

import inspect
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from octavo.core.messages import Sampling
from octavo.core.step import Admission
from octavo.runner.device import upload


def has_edits(s: Sampling) -> bool:
    return bool(s.logit_bias or s.allowed_tokens or s.bad_words or s.min_tokens or s.processors)


def edit_logits(logits: Tensor, admission: Admission, tokens: Tensor) -> None:
    """Edit one row in place. `tokens` is the sequence so far; reading it waits for the device."""
    sampling, device = admission.sampling, logits.device
    output = tokens[admission.prompt_length :]
    if sampling.logit_bias:
        biases = upload(list(sampling.logit_bias.values()), device, np.float32)
        logits[upload(list(sampling.logit_bias), device)] += biases

    for processor in sampling.processors:
        seen = [output.tolist()]
        if _wants_prompt(processor):
            seen.insert(0, admission.tokens[: admission.prompt_length])
        edited = processor(*seen, logits)
        if not isinstance(edited, Tensor) or edited.numel() != len(logits):
            raise TypeError(f"it must return a tensor of {len(logits)} logits")
        logits.copy_(edited.flatten())

    if sampling.allowed_tokens:
        allowed = upload(sampling.allowed_tokens, device)
        kept = logits[allowed]
        logits.fill_(-torch.inf)[allowed] = kept
    banned = _word_endings(sampling.bad_words, output)
    if len(output) < sampling.min_tokens:
        banned += sampling.stop_tokens
    if banned:
        logits.index_fill_(0, upload(banned, device, np.int64), -torch.inf)


def _wants_prompt(processor: Callable[..., Tensor]) -> bool:
    """Whether it needs three arguments."""
    call = processor.forward if isinstance(processor, torch.nn.Module) else processor
    parameters = inspect.signature(call).parameters.values()
    return sum(p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in parameters) == 3


def _word_endings(words: list[list[int]], output: Tensor) -> list[int]:
    """The tokens that would complete one of `words`."""
    reach = max(map(len, words), default=1) - 1
    recent = output[-reach:].tolist() if reach else []
    return [last for *start, last in words if not start or recent[-len(start) :] == start]
