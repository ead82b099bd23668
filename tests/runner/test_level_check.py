"""A CPU level whose kernels are wrong gives way to the next, at the first start."""

import random

import pytest

from octavo import ops
from octavo.ops.runtime.native import _C
from octavo.runner import level_check
from tests import tiny
from tests.ops.harness import Cpu

LEVELS = ops.cpu_levels()
pytestmark = pytest.mark.skipif(len(LEVELS) < 2, reason="needs two levels")


@pytest.fixture(autouse=True)
def first_start(monkeypatch, tmp_path):
    monkeypatch.setenv("OCTAVO_CACHE_DIR", str(tmp_path))
    with Cpu(LEVELS[-1]).selected():
        yield


@pytest.mark.parametrize("kernel", ["linear", "attention"])
def test_a_wrong_level_is_named_and_replaced(make_llm, monkeypatch, caplog, kernel):
    def answer():
        prompt = tiny.random_prompt(random.Random(0), 20)
        return tiny.generate(make_llm(enforce_eager=True), prompt, temperature=0, logprobs=1)

    def wrong(out, *arguments, right=getattr(_C, kernel)):  # noqa: B008
        right(out, *arguments)
        if ops.cpu_level() == LEVELS[-1]:
            out[-1] = 0

    with Cpu(LEVELS[-2]).selected():
        (expected,) = answer()
    monkeypatch.setattr(_C, kernel, wrong)
    assert answer()[0].outputs == expected.outputs
    assert ops.cpu_level() == LEVELS[-2]
    assert f"is wrong at the CPU level {LEVELS[-1]}" in caplog.text


def test_a_right_level_stays_and_is_tried_once(monkeypatch):
    level_check.check_cpu_level()
    monkeypatch.setattr(level_check, "fault", lambda *_: "was tried again")
    level_check.check_cpu_level()
    assert ops.cpu_level() == LEVELS[-1]
