"""The search for a request that kills engines, against a simulated engine."""

import random

import pytest

from octavo.core.messages import Delta, Request
from octavo.frontend.client.ledger import Ledger


def simulate(lengths, poisons=(), kills=(), rows=8):
    """Run requests to their ends. `poisons` maps one to the token at which it kills, and `kills`
    are steps. Returns each request's tokens, the culprits, and the numbers of deaths and steps.
    """
    ledger, engine, poisons = Ledger(), {}, dict(poisons)
    outputs, culprits, deaths = {name: [] for name in lengths}, [], 0
    for name, length in lengths.items():
        ledger.add(Request(id=name, prompt=[1], max_tokens=length))
    for step in range(100_000):
        engine |= {r.id: len(r.progress[0]) if r.progress else 0 for r in ledger.release()}
        if not engine:
            assert not ledger.holds_back
            return outputs, culprits, deaths, step
        running = list(engine)[:rows]
        if step in kills or any(engine[name] == poisons.get(name) for name in running):
            engine, deaths = {}, deaths + 1
            culprits += filter(None, [ledger.on_death()])
            continue
        for name in running:
            outputs[name].append(engine[name])
            engine[name] += 1
            ended = engine[name] == lengths[name] and engine.pop(name)
            ledger.record(Delta(name, 0, outputs[name][-1:], [], "length" if ended else None))
    raise AssertionError("it did not end")


@pytest.mark.parametrize("seed", range(40))
def test_only_those_that_kill_fail(seed):
    rng = random.Random(seed)
    lengths = {str(i): rng.randint(1, 80) for i in range(rng.randint(1, 40))}
    guilty = rng.sample(list(lengths), min(len(lengths), rng.randint(0, 3)))
    poisons = {name: rng.randrange(lengths[name]) for name in guilty}
    outputs, culprits, deaths, _ = simulate(lengths, poisons)
    assert sorted(culprits) == sorted(guilty)
    assert outputs == {name: list(range(poisons.get(name, n))) for name, n in lengths.items()}
    assert deaths <= 5 * len(guilty)


def test_a_lone_request_fails_at_its_second_death():
    assert simulate({"a": 50}, {"a": 30})[1:3] == (["a"], 2)


@pytest.mark.parametrize("count", [1, 2, 30])
def test_kills_from_outside_fail_nobody(count):
    lengths = {str(i): 2000 for i in range(count)}
    outputs, culprits, deaths, _ = simulate(lengths, kills=range(5, 1800, 18))
    assert (culprits, deaths) == ([], 100)
    assert all(tokens == list(range(2000)) for tokens in outputs.values())


def test_a_long_queue_of_suspects_is_not_tried_one_by_one():
    lengths = {str(i): 20 for i in range(2000)}
    undisturbed = simulate(lengths, rows=256)[3]
    _, culprits, _, steps = simulate(lengths, kills=(1, 2), rows=256)
    assert not culprits and steps < undisturbed + 16 * 50


def test_ended_samples_and_requests_are_not_sent_again():
    ledger = Ledger()
    for name in "abc":
        ledger.add(Request(id=name, prompt=[1], max_tokens=9, seeds=(1, 2, 3, 4)))
    ledger.release()
    ledger.record(Delta("a", 0, [5], finish_reason="stop"))
    ledger.record(Delta("a", 1, [6, 7]))
    ledger.end("a", 2)
    ledger.record(Delta("a", 2, [8]))  # It was on its way when the abort was sent.
    ledger.on_death()
    ledger.end("b", None)
    assert ledger.held_sequences == 6
    resumed = [(request.id, request.progress) for request in ledger.release()]
    assert resumed == [("a", (None, [6, 7], None, [])), ("c", ())]
