import json
import math
from types import SimpleNamespace

import msgspec
import pytest

from octavo import Logprob
from octavo.server.openai.logprobs import (
    CompletionLogprobs,
    TokenNames,
    chat_logprobs,
    prompt_logprobs,
)

ALIKE = TokenNames(SimpleNamespace(token_bytes=lambda token: b"A"), as_ids=False)


def test_tokens_spelled_alike_do_not_collide():
    scores = {7: Logprob(-2.0, 2), 9: Logprob(-1.0, 1)}
    shaped = CompletionLogprobs(ALIKE, 1).add([7], [scores])
    assert shaped["top_logprobs"] == [{"A": -2.0, "token_id:9": -1.0}]


@pytest.mark.parametrize("value", [-math.inf, math.nan])
def test_json_holds_only_finite_numbers(value):
    scores = [{7: Logprob(value, 2)}]
    shapes = [
        CompletionLogprobs(ALIKE, 1).add([7], scores),
        chat_logprobs(ALIKE, [7], scores, 1),
        prompt_logprobs([7], scores, 1),
    ]
    floats = []
    json.loads(msgspec.json.encode(shapes), parse_float=floats.append)
    assert floats == ["-9999.0"] * 5
