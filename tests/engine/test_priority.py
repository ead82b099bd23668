"""Requests with priorities. test_scheduler.py checks that their answers do not change."""

import pytest
from msgspec.structs import replace

from octavo import SamplingParams
from tests.engine.test_scheduler import make_engine, request, run


def urgent(name, priority, **more):
    return replace(request(name, [1, 2, 3], salt=name, **more), priority=priority)


def finishers(deltas):
    return [int(delta.request_id) for delta in deltas if delta.finish_reason]


def test_the_lowest_number_starts_first_and_equals_keep_their_order():
    requests = [urgent(name, priority) for name, priority in enumerate([5, -1, 0, 5, -1])]
    assert finishers(run(make_engine(max_sequences=1), *requests)) == [1, 4, 2, 0, 3]


@pytest.mark.parametrize(("priority", "order"), [(0, [0, 1]), (-1, [1, 0])])
def test_the_least_urgent_loses_its_pages_even_if_it_is_older(priority, order):
    engine = make_engine(pages=6)
    engine.submit(urgent(0, 0, max_tokens=20))
    engine.step()
    assert finishers(run(engine, urgent(1, priority, max_tokens=20))) == order
    assert engine.scheduler.preemptions


def test_a_priority_needs_its_policy_and_then_reaches_the_engine(make_llm):
    prompts, order = [{"prompt_token_ids": [token]} for token in (5, 6, 7)], []
    params = SamplingParams(
        max_tokens=1, logits_processors=[lambda prompt, _, logits: order.extend(prompt) or logits]
    )
    with pytest.raises(ValueError, match='priority needs scheduling_policy="priority"'):
        make_llm().generate(prompts, params, priority=1)
    llm = make_llm(scheduling_policy="priority", max_num_seqs=1)
    llm.generate(prompts, params, priority=[2, 0, 1], use_tqdm=False)
    assert order == [6, 7, 5]
