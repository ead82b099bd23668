"""A draft model, which proposes the tokens that a step then verifies."""

from copy import copy
from dataclasses import replace
from itertools import accumulate

import msgspec
import numpy as np
import torch
from torch import Tensor

from octavo.core.cache_spec import AnyCacheSpec, FullCache
from octavo.core.options import EngineOptions
from octavo.core.step import Limits, StepPlan
from octavo.models.build import build_model
from octavo.models.config.hf import read_config, resolve_dtype
from octavo.models.draft_heads.build import naming_the_draft
from octavo.models.model import Model
from octavo.runner.device import upload
from octavo.runner.hooks.base import StepHook
from octavo.runner.hooks.rotary import RotaryHook
from octavo.runner.model_instance import ModelInstance
from octavo.runner.sampling.sampler import SamplingBatch
from octavo.runner.sequence_table import SequenceTable
from octavo.runner.speculation.draft_states import DraftStates
from octavo.weights.repository import LoadError, Repository

_FULL = FullCache()


class DraftModel:
    """A `Proposer` that is a small model of its own, and so has no use for hidden states.

    Its cache has a page for each of the pool's, and follows a sequence's own page table. The cache
    is filled only when the sequence drafts, so one that does not costs nothing. Drafts are sampled
    with the sequence's own noise, which makes the two models agree far more often.
    """

    slots_per_sequence = DraftStates.SLOTS_PER_SEQUENCE
    shares_pages = False

    def __init__(
        self,
        target: Model,
        groups: tuple[AnyCacheSpec, ...],
        repository: Repository,
        options: EngineOptions,
        device: torch.device,
    ) -> None:
        repository = Repository(replace(repository.options, max_model_len=target.max_length))
        with naming_the_draft(repository):
            config = read_config(repository)
            model = build_model(config, repository.options)
        model.drop_tower()  # It drafts from the text alone.
        if model.max_source_length or target.max_source_length:
            raise LoadError(
                "an encoder-decoder model can neither draft nor have a draft model; use "
                '{"method": "ngram"}'
            )
        if model.vocab_size != target.vocab_size:
            raise LoadError(
                f"the draft model {repository} has {model.vocab_size} tokens and the model "
                f"{target.vocab_size}; choose one with the same vocabulary"
            )
        if _FULL not in groups:
            raise LoadError(
                "a draft model needs pages that every layer's sliding window frees; set "
                'max_model_len to the window, or use {"method": "ngram"}'
            )
        self._group = groups.index(_FULL)
        self._device = device
        dtype = resolve_dtype(config, options.model.dtype)
        self.instance = ModelInstance(model, (_FULL,), repository, options, dtype, device)

    def described(self, limits: Limits, weight_bytes: int) -> Limits:
        return msgspec.structs.replace(limits, draft_cost=self.instance.weight_bytes / weight_bytes)

    def connect(self, limits: Limits, table: SequenceTable, hooks: list[StepHook]) -> None:
        self._table = own = copy(table)
        own.page_tables = table.page_tables[self._group : self._group + 1]
        # The main model may have filled those pages alone.
        own.shared = np.zeros_like(table.shared)
        self._budget = limits.max_step_tokens
        self._computed = [0] * limits.max_sequences
        recurrent = self.instance.states.slot_bytes > 0
        self._states = DraftStates(limits.max_sequences) if recurrent else None
        self._hooks = RotaryHook.of(self.instance.model, limits, own)
        self.instance.connect(msgspec.structs.replace(limits, groups=(_FULL,)), own)

    def observe(self, plan: StepPlan, hidden: Tensor) -> None:
        for admission in plan.admissions:
            self._computed[admission.seq_index] = 0

    def propose(self, plan: StepPlan) -> None:
        for seq_index, start in zip(plan.seq_indices, plan.starts, strict=True):
            # What it cached from `start` on came of drafts that were rejected.
            self._computed[seq_index] = min(self._computed[seq_index], start)
            if self._states and self._computed[seq_index]:
                self._computed[seq_index] = self._states.verified[seq_index]
        drafting = [
            (plan.seq_indices[i], plan.starts[i] + plan.counts[i] - count, count)
            for i, count in zip(plan.sampled, plan.drafts, strict=True)
            if count
        ]
        for ahead in range(max(plan.drafts, default=0)):
            lengths = {index: length + ahead for index, length, count in drafting if ahead < count}
            while lengths:
                self._step(lengths, drafted=ahead > 0)

    def _step(self, lengths: dict[int, int], drafted: bool) -> None:
        """Compute towards each sequence's length, as far as the budget allows. The sequences that
        get there sample a draft, and are removed from `lengths`.
        """
        plan, budget = StepPlan(), self._budget
        for seq_index, length in lengths.items():
            if count := min(length - self._computed[seq_index], budget):
                plan.seq_indices.append(seq_index)
                plan.starts.append(self._computed[seq_index])
                plan.counts.append(count)
                self._computed[seq_index] += count
                budget -= count
        if self._states:
            self._states.add_slots(plan, drafted)
        for hook in self._hooks:
            hook.before_forward(plan, self.instance.padded(plan))
        hidden = self.instance.run(plan)
        ends = dict(zip(plan.seq_indices, accumulate(plan.counts), strict=True))
        if done := [index for index in ends if self._computed[index] == lengths[index]]:
            rows = upload([ends[index] - 1 for index in done], self._device)
            batch = SamplingBatch(self._table, done).at([lengths.pop(index) for index in done])
            batch.sample(self.instance.model.logits(hidden.index_select(0, rows)))
