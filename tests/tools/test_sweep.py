"""The sweep over transformers' model types."""

import re

import pytest

from octavo.models.fallback.model import Fallback
from tools.models import sweep

TYPES = sweep.generative_types()
LISTED = {
    name: status
    for status, names in re.findall(r"^\| (\w+) \|.*\| (`.*) \|$", sweep.PAGE.read_text(), re.M)
    for name in re.findall("`(.*?)`", names)
}
SAMPLE = "llama", "olmo3", "qwen2_vl", "mpt"


@pytest.mark.parametrize(
    "name",
    [name if name in SAMPLE else pytest.param(name, marks=pytest.mark.slow) for name in TYPES],
)
def test_a_type_does_what_the_docs_say(name):
    status = sweep.try_type(name, TYPES[name]).status
    assert status in ("native", "fallback", "refused")
    assert status == LISTED.get(name, status)  # A newer transformers has more types.


def test_a_wrong_answer_is_found(monkeypatch):
    logits = Fallback.logits
    monkeypatch.setattr(Fallback, "logits", lambda self, hidden: logits(self, hidden) * 1.01)
    assert sweep.try_type("olmo2", TYPES["olmo2"]).status == "wrong"
