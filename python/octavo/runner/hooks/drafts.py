"""A draft model, which guesses the tokens that a step then checks."""

from copy import copy
from dataclasses import replace
from itertools import accumulate

import msgspec
import numpy as np
import torch

from octavo.core.options import EngineOptions
from octavo.core.speculation import Speculation
from octavo.core.step import CacheGroup, Limits, StepPlan
from octavo.models.config.hf import read_config, resolve_dtype
from octavo.models.model import Model
from octavo.models.registry import build_model
from octavo.runner.device import upload
from octavo.runner.hooks.base import Feed
from octavo.runner.hooks.rotary import RotaryFeed
from octavo.runner.model_instance import Hosted
from octavo.runner.sampling.sampler import Draws
from octavo.runner.sequence_table import Slots
from octavo.weights.repository import LoadError, Repository

_FULL = CacheGroup()


class DraftModel(Feed):
    """Its cache has a page for each of the pool's, and follows a sequence's own page table. It is
    filled only when the sequence drafts, so one that does not costs nothing.

    It draws with the sequence's own noise, which makes the two models agree far more often.
    """

    def __init__(
        self,
        target: Model,
        groups: tuple[CacheGroup, ...],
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
        self.hosted = Hosted(model, (_FULL,), repository, options, dtype, device)

    def connect(self, limits: Limits, slots: Slots) -> None:
        self._slots = own = copy(slots)
        own.page_tables = slots.page_tables[self._group : self._group + 1]
        own.shared = np.zeros_like(slots.shared)  # The model may have filled those pages alone.
        self._budget = limits.max_step_tokens
        self._computed: dict[int, int] = {}
        self._feeds = RotaryFeed.of(self.hosted.model, limits, own)
        self.hosted.connect(msgspec.structs.replace(limits, groups=(_FULL,)), own)

    def fill(self, plan: StepPlan, padded: int) -> dict[int, str]:
        computed = self._computed
        computed |= {admission.slot: 0 for admission in plan.admissions}
        for slot, start in zip(plan.slots, plan.starts, strict=True):
            computed[slot] = min(computed[slot], start)
        drafting = [
            (plan.slots[i], plan.starts[i] + plan.counts[i] - count, count)
            for i, count in zip(plan.sampled, plan.drafts, strict=True)
            if count
        ]
        for ahead in range(max(plan.drafts, default=0)):
            known = {slot: length + ahead for slot, length, count in drafting if ahead < count}
            while known:
                self._step(known)
        return {}

    def _step(self, known: dict[int, int]) -> None:
        """Compute what the budget allows. Those that catch up draw a token and leave `known`."""
        plan, budget = StepPlan(), self._budget
        for slot, length in known.items():
            if count := min(length - self._computed[slot], budget):
                plan.slots.append(slot)
                plan.starts.append(self._computed[slot])
                plan.counts.append(count)
                self._computed[slot] += count
                budget -= count
        for feed in self._feeds:
            feed.fill(plan, self.hosted.padded(plan))
        hidden = self.hosted.run(plan)
        ends = dict(zip(plan.slots, accumulate(plan.counts), strict=True))
        if done := [slot for slot in plan.slots if self._computed[slot] == known[slot]]:
            rows = upload([ends[slot] - 1 for slot in done], self._device)
            draws = Draws(self._slots, done).aim([known.pop(slot) for slot in done])
            draws.draw(self.hosted.model.logits(hidden.index_select(0, rows)))
