"""Recurrent states in the simulation, which checks every state that a step reads."""

import random

import pytest
from msgspec.structs import replace

from octavo.core.messages import Beams, ResetPrefixCache
from octavo.core.speculation import Speculation
from octavo.core.step import RotaryRegimes
from tests.engine.simulation import VOCABULARY, expected_tokens
from tests.engine.test_scheduler import make_engine, request, run, simulate

NGRAMS = Speculation(method="ngram", num_speculative_tokens=3, prompt_lookup_min=1)


def text(seed, length):
    """Tokens that share not even their first with those of the next seed."""
    return [seed % VOCABULARY, *random.Random(seed).choices(range(VOCABULARY), k=length - 1)]


def ask(engine, prompt, max_tokens=1, points=(), **sampling):
    """Run one request. Returns its hit and its answer."""
    asked = replace(request("a", prompt, max_tokens, **sampling), resume_points=points)
    deltas = run(engine, asked)
    return deltas[0].cached_tokens, [token for delta in deltas for token in delta.tokens]


def assert_no_slot_leaks(engine):
    assert engine.stats().slots_held == 0
    assert engine.control(ResetPrefixCache())
    assert engine.scheduler.cache.slots.available == engine.limits.state_slots


@pytest.mark.parametrize(
    "limits", [{}, {"stages": 3, "lora_slots": 1}, {"embedding_size": 1}], ids=str
)
def test_every_step_starts_from_its_own_state_and_no_slot_leaks(limits):
    regimes = RotaryRegimes(), RotaryRegimes(), RotaryRegimes(20), RotaryRegimes(18, dynamic=True)
    stats, generates = [], "embedding_size" not in limits
    for seed in range(30):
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
        assert sum(s.preemptions for s in stats) > 2


@pytest.mark.parametrize("speculation", [None, NGRAMS], ids=["plain", "drafts"])
@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_each_turn_of_a_chat_resumes_at_the_last_full_page(speculation, steps_in_flight):
    engine, history = make_engine(steps_in_flight, speculation=speculation, state_slots=8), []
    for turn in range(12):
        prompt = history + text(turn, 3 + turn)
        hit, answer = ask(engine, prompt, 9 + turn)
        assert hit == max(len(history) - 1, 0) // 4 * 4  # An answer's last token is not computed.
        history = prompt + answer


def test_a_turn_resumes_before_an_answer_that_was_rewritten_or_trimmed():
    engine, prompt = make_engine(state_slots=8), text(0, 22)
    _, answer = ask(engine, prompt, 19, points=(18,))  # It ends just after position 40.
    other = [(answer[-2] + 1) % VOCABULARY] * 9
    assert ask(engine, prompt + answer[:-2] + other)[0] == 36
    assert ask(engine, prompt + [(answer[0] + 1) % VOCABULARY] * 9)[0] == 20
    assert ask(engine, prompt[:19] + [(prompt[19] + 1) % VOCABULARY] * 9)[0] == 16


def test_a_long_prompt_and_a_long_answer_take_few_slots():
    engine = make_engine(state_slots=6, max_step_tokens=8)
    ask(engine, text(0, 10))
    ask(engine, text(1, 150), 150)
    assert ask(engine, text(0, 10))[0] == 8


def test_a_prefix_that_nothing_marks_gets_a_snapshot_where_the_second_request_leaves_it():
    engine, stem = make_engine(state_slots=20), text(0, 42)
    assert [ask(engine, stem + text(i, 20))[0] for i in range(4)] == [0, 0, 40, 40]


@pytest.mark.parametrize("scores", [None, 1])
@pytest.mark.parametrize("budget", [16, 200])
def test_requests_that_arrive_together_compute_their_prefix_once(scores, budget):
    engine, stem = make_engine(state_slots=20, max_step_tokens=budget), text(0, 120)
    run(engine, *(request(i, stem + text(i, 20), prompt_logprobs=scores) for i in range(4)))
    recomputed = 0 if scores is None else 3 * 4  # The page with the first own token's logits.
    assert engine.executor.computed == len(stem) + 4 * 20 + recomputed


@pytest.mark.parametrize("length", [41, 44])
@pytest.mark.parametrize("prefix_caching", [False, True])
def test_samples_share_their_prompt_and_start_together(length, prefix_caching):
    engine = make_engine(prefix_caching=prefix_caching, state_slots=12)
    engine.submit(request("a", text(0, length), 5, n=4))
    assert [len(engine.step()) for _ in range(2)] == [1, 4]
    assert engine.executor.computed == length + 1 + 3 * (length - 40)


def test_a_beam_computes_one_token_a_round():
    engine = make_engine(prefix_caching=False, state_slots=12)
    run(engine, replace(request("a", [1] * 9, 20, logprobs=VOCABULARY), beams=Beams(3, 1.0)))
    assert engine.executor.computed == 9 + 3 * 19


def test_a_system_prompt_outlasts_the_snapshots_of_those_who_share_it():
    engine, system = make_engine(state_slots=8), text(0, 40)
    requests = [request(i, system + text(i, 9), 14) for i in range(40)]
    deltas = run(engine, *(replace(each, resume_points=(40,)) for each in requests))
    hits = [delta.cached_tokens for delta in deltas if delta.cached_tokens is not None]
    assert len(hits) == 40 and min(hits[1:]) == 40


def test_a_new_system_prompt_gets_a_snapshot_while_every_slot_is_in_demand():
    engine = make_engine(state_slots=16, max_sequences=99, pages=999)
    others = [request(f"other {i}", text(i, 9), 20 + 3 * i) for i in range(20)]
    sharing = [request(i, [4] * 40 + text(i, 9), 30 + i % 7 * 5) for i in range(40)]
    hits = [delta.cached_tokens or 0 for delta in run(engine, *others, *sharing)]
    assert sum(hit >= 40 for hit in hits) >= 38


def test_a_preempted_sequence_resumes_from_its_snapshot():
    engine, asked = make_engine(state_slots=4), request("a", text(0, 30), 20)
    engine.submit(asked)
    deltas = [delta for _ in range(12) for delta in engine.step()]
    engine.scheduler.preempt(*engine.scheduler.running)
    assert [d.tokens[0] for d in deltas + run(engine)] == expected_tokens(asked, 0)
    assert engine.executor.computed == 30 + 19 + 1


def test_drafts_leave_their_slots_to_sequences_that_wait():
    engine = make_engine(speculation=NGRAMS, state_slots=6, cheap_rows=64)
    engine.submit(request("first", text(0, 30), 300))
    for step in range(20):
        engine.step()
        if step >= 5:
            engine.submit(request(step, text(step, 30), 300))
    stats = engine.stats()
    assert stats.draft_tokens and stats.running == stats.slots_held == stats.slots == 5


def test_a_sequence_drafts_as_many_tokens_as_there_are_slots_for():
    def drafts_with(slots):
        engine = make_engine(speculation=NGRAMS, state_slots=slots, cheap_rows=64)
        run(engine, request("a", text(0, 30), 300))
        return engine.stats().draft_rounds

    # In every few steps, a snapshot has the one spare slot.
    assert drafts_with(2) > drafts_with(20) / 2 > 20


def test_no_step_waits_for_drafts_that_can_have_no_slot(monkeypatch):
    engine = make_engine(2, speculation=NGRAMS, state_slots=4, cheap_rows=64)
    steps, start = [], engine._start
    monkeypatch.setattr(engine, "_start", lambda step: steps.append(step) or start(step))
    for i in range(4):
        engine.submit(request(i, text(i, 30), 300))
    for _ in range(50):
        engine.step()
    assert engine.stats().waiting and not engine.stats().draft_tokens
    assert len(steps) > 20 and not any(step.lockstep for step in steps)
