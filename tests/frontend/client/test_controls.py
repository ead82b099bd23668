"""Operations on a whole engine: offline, on a thread and across a channel."""

import asyncio
import random
import socket
import threading
import time
from contextlib import closing
from queue import SimpleQueue
from unittest.mock import Mock

import pytest
from msgspec import msgpack

from octavo import AsyncEngineArgs, AsyncLLM, SamplingParams
from octavo.core.messages import EngineStats, Report
from octavo.core.options import EngineOptions
from octavo.core.step import Limits
from octavo.core.system import channel as channels
from octavo.core.system.channel import Channel
from octavo.engine.engine import Engine
from octavo.frontend.client import engine_main, engine_process
from octavo.frontend.client.engine_process import EngineProcess
from octavo.frontend.client.streams import EngineUnavailable
from tests import tiny

PROMPT = tiny.random_prompt(random.Random(0), 40)
SHORT = SamplingParams(max_tokens=1, prompt_logprobs=1, temperature=0)
WAIT = 60


@pytest.fixture
def child_socket(monkeypatch):
    """The child's end of the next `EngineProcess`, which starts no process."""
    ours, theirs = socket.socketpair()
    monkeypatch.setattr(engine_process, "Child", lambda *_: Mock(socket=ours))
    with theirs:
        yield theirs


@pytest.fixture(params=["thread", "channel"])
def llm(request, tiny_llama, monkeypatch):
    options = AsyncEngineArgs(model=tiny_llama, skip_tokenizer_init=True)
    if request.param == "thread":
        with AsyncLLM.from_engine_args(options) as llm:
            yield llm
        return
    theirs = request.getfixturevalue("child_socket")
    monkeypatch.setattr(engine_main, "join_parent", lambda: Channel(theirs))
    (child := threading.Thread(target=engine_main.main, daemon=True)).start()
    options = options.create_engine_config()
    with AsyncLLM.over(EngineProcess(options, WAIT), options) as llm:
        yield llm
    child.join(WAIT)
    assert not child.is_alive()


async def last(stream):
    return [output async for output in stream][-1]


def test_offline_a_reset_forgets_the_prefix_and_changes_no_answer(make_llm):
    llm = make_llm()
    first, cached = (llm.generate([PROMPT], SHORT, use_tqdm=False)[0] for _ in range(2))
    assert llm.reset_prefix_cache() is True
    cold, again = (llm.generate([PROMPT], SHORT, use_tqdm=False)[0] for _ in range(2))
    assert [each.num_cached_tokens > 0 for each in (first, cached, cold, again)] == [0, 1, 0, 1]
    assert (cold.outputs, cold.prompt_logprobs) == (first.outputs, first.prompt_logprobs)
    with pytest.raises(ValueError, match="reset_running_requests"):
        llm.reset_prefix_cache("cpu")


def test_running_requests_keep_the_cache_unless_they_are_reset_too(llm, monkeypatch):
    def step_only_to_admit(engine, step=Engine.step):
        """Keeps a request running for as long as the test likes."""
        return step(engine) if engine.scheduler.waiting else time.sleep(0.001) or []

    monkeypatch.setattr(Engine, "step", step_only_to_admit)

    async def cached_tokens():
        return (await last(llm.generate(PROMPT, SHORT))).num_cached_tokens

    async def scenario():
        await cached_tokens()
        await anext(endless := llm.generate([5, 6], SamplingParams(ignore_eos=True)))
        assert await llm.reset_prefix_cache() is False
        assert await cached_tokens() > 0
        assert await llm.reset_prefix_cache(reset_running_requests=True) is True
        assert llm.streams.stats.preemptions == 1
        await endless.aclose()
        assert await cached_tokens() == 0
        assert await llm.reset_prefix_cache() is True
        assert await cached_tokens() == 0

    asyncio.run(scenario())


def test_an_operation_that_raises_fails_its_caller_and_not_the_engine(llm, monkeypatch):
    async def scenario():
        with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="MemoryError"):
            patch.setattr(Engine, "control", Mock(side_effect=MemoryError))
            await llm.reset_prefix_cache()
        assert await llm.reset_prefix_cache()

    asyncio.run(scenario())


def test_a_long_operation_may_be_given_up_and_a_failure_ends_the_wait(llm, monkeypatch):
    results = SimpleQueue()
    monkeypatch.setattr(Engine, "control", lambda *_: results.get(timeout=WAIT))

    async def scenario():
        given_up, kept, failed = (asyncio.create_task(llm.reset_prefix_cache()) for _ in range(3))
        await asyncio.sleep(0)
        given_up.cancel()
        results.put(True)
        results.put(False)
        assert await kept is False
        llm.streams.on_failure("gone")
        for waiting in failed, llm.reset_prefix_cache():
            with pytest.raises(EngineUnavailable, match="gone"):
                await waiting
        results.put(True)

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("in_control", "alive", "cause"),
    [
        (False, True, "no step in 0.1 s"),
        (True, True, "no control in 1.2 s"),
        (True, False, "no step in 0.1 s"),
    ],
)
def test_only_a_live_engine_in_a_control_gets_more_time(
    child_socket, monkeypatch, in_control, alive, cause
):
    monkeypatch.setattr(channels, "HEARTBEAT_SECONDS", 0.01)
    limits = Limits(
        vocab_size=8, page_size=16, max_length=8, max_sequences=1, max_step_tokens=8, pages=1
    )
    child, failures = Channel(child_socket), SimpleQueue()
    with closing(child), closing(EngineProcess(EngineOptions(), 0.1)) as client:
        child.send(msgpack.encode(limits))
        child.send(msgpack.encode(Report([], EngineStats(), in_control)))
        if not alive:
            monkeypatch.setattr(child, "send", lambda _: None)
        client.open(Mock(on_failure=failures.put))
        assert cause in failures.get(timeout=WAIT)
        client._child.end.assert_called_with(patience=0)
