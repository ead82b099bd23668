"""A grammar whose masks take long delays only its own sequences, and changes no answer."""

import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import count
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from octavo.core.speculation import Speculation
from octavo.core.step import Limits
from octavo.engine import grammars, masks
from octavo.engine.engine import Engine
from tests.engine.simulation import VOCABULARY, SimulatedExecutor, expected_tokens
from tests.engine.test_scheduler import request, run


@dataclass
class Counting:
    """A matcher whose masks are the number of tokens that it has seen."""

    before_mask: object
    lock: object
    """Shared by a grammar's matchers, as llguidance's lexer is."""
    seen: int = 0

    def mask(self):
        with self.lock:
            self.before_mask(self.seen)
        return bytes([self.seen])

    def advance(self, token):
        assert not self.lock.locked(), "the engine would wait for another sample's mask"
        self.seen += 1
        return False

    def copy(self):
        return Counting(self.before_mask, self.lock, self.seen)


class Checking(SimulatedExecutor):
    """An executor that spoils a token sampled without its mask, if prompt logprobs are asked."""

    def sample(self, masks):
        result, plan, row = super().sample(masks)(), self._plan, 0
        for i, drafts in zip(plan.sampled, plan.drafts, strict=True):
            admission = self._admissions[plan.seq_indices[i]]
            generated = plan.starts[i] + plan.counts[i] - drafts - admission.prompt_length
            for j in range(len(result.tokens[i]) if admission.sampling.prompt_logprobs == 0 else 0):
                if masks.get(row + j) != bytes([generated + j]):
                    result.tokens[i][j] = -1
            row += 1 + drafts
        return lambda: result


def make_engine(steps_in_flight=1, speculation=None, **hooks):
    compiled = {name: Future() for name in hooks}
    for name, hook in hooks.items():
        compiled[name].set_result(SimpleNamespace(start=partial(Counting, hook, threading.Lock())))
    sizes = {"max_length": 99, "max_sequences": 16, "max_step_tokens": 64, "pages": 200}
    limits = Limits(vocab_size=VOCABULARY, page_size=4, cheap_rows=64, **sizes)
    compiler = SimpleNamespace(submit=compiled.get)
    executor = Checking(limits, steps_in_flight)
    return Engine(executor, True, compiler, speculation, clock=lambda: executor.steps)


def constrained(name, n=1):
    return replace(request(name, [1, 2, 3] * 3, 12, n, prompt_logprobs=0), grammar=name)


def tokens_of(deltas, name, index=0):
    return [t for d in deltas if (d.request_id, d.index) == (name, index) for t in d.tokens]


@pytest.mark.parametrize("stuck_at", [0, 5, 19])
@pytest.mark.parametrize("steps_in_flight", [1, 2])
@pytest.mark.parametrize("drafts", [False, True])
def test_others_finish_while_a_mask_is_stuck(monkeypatch, stuck_at, steps_in_flight, drafts):
    monkeypatch.setattr(masks, "PATIENCE_SECONDS", 0.02)
    monkeypatch.setattr(grammars, "SLOW_SECONDS", 0 if stuck_at > 8 else 1)
    gate, calls = threading.Event(), count()
    ngram = Speculation(method="ngram", num_speculative_tokens=3, prompt_lookup_min=1)
    engine = make_engine(
        steps_in_flight,
        ngram if drafts else None,
        slow=lambda _: next(calls) == stuck_at and gate.wait(20),
        quick=lambda seen: None,
    )
    requests = constrained("slow", n=8), constrained("quick"), request("plain", [4], 40)
    for each in requests:
        engine.submit(each)
    deltas = []
    while engine.scheduler.requests.keys() - {"slow"}:
        deltas += engine.step()
    assert len(tokens_of(deltas, "slow")) < 12
    gate.set()
    deltas += run(engine)
    for each in requests:
        for index in range(len(each.seeds)):
            assert tokens_of(deltas, each.id, index) == expected_tokens(each, index)
    assert engine.scheduler.cache.pool.available == engine.limits.pages


def test_a_mask_that_takes_too_long_fails_its_request(monkeypatch):
    def spin(seen):
        end = time.thread_time() + 0.06 * (seen == 2)
        while time.thread_time() < end:
            pass

    monkeypatch.setattr(grammars, "MOST_CPU_SECONDS", 0.05)
    deltas = run(make_engine(slow=spin), constrained("slow"))
    assert len(tokens_of(deltas, "slow")) == 2 and "less ambiguous" in deltas[-1].error
