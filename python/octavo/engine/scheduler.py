"""Continuous batching by one rule, with no prefill or decode phases.

Each step grants each sequence `min(known - computed, budget left)` tokens, running ones first.
Chunked prefill is the budget running out. A prefix hit starts `computed` above zero. Preemption
frees the youngest sequence's pages and puts it back at the head of the queue. An indivisible
prompt waits at the head of the queue for a step with room for all of it.
"""

from collections import OrderedDict
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from octavo.core.messages import Delta, Request
from octavo.core.step import Admission, Limits, Masks, StepPlan, StepResult
from octavo.engine.cache import CacheManager
from octavo.engine.grammars import Constraint, Grammar
from octavo.engine.sequence import Residence, Sequence


class Grant(NamedTuple):
    sequence: Sequence
    residence: Residence
    end: int


@dataclass
class Step:
    """A plan for the runner, and the grants behind it, kept until its result is committed."""

    budget: int
    plan: StepPlan = field(default_factory=StepPlan)
    grants: list[Grant] = field(default_factory=list)

    def constrained(self) -> list[tuple[int, Grant, Constraint]]:
        """The grants that draw a token under a grammar, each with its row of the logits."""
        drawing = enumerate(self.grants[i] for i in self.plan.sampled)
        return [(row, g, g.sequence.constraint) for row, g in drawing if g.sequence.constraint]


class Scheduler:
    def __init__(self, limits: Limits, prefix_caching: bool) -> None:
        self._limits = limits
        self._free_slots = list(reversed(range(limits.max_sequences)))
        self.requests: dict[str, dict[int, Sequence]] = {}
        self.cache = CacheManager(limits, prefix_caching)
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[Sequence, Residence] = {}  # Oldest first.
        self.preemptions = 0

    def add(self, request: Request, grammar: Future[Grammar] | None = None) -> None:
        family = object()
        samples = [
            Sequence(
                request,
                index,
                family,
                list(request.prompt),
                Constraint(grammar) if grammar else None,
            )
            for index in range(len(request.seeds))
        ]
        self.requests[request.id] = dict(enumerate(samples))
        self.waiting.update(dict.fromkeys(samples))

    def abort(self, request_id: str, index: int | None = None) -> None:
        samples = self.requests.get(request_id, {})
        for each in list(samples) if index is None else [index]:
            if each in samples:
                self._finish(samples[each])

    def plan(self) -> Step | None:
        """The next step, planned as if every step in flight will succeed."""
        step = Step(self._limits.max_step_tokens)
        if self._continue_running(step):
            self._admit_waiting(step)
        return step if step.grants else None

    def masks(self, step: Step) -> Masks:
        """What its sequences' grammars allow. Every step before it must have been committed."""
        return {
            row: constraint.mask()
            for row, grant, constraint in step.constrained()
            if self.running.get(grant.sequence) is grant.residence
        }

    def commit(self, step: Step, result: StepResult) -> list[Delta]:
        deltas = []
        for i, (sequence, residence, end) in enumerate(step.grants):
            if self.running.get(sequence) is not residence:
                continue  # Finished, aborted or preempted since. A lost token is drawn again.
            if i in result.errors:
                delta = Delta(*sequence.key, finish_reason="error", error=result.errors[i])
            else:
                sequence.prompt_scores += result.prompt_scores.get(i, ())
                self.cache.commit(sequence, residence, end)
                if end < len(sequence.tokens):
                    continue
                residence.unseen -= i in result.tokens
                delta = sequence.advance(result.tokens.get(i), result.scores.get(i))
                delta.pooled = result.embeddings.get(i)
            deltas.append(delta)
            if delta.finish_reason:
                self._finish(sequence)
        return deltas

    def _continue_running(self, step: Step) -> bool:
        """Grant tokens to the running sequences. False if pages ran short."""
        preemptions = self.preemptions
        for sequence, residence in list(self.running.items()):
            if sequence not in self.running:
                break
            while not self._grant(step, sequence, residence):
                youngest = next(reversed(self.running))
                if youngest is sequence:
                    return False
                self._preempt(youngest)
        return self.preemptions == preemptions

    def _admit_waiting(self, step: Step) -> None:
        """Start sequences in order of arrival.

        One that waits for a prefix keeps its place and a slot, so that those behind it can pass,
        and a step never looks further into the queue than there are slots.
        """
        admitted = []
        ready = (sequence for sequence in self.waiting if sequence.ready)
        for _, sequence in zip(range(len(self._free_slots)), ready, strict=False):
            request = sequence.request
            if step.budget < (len(request.prompt) if request.indivisible else 1):
                break
            hit = self.cache.find_hit(sequence)
            if hit is None:
                continue
            if not self.cache.has_room(sequence, hit):
                break
            admitted.append(sequence)
            if not self._grant(step, sequence, self._admit(step, sequence, hit)):
                break
        for sequence in admitted:
            del self.waiting[sequence]

    def _admit(self, step: Step, sequence: Sequence, hit: int) -> Residence:
        request = sequence.request
        residence = self.running[sequence] = self.cache.admit(sequence, hit, self._free_slots.pop())
        if sequence.cached_tokens is None:
            sequence.cached_tokens = residence.computed
        admission = Admission(
            slot=residence.slot,
            tokens=list(sequence.tokens),
            prompt_length=len(request.prompt),
            shared=hit * self._limits.page_size,
            score_from=sequence.score_from,
            sampling=request.sampling,
            seed=request.seeds[sequence.index],
        )
        step.plan.admissions.append(admission)
        step.plan.new_pages += residence.table_entries(0)
        return residence

    def _grant(self, step: Step, sequence: Sequence, residence: Residence) -> bool:
        """Add what the sequence can compute to the step. False if it lacks the pages."""
        max_tokens, plan = sequence.request.max_tokens, step.plan
        if max_tokens and sequence.generated + residence.unseen == max_tokens:
            return True
        known = len(sequence.tokens) + residence.unseen
        start, columns = residence.computed, residence.columns
        end = min(known, start + step.budget)
        if end == start:
            return True
        if not self.cache.grow(residence, end):
            return False
        if residence.columns > columns:
            plan.new_pages += residence.table_entries(columns)
        if max_tokens and end == known:
            plan.sampled.append(len(plan.slots))
            residence.unseen += 1
        plan.slots.append(residence.slot)
        plan.starts.append(start)
        plan.counts.append(end - start)
        step.grants.append(Grant(sequence, residence, end))
        step.budget -= end - start
        residence.computed = end
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self._evict(sequence)
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)
        self.preemptions += 1

    def _finish(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._evict(sequence)
        else:
            del self.waiting[sequence]
        samples = self.requests[sequence.request.id]
        del samples[sequence.index]
        if not samples:
            del self.requests[sequence.request.id]

    def _evict(self, sequence: Sequence) -> None:
        residence = self.running.pop(sequence)
        self.cache.release(sequence, residence)
        self._free_slots.append(residence.slot)
