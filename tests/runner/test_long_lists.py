"""Lists as long as the vocabulary are sent and prepared once, for any number of sequences."""

import random
import socket
from contextlib import closing
from unittest.mock import Mock

import pytest
import torch
from msgspec.structs import replace

from octavo.core.messages import Abort, Request, Sampling
from octavo.core.options import EngineOptions
from octavo.core.repeats import Repeats
from octavo.core.system.channel import Channel
from octavo.frontend.client import engine_main, engine_process
from octavo.runner.sampling import sampler
from tests import tiny

RNG = random.Random(0)
BIAS = {token: RNG.uniform(-2, 2) for token in range(tiny.VOCABULARY)}


def test_edits_are_made_once_and_do_what_their_definitions_say(make_llm, monkeypatch):
    allowed = list(range(3, 15))
    words = [RNG.choices(allowed, k=RNG.choice([2, 3, 3, 3, 4, 4, 4, 5])) for _ in range(400)]
    words = [word for word in words if word[-1] != 3] + [[4]]

    def by_hand(output, logits):
        banned = {w[-1] for w in words if len(w) == 1 or output[1 - len(w) :] == w[:-1]}
        free = set(allowed) - banned - ({5} if len(output) < 25 else set())
        return logits + torch.tensor([BIAS[t] if t in free else -torch.inf for t in BIAS])

    def tokens(**edits):
        sampling = Sampling(temperature=3, stop_tokens=frozenset([5]), **edits)
        for i in range(20):
            engine.submit(
                Request(id=str(i), prompt=[7], max_tokens=30, sampling=sampling, seeds=(i,))
            )
        steps = iter(lambda: engine.busy, False)
        return [(d.request_id, d.tokens, d.error) for _ in steps for d in engine.step()]

    engine = make_llm(max_num_seqs=8)._engine
    expected = tokens(processors=[by_hand])
    monkeypatch.setattr(sampler, "LogitEdits", made := Mock(wraps=sampler.LogitEdits))
    assert (
        tokens(logit_bias=BIAS, allowed_tokens=allowed, bad_words=words, min_tokens=25) == expected
    )
    assert made.call_count == 1


def test_a_long_salt_reaches_the_engine_as_a_digest(make_llm):
    requests = make_llm().requests
    prompts = [{"prompt_token_ids": [7], "cache_salt": "s" * 2**20 + end} for end in "ab"]
    first, second = (requests.prepare("", each, None).request.cache_salt for each in prompts)
    assert first != second and len(first) <= 64


def test_an_engines_process_hears_once_what_requests_share(monkeypatch):
    ours, theirs = socket.socketpair()
    monkeypatch.setattr(engine_process, "Child", lambda *_: Mock(socket=ours))
    shared = {"sampling": Sampling(logit_bias=BIAS), "grammar": "start: " + '"a" ' * 500}
    sent = [Request(id=str(i), prompt=[i], max_tokens=1, **shared) for i in range(50)]
    sent[20:20] = Abort("3"), Request(id="other", prompt=[1], max_tokens=1)
    client = engine_process.EngineProcess(EngineOptions(), 60)
    with closing(client), closing(Channel(theirs)) as channel:
        for message in sent:
            client.send(message)
        channel.receive()  # The options.
        inbox = engine_main._inbox(channel)
        heard = [inbox.get(timeout=30) for _ in sent]
    assert heard == sent
    assert len({id(each.sampling) for each in heard if isinstance(each, Request)}) == 3


def test_nothing_is_left_out_after_a_message_that_may_not_have_arrived():
    sender, request = Repeats(grammar=None), Request(id="", prompt=[], max_tokens=1, grammar="g")
    with sender.shorten([request] * 2) as shortened:
        assert [message.grammar for message, _ in shortened] == ["g", None]
    with pytest.raises(KeyboardInterrupt), sender.shorten([replace(request, grammar="h")]):
        raise KeyboardInterrupt
    with sender.shorten([request]) as shortened:
        assert shortened == [(request, [])]
