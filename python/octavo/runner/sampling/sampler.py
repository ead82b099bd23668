"""From logits to each sequence's next token."""

from collections.abc import Callable, Mapping
from itertools import accumulate
from math import isnan
from weakref import WeakValueDictionary

import numpy as np
from torch import Tensor

from octavo import ops
from octavo.core.messages import Sampling, TokenLogprobs
from octavo.core.step import Masks, StepPlan, StepResult
from octavo.runner.device import download, upload
from octavo.runner.sampling.logit_edits import LogitEdits, has_edits
from octavo.runner.sampling.logprobs import NOT_FINITE, LogitsOf, token_logprobs
from octavo.runner.sampling.masks import apply_masks
from octavo.runner.sampling.shaping import shape_logits
from octavo.runner.sequence_table import SequenceTable

_NO_TOKEN = (
    "no token can be sampled: the request's constraints exclude them all, or the logits are not "
    "finite (if dtype is float16, try bfloat16)"
)


class SamplingBatch:
    """The sampling options of some rows of logits, as tensors. Row `r` samples for the sequence
    `seq_indices[r]`, at the position given to `at`.
    """

    def __init__(self, table: SequenceTable, seq_indices: list[int]) -> None:
        self._history, self._device = table.tokens, table.tokens.device
        self.admissions = [table.admissions[seq_index] for seq_index in seq_indices]
        self.settings = settings = [admission.sampling for admission in self.admissions]
        self.edited = any(has_edits(s) or _has_penalties(s) for s in settings)
        self.num_top = [s.logprobs for s in settings if s.logprobs is not None]
        self.has_raw = any(s.logprobs is not None and not s.is_processed for s in settings)
        self._processed = [row for row, s in enumerate(settings) if s.is_processed]
        self._as_logits = [s.gives_logits for s in settings]
        self._seq_indices, top_k = upload([seq_indices, [s.top_k for s in settings]], self._device)
        shaping = np.transpose([(s.temperature, s.min_p, s.top_p) for s in settings])
        temperature, min_p, top_p = upload(shaping, self._device, np.float32)
        seeds = upload([admission.seed for admission in self.admissions], self._device, np.int64)
        self._shaping = temperature, min_p, top_k, top_p, seeds

    def serves(self, table: SequenceTable, seq_indices: list[int]) -> bool:
        """Whether its rows are those of these sequences, as they are now admitted."""
        admissions = [id(table.admissions[seq_index]) for seq_index in seq_indices]
        return list(map(id, self.admissions)) == admissions

    def at(self, lengths: list[int]) -> "SamplingBatch":
        """Set the position of each row's next token, which is its sequence's length."""
        self._lengths = lengths
        self._positions = upload(lengths, self._device)
        return self

    def edit(self, logits: Tensor, edits_by_seq: Mapping[int, LogitEdits | None]) -> dict[int, str]:
        """Apply penalties, biases and callbacks in place. Returns the rows that failed."""
        if any(map(_has_penalties, self.settings)):
            rows = [
                (s.repetition_penalty, s.presence_penalty, s.frequency_penalty)
                for s in self.settings
            ]
            penalties = upload(np.transpose(rows), self._device, np.float32)
            prompts = upload([a.prompt_length for a in self.admissions], self._device)
            ops.penalize(
                logits, self._history, self._seq_indices, prompts, self._positions, *penalties
            )
        errors = {}
        for row, admission in enumerate(self.admissions):
            if (edits := edits_by_seq[admission.seq_index]) is None:
                continue
            tokens = self._history[admission.seq_index, : self._lengths[row]]
            try:
                edits.apply(logits[row], admission, tokens)
            except Exception as error:  # A user's callback fails its own request alone.
                errors[row] = f"a logits processor raised {error!r}"
        return errors

    def sample(self, logits: Tensor) -> Tensor:
        """Sample, and write the tokens into the table. -1 where no token is possible."""
        return ops.sample(logits, *self._shaping, self._positions, self._history, self._seq_indices)

    def logprobs(self, raw: Tensor, edited: Tensor) -> Callable[[], list[TokenLogprobs]]:
        """Start on the sampled tokens' logprobs, in each row's mode. It may write to the logits."""
        tokens = self.current_tokens()
        if self._processed:
            shape_logits(edited, self.settings, tokens)
            if edited is not raw:
                rows = upload(self._processed, self._device, np.int64)
                raw[rows] = edited[rows]
        return token_logprobs(raw, tokens, max(self.num_top), self._as_logits)

    def current_tokens(self) -> Tensor:
        """What the table holds at the rows' positions: drafts before `sample`, and then tokens."""
        return self._history[self._seq_indices, self._positions]


class Sampler:
    """Samples each step's tokens, and verifies drafts against them."""

    def __init__(self, table: SequenceTable) -> None:
        self._table = table
        self._last: SamplingBatch | None = None
        self._edits: dict[int, LogitEdits | None] = {}  # By `seq_index`.
        # By the id of a `Sampling`, which its edits keep alive.
        self._shared_edits: WeakValueDictionary[int, LogitEdits] = WeakValueDictionary()

    def sample(self, plan: StepPlan, logits_of: LogitsOf, masks: Masks) -> Callable[[], StepResult]:
        """Sample for each of `plan.sampled`, and append the token to its sequence on the device.

        A sequence with drafts samples in the place of each, just as it would have without them.
        """
        ends = list(accumulate(plan.counts))
        rows = [
            (i, back)
            for i, drafts in zip(plan.sampled, plan.drafts, strict=True)
            for back in range(drafts, -1, -1)
        ]
        lengths = [plan.starts[i] + plan.counts[i] - back for i, back in rows]
        batch = self._batch_for([plan.seq_indices[i] for i, _ in rows]).at(lengths)
        raw = logits = logits_of([ends[i] - 1 - back for i, back in rows])
        if batch.has_raw and (batch.edited or masks):
            logits = logits.clone()
        errors = batch.edit(logits, self._edits) if batch.edited else {}
        if masks:
            apply_masks(logits, masks)
        draft_tokens = [batch.current_tokens()] if any(plan.drafts) else []
        fetch = download(batch.sample(logits), *draft_tokens)
        fetch_logprobs = batch.logprobs(raw, logits) if batch.num_top else list

        def collect() -> StepResult:
            result, logprobs, first = StepResult(), fetch_logprobs(), 0
            fetched = [each.tolist() for each in fetch()]
            own, drafted = fetched[0], fetched[-1]
            failures = {row: _NO_TOKEN for row, token in enumerate(own) if token < 0} | errors
            for row, each in enumerate(logprobs):
                settings = batch.settings[row]
                is_explained = settings.is_processed and row in failures
                if settings.logprobs is not None and isnan(each.logprob) and not is_explained:
                    failures[row] = NOT_FINITE
            for i, drafts in zip(plan.sampled, plan.drafts, strict=True):
                end = first + 1
                # A row that failed is left to the next step: this one may stop before it.
                while (
                    end <= first + drafts
                    and own[end - 1] == drafted[end - 1]
                    and end not in failures
                ):
                    end += 1
                result.tokens[i] = own[first:end]
                if batch.settings[first].logprobs is not None:
                    result.logprobs[i] = logprobs[first:end]
                if first in failures:
                    result.errors[i] = failures[first]
                first += 1 + drafts
            return result

        return collect

    def _batch_for(self, seq_indices: list[int]) -> SamplingBatch:
        """The batch for these rows. Most steps can reuse that of the step before."""
        if self._last is None or not self._last.serves(self._table, seq_indices):
            self._last = SamplingBatch(self._table, seq_indices)
            for admission in self._last.admissions:
                self._edits[admission.seq_index] = self._edits_for(admission.sampling)
        return self._last

    def _edits_for(self, sampling: Sampling) -> LogitEdits | None:
        edits = self._shared_edits.get(id(sampling))
        if edits is None and has_edits(sampling):
            edits = LogitEdits(sampling, self._table.tokens.device)
            self._shared_edits[id(sampling)] = edits
        return edits


def _has_penalties(s: Sampling) -> bool:
    return s.repetition_penalty != 1 or s.presence_penalty != 0 or s.frequency_penalty != 0
