"""A draft model, which guesses the tokens that a step then checks."""

from copy import copy
from dataclasses import replace
from itertools import accumulate

import msgspec
import numpy as np
import torch

from octavo.core.cache_spec import AnyCacheSpec, FullCache
from octavo.core.options import EngineOptions
from octavo.core.speculation import Speculation
from octavo.core.step import Limits, StepPlan
from octavo.models.config.hf import read_config, resolve_dtype
from octavo.models.model import Model
from octavo.models.registry import build_model
from octavo.runner.device import upload
from octavo.runner.hooks.base import StepHook
from octavo.runner.hooks.rotary import RotaryHook
from octavo.runner.model_instance import ModelInstance
from octavo.runner.sampling.sampler import SamplingBatch
from octavo.runner.sequence_table import SequenceTable
from octavo.weights.repository import LoadError, Repository

_FULL = FullCache()


class DraftModel(StepHook):
    """Its cache has a page for each of the pool's, and follows a sequence's own page table. It is
    filled only when the sequence drafts, so one that does not costs nothing.

    It draws with the sequence's own noise, which makes the two models agree far more often.
    """

    def __init__(
        self,
        target: Model,
        groups: tuple[AnyCacheSpec, ...],
        speculation: Speculation,
        options: EngineOptions,
        device: torch.device,
    ) -> None:
        own = replace(
            options.model,
            model=speculation.model or "",
            revision=speculation.revision,
            quantization=speculation.quantization,
            max_model_len=target.max_length,
            load_format="dummy" if options.model.load_format == "dummy" else "auto",
            runner="generate",
            hf_overrides=None,
            rope_scaling=None,
        )
        repository = Repository(own)
        try:
            config = read_config(repository)
            model = build_model(config, own)
        except LoadError as error:
            raise LoadError(f"the draft model {repository}: {error}") from None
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
        dtype = resolve_dtype(config, own.dtype)
        self.instance = ModelInstance(model, (_FULL,), repository, options, dtype, device)

    def connect(self, limits: Limits, table: SequenceTable) -> None:
        self._table = own = copy(table)
        own.page_tables = table.page_tables[self._group : self._group + 1]
        own.shared = np.zeros_like(table.shared)  # The model may have filled those pages alone.
        self._budget = limits.max_step_tokens
        self._computed: dict[int, int] = {}
        self._hooks = RotaryHook.of(self.instance.model, limits, own)
        self.instance.connect(msgspec.structs.replace(limits, groups=(_FULL,)), own)

    def before_forward(self, plan: StepPlan, padded: int) -> dict[int, str]:
        computed = self._computed
        computed |= {admission.seq_index: 0 for admission in plan.admissions}
        for seq_index, start in zip(plan.seq_indices, plan.starts, strict=True):
            computed[seq_index] = min(computed[seq_index], start)
        drafting = [
            (plan.seq_indices[i], plan.starts[i] + plan.counts[i] - count, count)
            for i, count in zip(plan.sampled, plan.drafts, strict=True)
            if count
        ]
        for ahead in range(max(plan.drafts, default=0)):
            known = {
                seq_index: length + ahead for seq_index, length, count in drafting if ahead < count
            }
            while known:
                self._step(known)
        return {}

    def _step(self, known: dict[int, int]) -> None:
        """Compute what the budget allows. Those that catch up draw a token and leave `known`."""
        plan, budget = StepPlan(), self._budget
        for seq_index, length in known.items():
            if count := min(length - self._computed[seq_index], budget):
                plan.seq_indices.append(seq_index)
                plan.starts.append(self._computed[seq_index])
                plan.counts.append(count)
                self._computed[seq_index] += count
                budget -= count
        for hook in self._hooks:
            hook.before_forward(plan, self.instance.padded(plan))
        hidden = self.instance.run(plan)
        ends = dict(zip(plan.seq_indices, accumulate(plan.counts), strict=True))
        if done := [
            seq_index
            for seq_index in plan.seq_indices
            if self._computed[seq_index] == known[seq_index]
        ]:
            rows = upload([ends[seq_index] - 1 for seq_index in done], self._device)
            batch = SamplingBatch(self._table, done).aim(
                [known.pop(seq_index) for seq_index in done]
            )
            batch.sample(self.instance.model.logits(hidden.index_select(0, rows)))
