"""The edits to a row of logits that only a few requests ask for."""

import inspect
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection

import numpy as np
import torch
from torch import Tensor

from octavo.core.messages import Sampling
from octavo.core.rules import Rules
from octavo.core.step import Admission
from octavo.runner.device import upload
from octavo.runner.sampling.timestamps import enforce_timestamps


def has_edits(s: Sampling) -> bool:
    """Whether a request needs `LogitEdits`."""
    own = s.logit_bias or s.allowed_tokens or s.bad_words or s.min_tokens or s.processors
    return bool(own or (s.rules and s.rules.edits_logits))


class LogitEdits:
    """A `Sampling`'s lists as tensors, made once for all the sequences that share it.

    They may name the whole vocabulary, which is too much to go through in Python at every step.
    """

    def __init__(self, sampling: Sampling, device: torch.device) -> None:
        def indices(tokens: Collection[int]) -> Tensor:
            return upload(np.fromiter(tokens, np.int64, len(tokens)), device, np.int64)

        self._sampling = sampling
        self._biased = indices(sampling.logit_bias)
        self._biases = upload(list(sampling.logit_bias.values()), device, np.float32)
        self._allowed = indices(sampling.allowed_tokens or ())
        self._stops = indices(sampling.stop_tokens if sampling.min_tokens else ())
        self._bad_tokens = indices([word[0] for word in sampling.bad_words if len(word) == 1])
        self._bad_words = _Words([word for word in sampling.bad_words if len(word) > 1])

    def apply(self, logits: Tensor, admission: Admission, tokens: Tensor) -> None:
        """Edit one row in place. `tokens` is the sequence so far: reading it waits for a GPU."""
        sampling, output = self._sampling, tokens[admission.prompt_length :]
        if sampling.logit_bias:
            logits.index_add_(0, self._biased, self._biases)
        for processor in sampling.processors:
            _call(processor, admission.tokens[: admission.prompt_length], output.tolist(), logits)

        if sampling.allowed_tokens:
            kept = logits[self._allowed]
            logits.fill_(-torch.inf)[self._allowed] = kept
        if len(output) < sampling.min_tokens:
            logits.index_fill_(0, self._stops, -torch.inf)
        if sampling.bad_words:
            logits.index_fill_(0, self._bad_tokens, -torch.inf)
            _ban(logits, self._bad_words.endings(output))
        if sampling.rules:
            self._follow(sampling.rules, logits, tokens, len(output))

    def _follow(self, rules: Rules, logits: Tensor, tokens: Tensor, generated: int) -> None:
        if (forced := rules.forced(len(tokens), generated)) is not None:
            logits.fill_(-torch.inf)[forced] = 0
            return
        _ban(logits, rules.banned_at(len(tokens), generated, self._sampling.stop_tokens))
        if rules.reads_text:
            _ban(logits, rules.banned_after(tokens.tolist()))
        if rules.timestamps:
            enforce_timestamps(rules.timestamps, logits, tokens[len(tokens) - generated :].tolist())


class _Words:
    """Bad words of several tokens, by their last token but one."""

    def __init__(self, words: list[list[int]]) -> None:
        self._reach = max(map(len, words), default=1) - 1
        self._after: dict[int, list[tuple[bytes, int]]] = defaultdict(list)
        for *start, last in words:
            self._after[start[-1]].append((array("i", start).tobytes(), last))

    def endings(self, output: Tensor) -> list[int]:
        """The tokens that would complete one."""
        if not (self._reach and len(output)):
            return []
        recent = output[-self._reach :].cpu().numpy()
        text, candidates = recent.tobytes(), self._after.get(int(recent[-1]), ())
        return [last for start, last in candidates if text.endswith(start)]


def _ban(logits: Tensor, tokens: list[int]) -> None:
    if tokens:
        logits.index_fill_(0, upload(tokens, logits.device, np.int64), -torch.inf)


def _call(
    processor: Callable[..., Tensor], prompt: list[int], output: list[int], logits: Tensor
) -> None:
    edited = processor(*([prompt] if _wants_prompt(processor) else []), output, logits)
    if not isinstance(edited, Tensor) or edited.numel() != len(logits):
        raise TypeError(f"it must return a tensor of {len(logits)} logits")
    logits.copy_(edited.flatten())


def _wants_prompt(processor: Callable[..., Tensor]) -> bool:
    """Whether the processor needs three arguments, of which the prompt is the first."""
    call = processor.forward if isinstance(processor, torch.nn.Module) else processor
    parameters = inspect.signature(call).parameters.values()
    return sum(p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in parameters) == 3
