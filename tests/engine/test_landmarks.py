"""A cache whose windows take far more pages than its lasting entries, as DeepSeek-V4's do."""

import random

import pytest
from msgspec.structs import replace

from octavo.core.cache_spec import FullCache, PendingCache, WindowCache
from tests.engine import test_scheduler
from tests.engine.simulation import VOCABULARY, expected_tokens
from tests.engine.test_scheduler import make_engine, request, run

GROUPS = FullCache(), *[WindowCache(4)] * 6, *[WindowCache(2)] * 4, PendingCache()
INTERVAL = 40  # In tokens: a page of 4 for each group of windows.


def text(seed, length):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


def hit(engine, prompt, max_tokens=1, **fields):
    asked = replace(request("a", prompt, max_tokens), **fields)
    deltas = run(engine, asked)
    assert [token for delta in deltas for token in delta.tokens] == expected_tokens(asked, 0)
    return deltas[0].cached_tokens


@pytest.fixture
def engine():
    """It has room for a prompt of 240 tokens with all its windows."""
    return make_engine(groups=GROUPS, pages=720, max_step_tokens=8)


def press(engine):
    hit(engine, text("other", 400))


def test_the_cache_holds_several_times_the_prompts_that_would_fit_with_their_windows(engine):
    prompts = [text(seed, 202) for seed in range(5)]
    assert [hit(engine, prompt) for prompt in prompts * 2] == [0] * 5 + [200] * 5


def test_with_room_to_spare_a_hit_ends_at_any_page(engine):
    hit(engine, text(0, 100))
    assert hit(engine, text(0, 54) + text(1, 9)) == 52


def test_under_pressure_a_hit_ends_at_a_landmark_and_leaves_one_where_prompts_part(engine):
    first = request("a", text(0, 110), 23)
    hit(engine, first.prompt, 23, resume_points=(21,))
    press(engine)
    assert hit(engine, first.prompt + expected_tokens(first, 0) + [0]) == 132
    assert hit(engine, first.prompt + text(1, 30)) == 108
    assert hit(engine, text(0, 30) + text(2, 9)) == 20
    assert hit(engine, text(0, 62) + text(3, 9)) == INTERVAL
    hit(engine, text("more", 400))
    assert hit(engine, text(0, 62) + text(4, 9)) == 60


def test_requests_that_arrive_together_compute_their_stem_once_in_a_full_cache(engine):
    for seed in range(4):
        hit(engine, text(seed, 400))
    together = [request(n, text("stem", 68) + [n] * 50) for n in range(3)]
    hits = [delta.cached_tokens for delta in run(engine, *together)]
    assert sorted(hits) == [0, 68, 68]


@pytest.mark.parametrize("seed", range(6))
def test_every_request_gets_its_answer_and_no_page_leaks(seed, monkeypatch):
    def with_many_windows(groups, pages, **limits):
        return make_engine(groups=GROUPS, pages=pages // len(groups) * len(GROUPS), **limits)

    monkeypatch.setattr(test_scheduler, "make_engine", with_many_windows)
    test_scheduler.simulate(seed, features=seed % 2)
