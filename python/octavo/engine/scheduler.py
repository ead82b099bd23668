"""Continuous batching by one rule, with no prefill or decode phases.

Each step gives each sequence `min(known + drafts - computed, budget left)` tokens, running ones
first. Chunked prefill is the budget running out. A prefix hit starts `computed` above zero, and a
rejected draft lowers it. Preemption frees the youngest sequence's pages and puts it back at the
head of the queue. A prompt that cannot be chunked waits there for a step with room for all of it.
Requests with priorities change only that order: see `priority`.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future
from itertools import count, islice

from octavo.core.messages import Delta, Request
from octavo.core.step import Admission, Limits, StepResult
from octavo.engine.batch import ScheduledBatch, ScheduledSeq
from octavo.engine.cache.hybrid import HybridCacheManager
from octavo.engine.cache.landmarks import LandmarkCacheManager
from octavo.engine.cache.manager import CacheManager
from octavo.engine.features.drafts import Drafter
from octavo.engine.features.lora_slots import LoraSlots
from octavo.engine.grammars import Constraint, Grammar, PatientConstraint
from octavo.engine.priority import WaitingQueue, start_running
from octavo.engine.sequence import RunningState, Sequence


class Scheduler:
    """The queue of waiting sequences and the set of running ones. `plan` chooses the work of a
    step, and `commit` applies its result.
    """

    def __init__(self, limits: Limits, prefix_caching: bool, drafter: Drafter | None) -> None:
        self._limits = limits
        self._drafter = drafter
        self.vocab_size = limits.vocab_size
        self._free_indices = list(reversed(range(limits.max_sequences)))
        self._adapters = LoraSlots(limits.lora_slots, patience=limits.max_sequences)
        self._arrivals = count()
        self.requests: dict[str, dict[int, Sequence]] = {}
        paged = LandmarkCacheManager if limits.has_landmarks else CacheManager
        manager = HybridCacheManager if limits.state_slots else paged
        self.cache = manager(limits, prefix_caching)
        self.waiting = WaitingQueue()
        self.running: dict[Sequence, RunningState] = {}  # By priority, then oldest first.
        self.preemptions = 0
        self.delays: Callable[[Sequence, int], bool] = lambda sequence, hit: False
        """Whether a sequence that could start with this hit should wait for a longer one."""

    def add(self, request: Request, grammar: Future[Grammar] | None = None) -> list[Sequence]:
        """Queue a sequence for each sample of the request that has not ended."""
        family, arrival = object(), next(self._arrivals)
        constraint = PatientConstraint if self._limits.lockstep else Constraint
        samples = [
            Sequence(
                request,
                index,
                family,
                arrival,
                request.prompt + generated,
                len(request.prompt),
                constraint(grammar, generated) if grammar else None,
            )
            for index, generated in enumerate(request.progress or [[]] * len(request.seeds))
            if generated is not None
        ]
        for sequence in samples:
            if self._room(sequence) < 0:
                sequence.enter_regime()
            self.waiting.add(sequence)
        self.requests[request.id] = {sequence.index: sequence for sequence in samples}
        return samples

    def resume(self, sequences: list[Sequence]) -> None:
        """Put work that has begun at the head of the queue."""
        for sequence in reversed(sequences):
            if self._room(sequence) < 0:
                sequence.enter_regime()
            self.requests.setdefault(sequence.request.id, {})[sequence.index] = sequence
            self.waiting.add(sequence, first=True)

    def preempt(self, sequence: Sequence) -> None:
        self._evict(sequence)
        self.resume([sequence])
        self.preemptions += 1

    def abort(self, request_id: str, index: int | None = None) -> None:
        samples = self.requests.get(request_id, {})
        for each in list(samples) if index is None else [index]:
            if each in samples:
                self._finish(samples[each])

    def plan(self) -> ScheduledBatch | None:
        """The next step, planned as if every step in flight will succeed."""
        stages, running = self._limits.stages, len(self.running)
        # Each stage of a pipeline should have a step to work on, so the sequences are divided.
        max_running = -(-running // stages)
        drafting = self._drafter is not None and self._drafter.choose(self.running, self.cache)
        step = ScheduledBatch(
            self._limits.max_step_tokens, max_running, lockstep=stages > 1 or drafting
        )
        if self._continue_running(step):
            self._admit_waiting(step)
        self.cache.complete(step, self.waiting)
        if self._drafter:
            step.started = self._drafter.start(step.plan)
        return step if step.seqs else None

    def commit(self, step: ScheduledBatch, result: StepResult) -> list[Delta]:
        """Apply the result of the oldest step in flight, and return what each sequence gained."""
        deltas = []
        for i, (sequence, state, end, _) in enumerate(step.seqs):
            if self.running.get(sequence) is not state:
                continue  # Finished, aborted or preempted since. A lost token is sampled again.
            if i in result.errors:
                delta = Delta(*sequence.key, finish_reason="error", error=result.errors[i])
            elif i in result.tokens and sequence.constraint and not sequence.constraint.ready:
                self.preempt(sequence)  # To take the token, it would wait for another's mask.
                continue
            else:
                sequence.prompt_logprobs += result.prompt_logprobs.get(i, ())
                if end < len(sequence.tokens):
                    self.cache.commit(sequence, state, end)
                    continue
                state.pending -= i in result.tokens
                delta = sequence.advance(result.tokens.get(i, []), result.logprobs.get(i, []))
                delta.pooled = result.embeddings.get(i)
                if self._drafter and state.drafts:
                    self.cache.rewind(state, end + delta.accepted_drafts)
                    self._drafter.record(sequence, state, delta.accepted_drafts)
                self.cache.commit(sequence, state, end + delta.accepted_drafts)
            deltas.append(delta)
            if delta.finish_reason:
                self._finish(sequence)
            elif self._room(sequence) < 0:
                self._evict(sequence)
                self.resume([sequence])
        for sequence, *_ in step.seqs:  # Only now, or the others could not have advanced.
            if sequence.constraint and sequence.constraint.slow and sequence in self.running:
                sequence.constraint.masks([])
        if self._drafter and step.started:
            self._drafter.finish(step.started)
        return deltas

    def _room(self, sequence: Sequence) -> int:
        """How many more tokens the sequence's regime takes. Beyond that, all are computed again."""
        return self._limits.rotary.room(sequence.rotary_length, len(sequence.tokens))

    def _continue_running(self, step: ScheduledBatch) -> bool:
        """Schedule the running sequences. False if pages ran short."""
        preemptions = self.preemptions
        for sequence, state in list(self.running.items()):
            if sequence not in self.running or len(step.seqs) == step.max_running:
                break
            while not self._schedule(step, sequence, state):
                youngest = next(reversed(self.running))
                if youngest is sequence:
                    return False
                self.preempt(youngest)
        return self.preemptions == preemptions

    def _admit_waiting(self, step: ScheduledBatch) -> None:
        """Start sequences in the queue's order.

        One that waits for a prefix or an adapter keeps its place and reserves a row, so those
        behind it can pass, and a step never looks further into the queue than there are free rows.
        """
        admitted = []
        ready = filter(step.can_take, self.waiting)
        for sequence in self._adapters.admissible(islice(ready, len(self._free_indices))):
            request = sequence.request
            if step.budget < (len(request.prompt) if request.no_chunking else 1):
                break
            hit = self.cache.find_hit(sequence)
            if hit is None:
                continue
            if not (self._can_begin(sequence, hit, step) and self.cache.has_room(sequence, hit)):
                break
            if self.delays(sequence, hit):
                continue
            admitted.append(sequence)
            if not self._schedule(step, sequence, self._admit(step, sequence, hit)):
                break
            if source := step.plan.admissions[-1].source:
                step.budget = max(step.budget - source.length, 0)
        for sequence in admitted:
            self.waiting.remove(sequence)

    def _can_begin(self, sequence: Sequence, hit: int, step: ScheduledBatch) -> bool:
        """Whether the step has room for a first chunk, which may recompute a hit's last token."""
        starts = hit * self._limits.page_size - 1, hit * self._limits.page_size
        return all(sequence.chunk_end(start, start + step.budget) > start for start in starts)

    def _admit(self, step: ScheduledBatch, sequence: Sequence, hit: int) -> RunningState:
        request, plan = sequence.request, step.plan
        state = self.cache.admit(sequence, hit, self._free_indices.pop())
        start_running(self.running, sequence, state)
        source = self.cache.encoder.admit(sequence, state, plan)
        self.cache.fork(sequence, state, plan)
        if sequence.cached_tokens is None:
            sequence.cached_tokens, sequence.started = state.computed, time.monotonic()
        admission = Admission(
            seq_index=state.seq_index,
            tokens=list(sequence.tokens),
            prompt_length=len(request.prompt),
            rotary_length=sequence.rotary_length,
            shared=hit * self._limits.page_size,
            logprobs_from=sequence.logprobs_from,
            sampling=request.sampling,
            seed=request.seeds[sequence.index],
            token_types=request.token_types,
            adapter=request.adapter,
            lora_index=self._adapters.acquire(request.adapter),
            media=tuple(m for m in request.media if m.positions[-1] >= state.computed),
            grids=tuple((m.positions[0], *m.grid) for m in request.media if m.grid),
            source_length=request.source.length if request.source else 0,
            source=source,
        )
        plan.admissions.append(admission)
        plan.new_pages += state.table_entries(0)
        return state

    def _schedule(self, step: ScheduledBatch, sequence: Sequence, state: RunningState) -> bool:
        """Add what the sequence can compute to the step. False if it lacks the pages."""
        max_tokens, plan = sequence.request.max_tokens, step.plan
        if max_tokens and sequence.generated + state.pending == max_tokens:
            return True
        # How far it can run ahead of its committed tokens, by steps in flight or by drafts.
        room = 0 if sequence.constraint and sequence.constraint.slow else self._room(sequence)
        if not step.can_take(sequence) or state.pending > room:
            return True
        if state.pending and (step.lockstep or state.drafts):
            return True
        known = len(sequence.tokens) + state.pending
        start, columns = state.computed, state.columns
        end = sequence.chunk_end(start, min(known, start + step.budget))
        if end == start:
            return True
        if not self.cache.grow(state, end):
            return False
        drafts: list[int] = []
        if max_tokens and end == known:
            if step.lockstep and sequence.generated:
                if self._drafter:
                    spare = min(step.budget - (end - start), room)
                    drafts = self._drafter.draft(sequence, state, self.cache, spare)
                for position, token in enumerate([sequence.tokens[-1], *drafts], known - 1):
                    plan.new_tokens += state.seq_index, position, token
            plan.sampled.append(len(plan.seq_indices))
            plan.drafts.append(state.drafts)
            state.pending += 1
        if state.columns > columns:
            plan.new_pages += state.table_entries(columns)
        state.computed, state.fresh = end + state.drafts, False
        plan.seq_indices.append(state.seq_index)
        plan.starts.append(start)
        plan.counts.append(state.computed - start)
        step.seqs.append(ScheduledSeq(sequence, state, end, drafts))
        step.budget -= state.computed - start
        step.parsing += sequence.constraint.cost if sequence.constraint else 0
        return True

    def _finish(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._evict(sequence)
        else:
            self.waiting.remove(sequence)
        if sequence.constraint:
            sequence.constraint.abandon()
        if self._drafter:
            self._drafter.forget(sequence)
        samples = self.requests[sequence.request.id]
        del samples[sequence.index]
        if not samples:
            del self.requests[sequence.request.id]

    def _evict(self, sequence: Sequence) -> None:
        state = self.running.pop(sequence)
        self.cache.release(sequence, state)
        self._adapters.release(sequence.request.adapter)
        self._free_indices.append(state.seq_index)
