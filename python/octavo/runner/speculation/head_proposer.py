"""Drafting with a head, from the hidden states of the model itself."""

from copy import copy
from dataclasses import replace
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

import msgspec
import torch
from torch import Tensor

from octavo.core.cache_spec import AnyCacheSpec, FullCache
from octavo.core.options import EngineOptions
from octavo.core.step import Limits, StepPlan
from octavo.layers.base import Batch, CachingLayer, Layer
from octavo.models.draft_heads.base import DraftHead
from octavo.ops.runtime.memory import lazy_zeros
from octavo.runner.device import upload
from octavo.runner.hooks.base import StepHook
from octavo.runner.hooks.media import MediaHook
from octavo.runner.hooks.rotary import RotaryHook
from octavo.runner.model_instance import ModelInstance
from octavo.runner.sampling.sampler import SamplingBatch
from octavo.runner.sequence_table import SequenceTable
from octavo.weights.repository import LoadError, Repository


class _Drafting(NamedTuple):
    """A sequence that is to get drafts."""

    seq_index: int
    cached: int
    """How many tokens the model has cached. One more is known, and the drafts follow that."""
    drafts: int


class HeadProposer:
    """A `Proposer` that is a `DraftHead`. Its cache lies in the same pages as the model's.

    It computes every token that the model does, as soon as the next one is sampled. So a page
    that is shared or offloaded has the head's entries too, and the last of those depends on one
    token beyond the page. An entry that was made of a draft, or of a token sampled after a rejected
    one, lies past the verified tokens, and is written again before its page is full.
    """

    slots_per_sequence = 0

    def __init__(
        self,
        head: DraftHead,
        groups: tuple[AnyCacheSpec, ...],
        repository: Repository,
        options: EngineOptions,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        kinds = {
            layer.cache_spec.kind for layer in head.layers() if isinstance(layer, CachingLayer)
        }
        if FullCache() not in groups and not kinds <= set(groups):
            raise LoadError(
                "a draft head needs pages that every layer's sliding window frees; set "
                'max_model_len to the window, or use {"method": "ngram"}'
            )
        assert options.drafting.speculation
        self._head, self._device = head, device
        self._depth = options.drafting.speculation.num_speculative_tokens
        self.instance = ModelInstance(head, groups, repository, options, dtype, device)
        self.shares_pages = head.has_cache
        borrowed = head.borrowed.head.modules() if head.borrows_head else ()
        self._read_bytes = self.instance.weight_bytes + sum(
            layer.weight_bytes(dtype, device, head.quantization)
            for layer in borrowed
            if isinstance(layer, Layer)
        )

    def described(self, limits: Limits, weight_bytes: int) -> Limits:
        return msgspec.structs.replace(
            limits,
            draft_cost=self._read_bytes / weight_bytes,
            drafter_lags=False,
            lookahead=int(self._head.has_cache),
        )

    def connect(self, limits: Limits, table: SequenceTable, hooks: list[StepHook]) -> None:
        head, sequences, device = self._head, limits.max_sequences, self._device
        dtype = self.instance.activation_dtype
        head.taps.allocate(limits.max_step_tokens, dtype, device)
        self._table, ahead = table, copy(table)
        ahead.tokens = table.next_tokens
        limits = msgspec.structs.replace(limits, longest_span=0)
        self.instance.connect(limits, ahead)
        self._draft_pass = self.instance.add_pass(limits, ahead, self._advance)
        self._rotary = RotaryHook.of(head, limits, table)
        media = (hook for hook in hooks if isinstance(hook, MediaHook))
        self._media = [hook.filling(head.splice) for hook in media if head.splice]
        # The states after each sequence's last tokens: which one counts is not known yet.
        self._kept = lazy_zeros((sequences * (self._depth + 1), head.state_width), dtype, device)
        self._first_kept = [0] * sequences
        self._states = lazy_zeros((limits.max_step_tokens, head.state_width), dtype, device)
        self._cached = torch.zeros(limits.max_step_tokens, dtype=torch.int32, device=device)
        self._sampling: SamplingBatch | None = None

    def observe(self, plan: StepPlan, hidden: Tensor) -> None:
        own = StepPlan(plan.seq_indices, plan.starts, plan.counts)
        padded = self.instance.padded(own)
        for hook in self._rotary:
            hook.before_forward(own, padded)
        for media in self._media:
            starts = [start + 1 for start in plan.starts]
            media.before_forward(msgspec.structs.replace(plan, starts=starts), padded)
        self._keep(plan, self.instance.run(own))

    def propose(self, plan: StepPlan) -> None:
        drafting = [
            _Drafting(plan.seq_indices[i], plan.starts[i] + plan.counts[i] - count - 1, count)
            for i, count in zip(plan.sampled, plan.drafts, strict=True)
            if count
        ]
        if not drafting:
            return
        drafting.sort(key=attrgetter("drafts"), reverse=True)  # Those that go on stay in front.
        states = self._last_verified(drafting)
        if not self._head.has_cache:
            self._cached[: len(drafting)] = upload([d.cached for d in drafting], self._device)
        for depth in range(drafting[0].drafts):
            drafting = [each for each in drafting if each.drafts > depth]
            # A head with a cache has taken in the newest token already. Another does so now.
            if depth or not self._head.has_cache:
                states = self._take_in(drafting, depth, states[: len(drafting)])
            self._sample(drafting, depth, self._head.logits(states))

    def _keep(self, plan: StepPlan, states: Tensor) -> None:
        """Keep each sequence's last state and those of its drafts. It may sit the next step out."""
        drafts = dict(zip(plan.sampled, plan.drafts, strict=True))
        rows: list[int] = []
        places: list[int] = []
        for i, end in enumerate(accumulate(plan.counts)):
            seq_index, count = plan.seq_indices[i], 1 + drafts.get(i, 0)
            self._first_kept[seq_index] = plan.starts[i] + plan.counts[i] - count
            rows += range(end - count, end)
            places += range(first := seq_index * (self._depth + 1), first + count)
        if len(rows) < len(states):
            states = states.index_select(0, upload(rows, self._device))
        self._kept.index_copy_(0, upload(places, self._device, "int64"), states)

    def _last_verified(self, drafting: list[_Drafting]) -> Tensor:
        places = [
            seq_index * (self._depth + 1) + cached - 1 - self._first_kept[seq_index]
            for seq_index, cached, _ in drafting
        ]
        return self._kept.index_select(0, upload(places, self._device))

    def _take_in(self, drafting: list[_Drafting], depth: int, states: Tensor) -> Tensor:
        """The states after each sequence's newest token, or after its draft number `depth`."""
        starts = [each.cached + depth - 1 for each in drafting]
        plan = StepPlan([each.seq_index for each in drafting], starts, [1] * len(drafting))
        padded = self._draft_pass.padded(plan)
        self._states[: len(states)] = states
        if not self._head.has_cache:
            self._cached[len(states) : padded] = 0
        for hook in self._rotary:
            hook.before_forward(plan, padded)
        return self._draft_pass.run(plan)

    def _advance(self, batch: Batch) -> Tensor:
        head, tokens = self._head, len(batch.token_ids)
        if not head.has_cache:  # Every draft stands right after the model's cached tokens.
            lengths = self._cached[: len(batch.lengths)]
            batch = replace(batch, positions=self._cached[:tokens], lengths=lengths, chunks=())
        return head.advance(self._states[:tokens], head.embed(batch.token_ids), batch)

    def _sample(self, drafting: list[_Drafting], depth: int, logits: Tensor) -> None:
        """Sample with each sequence's own noise, so that head and model agree far more often."""
        seq_indices = [each.seq_index for each in drafting]
        if not (self._sampling and self._sampling.serves(self._table, seq_indices)):
            self._sampling = SamplingBatch(self._table, seq_indices)
        self._sampling.at([each.cached + 1 + depth for each in drafting]).sample(logits)
