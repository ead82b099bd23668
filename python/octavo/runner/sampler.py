"""From logits to each sequence's next token."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from octavo import ops
from octavo.core.messages import Sampling
from octavo.core.step import Admission, Masks, StepPlan, StepResult
from octavo.runner.device import download, upload
from octavo.runner.logit_edits import edit_logits, has_edits
from octavo.runner.masks import apply_masks
from octavo.runner.scoring import score
from octavo.runner.slots import Slots

_NO_TOKEN = (
    "no token can be drawn: the request's constraints exclude them all, or the logits are not "
    "finite (if dtype is float16, try bfloat16)"
)


def sample(plan: StepPlan, logits: Tensor, slots: Slots, masks: Masks) -> Callable[[], StepResult]:
    """Draw a token for each of `plan.sampled`, and append it to its sequence on the device."""
    device = logits.device
    admissions = [slots.admissions[plan.slots[i]] for i in plan.sampled]
    lengths = [plan.starts[i] + plan.counts[i] for i in plan.sampled]
    settings = [admission.sampling for admission in admissions]
    rows = [(a.slot, n, a.sampling.top_k) for a, n in zip(admissions, lengths, strict=True)]
    slot_ids, positions, top_k = upload(np.transpose(rows), device)

    # Logprobs are the model's own, from before any penalty or mask.
    alternatives = [s.logprobs for s in settings if s.logprobs is not None]
    raw, errors = logits, {}
    edited = any(has_edits(s) or _has_penalties(s) for s in settings)
    if alternatives and (edited or masks):
        logits = logits.clone()
    if edited:
        _penalize(logits, admissions, slots.tokens, slot_ids, positions)
        for row, admission in enumerate(admissions):
            try:
                edit_logits(logits[row], admission, slots.tokens[admission.slot, : lengths[row]])
            except Exception as error:  # A user's callback fails its own request alone.
                errors[plan.sampled[row]] = f"a logits processor raised {error!r}"
    if masks:
        apply_masks(logits, masks)

    shaping = np.transpose([(s.temperature, s.min_p, s.top_p) for s in settings])
    temperature, min_p, top_p = upload(shaping, device, np.float32)
    seeds = upload([admission.seed for admission in admissions], device, np.int64)
    drawn = ops.sample(logits, temperature, min_p, top_k, top_p, seeds, positions)
    tokens = drawn.clamp(min=0)  # A failed row may already be planned into the next step.
    slots.tokens[slot_ids, positions] = tokens
    fetch = download(drawn)
    scores = score(raw, tokens, max(alternatives)) if alternatives else None

    def collect() -> StepResult:
        result = StepResult(tokens=dict(zip(plan.sampled, fetch()[0].tolist(), strict=True)))
        result.errors = {i: _NO_TOKEN for i, token in result.tokens.items() if token < 0} | errors
        if scores:
            scored = zip(plan.sampled, settings, scores(), strict=True)
            result.scores = {i: each for i, s, each in scored if s.logprobs is not None}
        return result

    return collect


def _has_penalties(s: Sampling) -> bool:
    return s.repetition_penalty != 1 or s.presence_penalty != 0 or s.frequency_penalty != 0


def _penalize(
    logits: Tensor, admissions: list[Admission], history: Tensor, slot_ids: Tensor, lengths: Tensor
) -> None:
    settings = [admission.sampling for admission in admissions]
    if any(map(_has_penalties, settings)):
        rows = [(s.repetition_penalty, s.presence_penalty, s.frequency_penalty) for s in settings]
        penalties = upload(np.transpose(rows), logits.device, np.float32)
        prompt_lengths = upload([a.prompt_length for a in admissions], logits.device)
        ops.penalize(logits, history, slot_ids, prompt_lengths, lengths, *penalties)
