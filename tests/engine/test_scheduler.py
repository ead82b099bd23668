import random
import sys
from collections import defaultdict

import pytest
from msgspec.structs import replace

from octavo.core.messages import Abort, Request, Sampling
from octavo.core.step import CacheGroup, Limits
from octavo.engine.engine import Engine
from tests.engine.simulation import (
    VOCABULARY,
    SimulatedExecutor,
    expected_tokens,
    pooled,
    score,
    states,
)


def make_engine(steps_in_flight=1, prefix_caching=True, **limits):
    defaults = {"max_length": 500, "max_sequences": 8, "max_step_tokens": 64, "pages": 200}
    limits = Limits(vocab_size=VOCABULARY, page_size=4, **defaults | limits)
    return Engine(SimulatedExecutor(limits, steps_in_flight), prefix_caching)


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
    while True:
        prompt = rng.choice(stems)[: rng.randint(0, 40)] + rng.choices(
            range(3), k=rng.randint(1, 6)
        )
        scores = rng.choice([None, None, 0, 2])
        max_tokens = rng.randint(1 if scores is None else 0, 14)
        if limits.indivisible:
            prompt = prompt[: limits.max_step_tokens]
        if limits.embedding_size:
            if limits.peak_pages(len(prompt)) <= limits.pages:
                return replace(request(name, prompt, 0), indivisible=limits.indivisible)
        elif limits.peak_pages(len(prompt) + max(max_tokens - 1, 0)) <= limits.pages:
            stops = frozenset(rng.sample(range(VOCABULARY), rng.randint(0, 1)))
            n, salt = rng.choice([1, 1, 3]), rng.choice([0, 0, 0, 1])
            return request(
                name, prompt, max_tokens, n, salt, prompt_logprobs=scores, stop_tokens=stops
            )


def simulate(seed, **limits):
    rng = random.Random(seed)
    windows = rng.choice([[0], [0], [0, 6], [5], [0, 3, 9]])
    engine = make_engine(
        steps_in_flight=rng.choice([1, 2]),
        prefix_caching=rng.random() < 0.8,
        groups=tuple(map(CacheGroup, windows)),
        pages=rng.choice([6, 14, 60]) * len(windows),
        max_sequences=rng.choice([1, 3, 8]),
        max_step_tokens=rng.choice([2, 7, 64]),
        **limits,
    )
    stems = [rng.choices(range(VOCABULARY), k=40) for _ in range(2)]
    requests = [random_request(rng, name, stems, engine.limits) for name in range(25)]
    arrivals, aborted, received = list(requests), set(), defaultdict(list)
    idle = 0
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
        assert idle < 4, "the engine has work and does none"

    for each in requests:
        for index in range(len(each.seeds)):
            deltas, expected = received[each.id, index], expected_tokens(each, index)
            tokens = [token for delta in deltas for token in delta.tokens]
            if each.id in aborted:
                assert tokens == expected[: len(tokens)]
                continue
            assert tokens == expected
            assert [bool(d.finish_reason) for d in deltas] == [False] * (len(deltas) - 1) + [True]
            if engine.limits.embedding_size:
                assert deltas[0].pooled == pooled(states(each.prompt, 0))
            if (wanted := each.sampling.prompt_logprobs) is not None and index == 0:
                own = states(each.prompt, each.sampling.top_k)[1:]
                scores = deltas[0].prompt_scores
                assert [s.logprob for s in scores] == [score(state, 0).logprob for state in own]
                assert all(len(s.top_tokens) >= wanted for s in scores)
    assert engine.scheduler.cache.pool.available == engine.limits.pages
    assert not engine.scheduler.requests
    return engine


def test_every_request_gets_its_answer_and_no_page_leaks():
    preemptions = sum(simulate(seed).scheduler.preemptions for seed in range(250))
    assert preemptions > 100


@pytest.mark.parametrize("indivisible", [False, True])
def test_every_input_is_embedded_and_an_indivisible_one_in_one_step(indivisible):
    for seed in range(60):
        simulate(seed, embedding_size=1, indivisible=indivisible)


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


def test_too_few_alternatives_are_a_miss_for_a_scoring_request():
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
    engine = make_engine(groups=(CacheGroup(8),), pages=5, max_step_tokens=8)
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
