"""Sleeping and pausing."""

import asyncio

import psutil
import pytest
from transformers import LlamaConfig

from octavo import AsyncLLM, SamplingParams
from tests import tiny
from tests.training.models import PROMPTS, SMALL, answers

SLEEPY = SMALL | {"enable_sleep_mode": True}


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text"])
def test_level_1_keeps_the_weights(name, pairs, make_llm):
    llm = make_llm(pairs(name).old, **SLEEPY)
    before = answers(llm)
    llm.sleep()
    for tags in ["weights"], ["kv_cache"]:
        assert llm.is_sleeping()
        with pytest.raises(ValueError, match="asleep; first call wake_up"):
            answers(llm)
        llm.wake_up(tags)
    assert not llm.is_sleeping()
    assert answers(llm) == before


def test_level_2_needs_every_matrix_again(pairs, make_llm):
    pair = pairs("qwen2_moe")
    llm, weights = make_llm(pair.old, **SLEEPY), pair.stored
    head = {"lm_head.weight": weights.pop("lm_head.weight")}
    answers(llm)
    llm.sleep(2)
    with pytest.raises(ValueError, match="weights are asleep"):
        llm.load_weights(weights)
    llm.wake_up()
    llm.load_weights(weights)
    with pytest.raises(ValueError, match=r"1 of the weights must still .* lm_head\.weight"):
        answers(llm)
    llm.load_weights(head)
    assert llm.reset_prefix_cache()
    assert answers(llm) == answers(make_llm(pair.new, **SMALL))


def test_an_engine_that_is_stepped_goes_on_after_an_update(pairs, make_llm):
    pair, params = pairs("llama"), SamplingParams(max_tokens=1, seed=1, logprobs=2)
    llm = make_llm(pair.old, **SLEEPY)
    llm.sleep()
    with pytest.raises(ValueError, match="asleep"):
        llm.llm_engine.add_request("a", PROMPTS[1], params)
    llm.wake_up()
    llm.load_weights(pair.stored)
    llm.llm_engine.add_request("a", PROMPTS[1], params)
    (expected,) = make_llm(pair.new, **SMALL).generate(PROMPTS[1], params, use_tqdm=False)
    assert llm.llm_engine.step()[0].outputs == expected.outputs


def test_sleep_must_be_asked_for(make_llm):
    with pytest.raises(ValueError, match="enable_sleep_mode=True"):
        make_llm().sleep()


def test_memory_goes_back_to_the_system(tmp_path, make_llm):
    sizes = {"hidden_size": 1024, "intermediate_size": 8192, "num_hidden_layers": 8}
    LlamaConfig(**tiny.LLAMA | sizes | {"num_attention_heads": 4}).save_pretrained(tmp_path)
    llm = make_llm(tmp_path, load_format="dummy", **SLEEPY)
    awake = psutil.Process().memory_info().rss
    llm.sleep(2)
    weights = 8 * 3 * 1024 * 8192 * 2
    assert awake - psutil.Process().memory_info().rss > 0.8 * weights


class Client:
    """An `AsyncLLM` with a long request under way."""

    def __init__(self, llm):
        self.llm, self.begun = llm, asyncio.Event()

    async def tokens(self):
        params = SamplingParams(seed=1, max_tokens=120, ignore_eos=True, logprobs=0)
        async for output in self.llm.generate(PROMPTS[1], params):
            self.begun.set()
            sample = output.outputs[0]
        return sample

    async def begin(self):
        self.begun.clear()
        task = asyncio.create_task(self.tokens())
        await self.begun.wait()
        return task


def run(folder, script):
    async def main():
        with AsyncLLM(folder, skip_tokenizer_init=True, **SLEEPY) as llm:
            return await script(llm, Client(llm))

    return asyncio.run(main())


def test_an_update_waits_for_running_requests(pairs):
    pair = pairs("llama")
    old, new = (run(folder, lambda _, client: client.tokens()) for folder in (pair.old, pair.new))

    async def script(llm, client):
        running = await client.begin()
        update = asyncio.create_task(llm.load_weights(iter(pair.stored.items())))
        await running
        later = asyncio.create_task(client.tokens())  # It may come in the midst of the update.
        await update
        return running.result(), await later

    assert run(pair.old, script) == (old, new)


def test_a_pause_keeps_or_aborts_requests(pairs):
    async def script(llm, client):
        expected, running = await client.tokens(), await client.begin()
        await llm.pause_generation(mode="keep")
        held = asyncio.create_task(client.tokens())
        await llm.sleep(1, "keep")
        with pytest.raises(RuntimeError, match="asleep"):
            await client.tokens()
        await llm.wake_up()
        assert await llm.is_paused()
        assert not held.done()
        await llm.resume_generation()
        assert await running == await held == expected

        running = await client.begin()
        await llm.pause_generation()
        assert (await running).finish_reason == "abort"

    run(pairs("llama").old, script)


def test_requests_are_refused_until_discarded_weights_are_back(pairs):
    pair = pairs("llama")

    async def script(llm, client):
        await llm.sleep(2)
        await llm.wake_up()
        with pytest.raises(RuntimeError, match="must still be given to load_weights"):
            await client.tokens()
        await llm.load_weights(pair.stored)
        return await client.tokens()

    assert run(pair.old, script) == run(pair.new, lambda _, client: client.tokens())


def test_an_update_that_breaks_off_serves_no_request(pairs):
    pair = pairs("llama")

    def some_weights():
        yield "model.norm.weight", pair.stored["model.norm.weight"]
        raise OSError("the trainer has failed")

    async def script(llm, client):
        with pytest.raises(OSError, match="the trainer has failed"):
            await llm.load_weights(some_weights())
        with pytest.raises(RuntimeError, match="only some of the weights are new"):
            await client.tokens()
        await llm.load_weights(pair.stored)
        return await client.tokens()

    assert run(pair.old, script) == run(pair.new, lambda _, client: client.tokens())


def test_a_request_that_is_dropped_in_a_pause_waits_no_longer(pairs):
    async def script(llm, client):
        async def waiting():
            await llm.reset_prefix_cache()  # Its answer comes with the engine's counts.
            return llm.streams.stats.waiting

        await llm.pause_generation()
        held = asyncio.create_task(client.tokens())
        while not await waiting():
            pass
        held.cancel()
        await asyncio.wait([held])
        return await waiting()

    assert run(pairs("llama").old, script) == 0
