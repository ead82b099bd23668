"""Drafting against not drafting, on simulated machines whose clock is the sum of their steps."""

import random
from dataclasses import dataclass, replace

import pytest

from octavo.core.speculation import Speculation
from octavo.core.step import Limits, StepResult
from octavo.engine.engine import Engine
from octavo.engine.features.draft_costs import DraftCosts, Prices
from tests.engine.test_scheduler import request, run

NGRAM, MODEL = Speculation(method="ngram"), Speculation(model="draft")


@dataclass
class Machine:
    """An executor with no model. Times are in passes over the main model's weights."""

    row: float = 0.05
    """The time for each token of a pass."""
    draft_model: float = 0.1
    """The draft model's time, as a share of the main model's. By its size, that would be 0.1."""
    right: float = 0.9
    """The chance that a draft is right."""
    steps_in_flight: int = 1
    stages: int = 1
    batch_invariant: bool = True
    now: float = 0.0

    def start(self, speculation):
        self._by_model = speculation is MODEL
        sizes = {"max_length": 9999, "max_sequences": 64, "max_step_tokens": 512, "pages": 9999}
        more = {"draft_cost": 0.1 * self._by_model, "stages": self.stages}
        more["batch_invariant"] = self.batch_invariant
        self.limits = Limits(vocab_size=99, page_size=16, **sizes, **more)
        self._noise, self._tokens, self._seen = random.Random(0), {}, {}
        self.engine = Engine(self, False, None, speculation, lambda: self.now)
        return self

    def time(self, requests=1, at_once=1, prompt=20, answer=200):
        before = self.now
        for _ in range(requests):
            prompts = ([i % 7 for i in range(prompt)] for _ in range(at_once))
            run(self.engine, *(request(i, each, answer) for i, each in enumerate(prompts)))
        return self.now - before

    def forward(self, plan):
        for admission in plan.admissions:
            self._tokens[admission.seq_index] = list(admission.tokens)
            self._seen[admission.seq_index] = 0
        new = plan.new_tokens
        for index, position, token in zip(new[::3], new[1::3], new[2::3], strict=True):
            self._tokens[index][position:] = [token]
        self._result, draft_rows = StepResult(), 0
        for i, drafts in zip(plan.sampled, plan.drafts, strict=True):
            index, known = plan.seq_indices[i], plan.starts[i] + plan.counts[i] - drafts
            self._result.tokens[i] = self._sample(self._tokens[index], known, drafts)
            if drafts:
                draft_rows += known + drafts - 1 - self._seen[index]
                self._seen[index] = known + min(len(self._result.tokens[i]), drafts) - 1
        self._seconds = 1 + self.row * sum(plan.counts)
        if self._by_model and draft_rows:
            self._seconds += self.draft_model * (max(plan.drafts) + self.row * draft_rows)

    def sample(self, masks):
        result, seconds = self._result, self._seconds

        def collect():
            interrupted = self._noise.random() < 0.02
            self.now += seconds * self._noise.uniform(0.95, 1.05) + interrupted
            return result

        return collect

    def _sample(self, tokens, known, drafts):
        """The text repeats itself after seven tokens, except where a draft is to be wrong."""
        drafted = tokens[known:]
        del tokens[known:]
        for ahead in range(drafts + 1):
            is_right = self._noise.random() < self.right
            tokens.append(len(tokens) % 7 if is_right else self._noise.randrange(7))
            if not (is_right if self._by_model else tokens[-1:] == drafted[ahead : ahead + 1]):
                break
        return tokens[known:]


def speed_up(machine, speculation, **workload):
    plain, drafting = (replace(machine).start(each) for each in (None, speculation))
    return plain.time(**workload) / drafting.time(**workload)


@pytest.mark.parametrize("at_once", [1, 4, 32])
@pytest.mark.parametrize(
    ("speculation", "machine"),
    [
        (NGRAM, Machine(right=0)),
        (NGRAM, Machine(row=5, right=0.8)),
        (NGRAM, Machine(row=5, right=0.8, steps_in_flight=2)),
        (NGRAM, Machine(row=5, right=0.8, steps_in_flight=2, stages=2)),
        (MODEL, Machine(right=0.05)),
        (MODEL, Machine(draft_model=1.5)),
        (MODEL, Machine(draft_model=0.6, right=0.6)),
        (MODEL, Machine(row=5)),
    ],
)
def test_drafts_that_do_not_pay_lose_next_to_nothing(speculation, machine, at_once):
    """The engine is new, so this includes the cost of finding out."""
    workload = {"requests": 5 if at_once < 32 else 2, "at_once": at_once}
    assert speed_up(machine, speculation, **workload) > 0.96


@pytest.mark.parametrize(
    ("speculation", "machine", "at_once"),
    [
        (NGRAM, Machine(right=1), 1),
        (NGRAM, Machine(right=1, row=0.002), 32),
        (MODEL, Machine(), 1),
        (MODEL, Machine(row=0.005), 32),
        (MODEL, Machine(steps_in_flight=2, row=0.03), 4),
    ],
)
def test_drafts_that_pay_keep_their_gain_in_any_batch(speculation, machine, at_once, monkeypatch):
    measuring = speed_up(machine, speculation, requests=3, at_once=at_once)
    monkeypatch.setattr(DraftCosts, "prices", lambda *_: Prices(0, 0, 0, 0))
    monkeypatch.setattr(DraftCosts, "most_drafts", lambda *_: 5)
    always_five = speed_up(machine, speculation, requests=3, at_once=at_once)
    assert measuring > 0.85 * always_five > 1.5


def test_a_draft_model_reads_no_long_prompt_for_a_short_answer():
    machine = Machine(draft_model=0.3)
    assert speed_up(machine, MODEL, requests=8, prompt=4000, answer=20) > 0.99
    assert speed_up(machine, MODEL, prompt=4000, answer=2000) > 1.3


@pytest.mark.parametrize(
    ("speculation", "bad"),
    [
        (NGRAM, {"right": 0}),
        (NGRAM, {"row": 5, "right": 0.8}),
        (MODEL, {"right": 0}),
        (MODEL, {"draft_model": 2}),
    ],
)
def test_drafting_stops_and_resumes_as_things_change(speculation, bad):
    good = {"row": 0.05, "draft_model": 0.1, "right": 0.97}
    plain, drafting = (Machine().start(each) for each in (None, speculation))

    def speed_up_once_settled(changes):
        for machine in plain, drafting:
            vars(machine).update(changes)
            machine.time(requests=6)
        return plain.time(requests=4) / drafting.time(requests=4)

    assert speed_up_once_settled(good) > 2
    assert speed_up_once_settled(bad) > 0.96
    assert speed_up_once_settled(good) > 2


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_the_clock_has_no_say_where_drafts_move_an_answers_last_bits(batch_invariant):
    machines = [Machine(row=row, batch_invariant=batch_invariant).start(MODEL) for row in (0.01, 5)]
    for machine in machines:
        machine.time()
    quick, slow = (machine.engine.stats().draft_tokens for machine in machines)
    assert quick > 100 and (quick != slow) == batch_invariant


def test_steps_overlap_while_nothing_is_drafted():
    machine = Machine(right=0, draft_model=2, steps_in_flight=2).start(MODEL)
    machine.time(requests=3)
    machine.engine.submit(request("a", [1], 100))
    overlapped = 0
    while machine.engine.busy:
        machine.engine.step()
        overlapped += any(state.pending for state in machine.engine.scheduler.running.values())
    assert overlapped > 90
