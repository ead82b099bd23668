"""From logits to each sequence's next token."""

from collections.abc import Callable
from itertools import accumulate

import numpy as np
from torch import Tensor

from octavo import ops
from octavo.core.messages import Sampling
from octavo.core.step import Masks, StepPlan, StepResult
from octavo.runner.device import download, upload
from octavo.runner.logit_edits import edit_logits, has_edits
from octavo.runner.masks import apply_masks
from octavo.runner.scoring import LogitsOf, score
from octavo.runner.slots import Slots

_NO_TOKEN = (
    "no token can be drawn: the request's constraints exclude them all, or the logits are not "
    "finite (if dtype is float16, try bfloat16)"
)


class Draws:
    """Row `r` of some logits draws the token at position `lengths[r]` of slot `slot_ids[r]`."""

    def __init__(self, slots: Slots, slot_ids: list[int], lengths: list[int]) -> None:
        self._history, self._device = slots.tokens, slots.tokens.device
        self._lengths = lengths
        self._admissions = [slots.admissions[slot] for slot in slot_ids]
        self.settings = [admission.sampling for admission in self._admissions]
        top_k = [s.top_k for s in self.settings]
        self._slots, self._positions, self._top_k = upload([slot_ids, lengths, top_k], self._device)

    def edit(self, logits: Tensor) -> dict[int, str]:
        """Apply penalties, biases and callbacks in place. Returns the rows that failed."""
        if any(map(_has_penalties, self.settings)):
            rows = [
                (s.repetition_penalty, s.presence_penalty, s.frequency_penalty)
                for s in self.settings
            ]
            penalties = upload(np.transpose(rows), self._device, np.float32)
            prompts = upload([a.prompt_length for a in self._admissions], self._device)
            ops.penalize(logits, self._history, self._slots, prompts, self._positions, *penalties)
        errors = {}
        for row, admission in enumerate(self._admissions):
            try:
                edit_logits(
                    logits[row], admission, self._history[admission.slot, : self._lengths[row]]
                )
            except Exception as error:  # A user's callback fails its own request alone.
                errors[row] = f"a logits processor raised {error!r}"
        return errors

    def draw(self, logits: Tensor) -> Tensor:
        """-1 where no token can be drawn."""
        shaping = np.transpose([(s.temperature, s.min_p, s.top_p) for s in self.settings])
        temperature, min_p, top_p = upload(shaping, self._device, np.float32)
        seeds = upload([admission.seed for admission in self._admissions], self._device, np.int64)
        return ops.sample(logits, temperature, min_p, self._top_k, top_p, seeds, self._positions)

    def present(self) -> Tensor:
        """What those positions hold now."""
        return self._history[self._slots, self._positions]

    def store(self, drawn: Tensor) -> Tensor:
        tokens = drawn.clamp(min=0)  # A failed row may already be planned into the next step.
        self._history[self._slots, self._positions] = tokens
        return tokens


def sample(
    plan: StepPlan, logits_of: LogitsOf, slots: Slots, masks: Masks
) -> Callable[[], StepResult]:
    """Draw for each of `plan.sampled`, and append the token to its sequence on the device.

    A sequence with drafts draws in the place of each, just as it would have without them.
    """
    ends = list(accumulate(plan.counts))
    rows = [
        (i, back)
        for i, drafts in zip(plan.sampled, plan.drafts, strict=True)
        for back in range(drafts, -1, -1)
    ]
    lengths = [plan.starts[i] + plan.counts[i] - back for i, back in rows]
    draws = Draws(slots, [plan.slots[i] for i, _ in rows], lengths)
    # Logprobs are the model's own, from before any penalty or mask.
    raw = logits = logits_of([ends[i] - 1 - back for i, back in rows])
    alternatives = [s.logprobs for s in draws.settings if s.logprobs is not None]
    edited = any(has_edits(s) or _has_penalties(s) for s in draws.settings)
    if alternatives and (edited or masks):
        logits = logits.clone()
    errors = draws.edit(logits) if edited else {}
    if masks:
        apply_masks(logits, masks)
    drawn = draws.draw(logits)
    fetch = download(drawn, draws.present()) if any(plan.drafts) else download(drawn)
    tokens = draws.store(drawn)
    fetch_scores = score(raw, tokens, max(alternatives)) if alternatives else list

    def collect() -> StepResult:
        result, scores, first = StepResult(), fetch_scores(), 0
        fetched = [each.tolist() for each in fetch()]
        own, drafted = fetched[0], fetched[-1]
        for i, drafts in zip(plan.sampled, plan.drafts, strict=True):
            end = first + 1
            # A row that failed is left to the next step: this one may stop before it.
            while end <= first + drafts and own[end - 1] == drafted[end - 1] and own[end] >= 0:
                end += 1
            result.tokens[i] = own[first:end]
            if draws.settings[first].logprobs is not None:
                result.scores[i] = scores[first:end]
            if first in errors or own[first] < 0:
                result.errors[i] = errors.get(first, _NO_TOKEN)
            first += 1 + drafts
        return result

    return collect


def _has_penalties(s: Sampling) -> bool:
    return s.repetition_penalty != 1 or s.presence_penalty != 0 or s.frequency_penalty != 0
