"""The scheduler's simulation, with the prefix cache reset at random moments."""

import random

import pytest

from octavo.core.messages import ResetPrefixCache
from octavo.core.speculation import Speculation
from octavo.engine.engine import Engine
from tests.engine.test_scheduler import simulate


@pytest.mark.parametrize(
    "limits",
    [{}, {"stages": 3}, {"cross_groups": 1, "max_source_length": 7}, {"state_slots": 12}],
    ids=str,
)
def test_a_reset_leaves_nothing_cached_and_changes_no_answer(limits, monkeypatch):
    rng, step, preempted = random.Random(0), Engine.step, []

    def reset_and_step(engine):
        if rng.random() > 0.03:
            return step(engine)
        deltas, scheduler = engine.drain(), engine.scheduler
        preempted.extend(scheduler.running)
        assert engine.control(ResetPrefixCache(preempt=True))
        prefixes = [prefix for sequence in scheduler.waiting for prefix in sequence.prefixes]
        assert not any(prefix.pages or prefix.states or prefix.logprobs for prefix in prefixes)
        return deltas + step(engine)

    monkeypatch.setattr(Engine, "step", reset_and_step)
    ngrams = Speculation(method="ngram", num_speculative_tokens=3, prompt_lookup_min=1)
    for seed in range(12):
        simulate(seed, True, speculation=ngrams if seed % 2 else None, **limits)
    assert len(preempted) > 50
