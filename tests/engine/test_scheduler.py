import random
import sys
from collections import defaultdict

import pytest
from msgspec.structs import replace

from octavo.core.cache_spec import CrossCache, FullCache, PendingCache, WindowCache
from octavo.core.messages import (
    Abort,
    Adapter,
    Beams,
    EncoderInput,
    MultiModalItem,
    Request,
    Sampling,
)
from octavo.core.speculation import Speculation
from octavo.core.step import Limits, RotaryRegimes
from octavo.engine.engine import Engine
from tests.engine.simulation import (
    VOCABULARY,
    SimulatedExecutor,
    expected_tokens,
    logprobs_after,
    pooled,
    states,
)


def make_engine(steps_in_flight=1, prefix_caching=True, speculation=None, **limits):
    defaults = {"max_length": 500, "max_sequences": 8, "max_step_tokens": 64, "pages": 200}
    limits = Limits(vocab_size=VOCABULARY, page_size=4, **defaults | limits)
    executor = SimulatedExecutor(limits, steps_in_flight)
    return Engine(executor, prefix_caching, None, speculation, clock=lambda: executor.steps)


def request(name, prompt, max_tokens=1, n=1, salt=0, **sampling):
    return Request(
        id=str(name),
        prompt=prompt,
        max_tokens=max_tokens,
        sampling=Sampling(top_k=salt, **sampling),
        seeds=tuple(range(n)),
        cache_salt=str(salt),
    )


def run(engine, *requests):
    for each in requests:
        engine.submit(each)
    deltas = []
    while engine.busy:
        deltas += engine.step()
    return deltas


def random_request(rng, name, stems, limits):
    room = limits.pages - limits.source_pages(limits.max_source_length)
    while True:
        prompt = rng.choice(stems)[: rng.randint(0, 40)] + rng.choices(
            range(3), k=rng.randint(1, 6)
        )
        scores = rng.choice([None, None, 0, 2])
        max_tokens = rng.randint(1 if scores is None else 0, 14)
        if limits.no_chunking:
            prompt = prompt[: limits.max_step_tokens]
        if limits.embedding_size:
            if limits.peak_pages(len(prompt)) <= limits.pages:
                return replace(request(name, prompt, 0), no_chunking=limits.no_chunking)
        elif limits.peak_pages(len(prompt) + max(max_tokens - 1, 0)) <= room:
            stops = frozenset(rng.sample(range(VOCABULARY), rng.randint(0, 1)))
            n, salt = rng.choice([1, 1, 3]), rng.choice([0, 0, 0, 1])
            return request(
                name, prompt, max_tokens, n, salt, prompt_logprobs=scores, stop_tokens=stops
            )


def with_features(rng, plain, limits):
    """Each changes the states, as a salt does, but only the request's own field says so."""
    kind, changes = rng.randrange(3), {}
    if limits.lora_slots and kind:
        changes = {"adapter": Adapter(str(kind), "")}
    elif limits.cross_groups:
        changes = {"source": EncoderInput(str(kind), limits.max_source_length - 3 * kind, b"")}
    elif kind:
        # An image that begins the prompt. Some are seen both ways, in runs that a step can hold.
        run, length = min(limits.max_step_tokens, 7), len(plain.prompt)
        positions = [p for p in range(min(length, 24)) if p % (run + 1) < run]
        changes = {"media": (MultiModalItem(str(kind), positions, b"", None, kind == 2),)}
    sampling = replace(plain.sampling, top_k=plain.sampling.top_k + 2 * kind)
    if plain.max_tokens and sampling.prompt_logprobs is None and rng.random() < 0.4:
        changes["beams"] = Beams(3, rng.choice([0.0, 1.0, 2.0]))
        sampling = replace(sampling, logprobs=VOCABULARY)
    return replace(plain, sampling=sampling, **changes)


def simulate(seed, features=False, cross_groups=0, **limits):
    rng = random.Random(seed)
    windows = rng.choice([[0], [0], [0, 6], [5], [0, 3, 9], [0, 8, None]])
    engine = make_engine(
        steps_in_flight=rng.choice([0, 1]) + limits.get("stages", 1),
        prefix_caching=rng.random() < 0.8,
        groups=(
            *(WindowCache(w) if w else FullCache() if w == 0 else PendingCache() for w in windows),
            *[CrossCache()] * cross_groups,
        ),
        pages=rng.choice([6, 14, 60]) * len(windows),
        max_sequences=rng.choice([1, 3, 8]),
        max_step_tokens=rng.choice([2, 7, 64]),
        **limits,
    )
    stems = [rng.choices(range(VOCABULARY), k=40) for _ in range(2)]
    requests = [random_request(rng, name, stems, engine.limits) for name in range(25)]
    if features:
        requests = [with_features(rng, each, engine.limits) for each in requests]
    if engine.limits.state_slots:
        requests = [replace(r, resume_points=(rng.randint(0, len(r.prompt)),)) for r in requests]
    if seed % 4 == 3:
        requests = [replace(r, priority=int(r.id) % 3) for r in requests]
    arrivals, aborted, received = list(requests), set(), defaultdict(list)
    idle, rotary = 0, engine.limits.rotary
    while arrivals or engine.busy:
        while arrivals and rng.random() < 0.4:
            engine.submit(arrivals.pop())
        if engine.scheduler.requests and rng.random() < 0.02:
            name = rng.choice(list(engine.scheduler.requests))
            engine.submit(Abort(name, rng.choice([None, 0])))
            aborted.add(name)
        before = engine.executor.computed
        for delta in engine.step():
            received[delta.request_id, delta.index].append(delta)
        idle = idle + 1 if engine.busy and engine.executor.computed == before else 0
        assert idle < 3 + engine.limits.stages, "the engine has work and does none"

    for each in requests:
        for index in range(len(each.seeds)):
            deltas, expected = received[each.id, index], expected_tokens(each, index, rotary)
            tokens = [token for delta in deltas for token in delta.tokens]
            if each.id in aborted:
                assert tokens == expected[: len(tokens)]
                continue
            assert tokens == expected
            assert [bool(d.finish_reason) for d in deltas] == [False] * (len(deltas) - 1) + [True]
            if engine.limits.embedding_size:
                assert deltas[0].pooled == pooled(states(each.prompt, 0))
            if (wanted := each.sampling.prompt_logprobs) is not None and index == 0:
                own = states(each.prompt, each.sampling.top_k, rotary, len(each.prompt))[1:]
                scores = deltas[0].prompt_logprobs
                assert [s.logprob for s in scores] == [
                    logprobs_after(state, 0).logprob for state in own
                ]
                assert all(len(s.top_tokens) >= wanted for s in scores)
    assert engine.scheduler.cache.pool.available == engine.limits.pages
    assert not engine.scheduler.requests
    return engine


def test_every_request_gets_its_answer_and_no_page_leaks():
    preemptions = sum(simulate(seed).scheduler.preemptions for seed in range(250))
    assert preemptions > 100


@pytest.mark.parametrize(
    "limits",
    [{}, {"stages": 3}, {"lora_slots": 1}, {"cross_groups": 1, "max_source_length": 7}],
    ids=str,
)
def test_answers_hold_with_drafts_beams_stages_adapters_media_encoders_and_rotary_regimes(limits):
    speculation = Speculation(method="ngram", num_speculative_tokens=3, prompt_lookup_min=1)
    regimes = RotaryRegimes(), RotaryRegimes(20), RotaryRegimes(18, dynamic=True)
    stats = [
        simulate(
            seed,
            True,
            speculation=speculation if seed % 2 else None,
            rotary=regimes[seed % 3],
            **limits,
        ).stats()
        for seed in range(60)
    ]
    assert sum(s.draft_tokens for s in stats) > sum(s.accepted_drafts for s in stats) > 50
    assert sum(s.preemptions for s in stats) > 10


def test_a_draft_heads_entries_are_shared_only_before_the_same_token():
    speculation = Speculation(method="ngram", num_speculative_tokens=3, prompt_lookup_min=1)
    for seed in range(40):
        slots = (0, 0, 12)[seed % 3]
        simulate(seed, True, speculation=speculation, lookahead=1, state_slots=slots)


def test_a_prefix_hit_ends_where_token_types_differ():
    engine, plain = make_engine(), request("a", [1] * 13)
    typed = [replace(plain, token_types=[0] * first + [1] * (13 - first)) for first in (9, 5, 9)]
    assert [run(engine, each)[0].cached_tokens for each in typed] == [0, 4, 12]


def test_a_beam_computes_one_token_a_round():
    engine, sampling = make_engine(prefix_caching=False), {"logprobs": VOCABULARY}
    run(engine, replace(request("a", [1] * 9, 20, **sampling), beams=Beams(3, 1.0)))
    assert engine.executor.computed == 9 + 3 * 19


def test_samples_and_beams_share_one_encoding_of_their_source():
    engine, encoded = (
        make_engine(prefix_caching=False, groups=(FullCache(), CrossCache(), CrossCache())),
        [],
    )
    forward = engine.executor.forward

    def count(plan):
        encoded.extend(a.source.digest for a in plan.admissions if a.source)
        forward(plan)

    engine.executor.forward = count
    searching = replace(request("b", [1], 9, logprobs=VOCABULARY), beams=Beams(3, 1.0))
    both = request("a", [1], 9, n=4), searching
    run(engine, *(replace(each, source=EncoderInput(each.id, 30, b"")) for each in both))
    assert encoded == ["a", "b"]


def test_a_pipeline_has_a_step_in_flight_for_each_stage():
    engine, sizes = make_engine(steps_in_flight=2, stages=2), []
    for i in range(8):
        engine.submit(request(i, [i % 5], 20))
    for _ in range(20):
        engine.step()
        sizes += [len(step.seqs) for step, _ in engine._in_flight]
    assert sizes[-10:] == [4] * 10


def test_a_request_that_waits_for_an_adapter_slot_is_not_passed_for_ever():
    engine = make_engine(lora_slots=1)
    for step in range(60):
        engine.submit(replace(request(step, [1], 4), adapter=Adapter("busy", "")))
        if step == 5:
            engine.submit(replace(request("rare", [1], 4, salt=1), adapter=Adapter("rare", "")))
            engine.submit(request("plain", [1], 1, salt=2))
        ended = {d.request_id for d in engine.step() if d.finish_reason}
        assert ("plain" in ended) == (step == 5)
        if "rare" in ended:
            return
    pytest.fail("the request with the other adapter never finished")


@pytest.mark.parametrize("no_chunking", [False, True])
def test_every_input_is_embedded_and_an_unchunked_one_in_one_step(no_chunking):
    for seed in range(60):
        simulate(seed, embedding_size=1, no_chunking=no_chunking)


@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_a_large_request_is_not_starved_by_a_stream_of_small_ones(steps_in_flight):
    engine, rng = make_engine(steps_in_flight, pages=12), random.Random(0)
    for step in range(60):
        engine.submit(request(step, rng.choices(range(5), k=6), 6))
        if step == 5:
            engine.submit(request("large", [1] * 40, 8))
        if any(d.request_id == "large" and d.finish_reason for d in engine.step()):
            return
    pytest.fail("the large request never finished")


@pytest.mark.parametrize("scores", [None, 1])
def test_requests_that_arrive_together_compute_their_prefix_once(scores):
    engine, context = make_engine(), [1, 2, 3] * 40
    run(engine, *(request(i, [*context, i], prompt_logprobs=scores) for i in range(4)))
    recomputed = 0 if scores is None else 3  # The position that predicts the first own token.
    assert engine.executor.computed == len(context) + 4 + recomputed


def test_too_few_top_tokens_are_a_miss_for_prompt_logprobs():
    engine, prompt = make_engine(), [1] * 17
    cached = [
        run(engine, request("a", prompt, prompt_logprobs=wanted))[0].cached_tokens
        for wanted in (None, 1, 2, 2, 0, None)
    ]
    assert cached == [0, 0, 0, 15, 15, 16]


def test_samples_share_their_prompt_even_without_prefix_caching():
    engine = make_engine(prefix_caching=False, pages=16)
    run(engine, request("a", [1] * 41, 3, n=4))
    assert engine.executor.computed == 41 + 3 * 1 + 4 * 2
    assert engine.scheduler.preemptions == 0
    assert run(engine, request("a", [1] * 41, 3, n=4))[0].cached_tokens == 0


def test_a_window_holds_only_the_pages_that_it_needs():
    engine = make_engine(groups=(WindowCache(8),), pages=5, max_step_tokens=8)
    assert len(run(engine, request("a", [1, 2] * 100, 100))) == 100


def test_the_index_forgets_what_the_pool_evicts():
    engine, rng = make_engine(pages=10), random.Random(0)
    run(engine, *(request(i, rng.choices(range(5), k=20)) for i in range(100)))
    assert len(engine.scheduler.cache.index) <= 10


def test_a_step_does_the_same_work_with_ten_thousand_requests_waiting():
    def lines_in_twenty_steps(waiting):
        engine, lines = make_engine(), 0
        for i in range(waiting):
            engine.submit(request(i, [1] * 9, 5))

        def count(*_):
            nonlocal lines
            lines += 1
            return count

        sys.settrace(count)
        for _ in range(20):
            engine.step()
        sys.settrace(None)
        return lines

    assert lines_in_twenty_steps(10_000) == lines_in_twenty_steps(100)


def test_logprobs_of_the_short_regime_are_not_cached_with_pages_of_the_long():
    rotary = RotaryRegimes(10)
    engine, short = make_engine(rotary=rotary), request("a", [1] * 9, 6, prompt_logprobs=0)
    prompt = short.prompt + [token for delta in run(engine, short) for token in delta.tokens]
    assert run(engine, request("b", prompt))[0].cached_tokens == 12
    scores = run(engine, request("c", prompt, prompt_logprobs=0))[0].prompt_logprobs
    assert scores == [
        logprobs_after(state, 0) for state in states(prompt, 0, rotary, len(prompt))[1:]
    ]
