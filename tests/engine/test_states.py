"""Recurrent states in the simulation, which checks every state that a step reads."""

import pytest

from octavo.core.messages import ResetPrefixCache
from octavo.core.speculation import Speculation
from octavo.core.step import RotaryRegimes
from tests.engine.test_scheduler import simulate

NGRAMS = Speculation(method="ngram", num_speculative_tokens=3, prompt_lookup_min=1)


def assert_no_slot_leaks(engine):
    assert engine.control(ResetPrefixCache())
    assert engine.scheduler.cache.slots.available == engine.limits.state_slots


@pytest.mark.parametrize(
    "limits", [{}, {"stages": 3, "lora_slots": 1}, {"embedding_size": 1}], ids=str
)
def test_every_step_starts_from_its_own_state_and_no_slot_leaks(limits):
    regimes = RotaryRegimes(), RotaryRegimes(), RotaryRegimes(20), RotaryRegimes(18, dynamic=True)
    stats, generates = [], "embedding_size" not in limits
    for seed in range(40):
        engine = simulate(
            seed,
            features=generates and seed % 3 > 0,
            speculation=NGRAMS if seed % 2 else None,
            state_slots=(2, 4, 7, 12, 60)[seed % 5],
            rotary=regimes[seed // 2 % 4 * generates],
            **limits,
        )
        assert_no_slot_leaks(engine)
        stats.append(engine.stats())
    if generates:
        assert sum(s.draft_tokens for s in stats) > sum(s.accepted_drafts for s in stats) > 50
        assert sum(s.preemptions for s in stats) > 5
