import asyncio
import random

import pytest

from octavo import AsyncEngineArgs, AsyncLLM, RequestOutputKind, SamplingParams
from tests import tiny

PROMPT = tiny.random_prompt(random.Random(0), 20)
ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True)


@pytest.fixture
def llm(tiny_llama):
    arguments = AsyncEngineArgs(model=tiny_llama, skip_tokenizer_init=True, max_num_seqs=2)
    with AsyncLLM.from_engine_args(arguments) as llm:
        yield llm


async def collect(stream):
    return [output async for output in stream]


def test_the_stream_joined_is_the_whole_answer(smol):
    prompt, options = "猫が好き。🦉🦉 猫が", {"n": 2, "seed": 3, "stop": "。🦉🦉", "logprobs": 1}
    (whole,) = tiny.generate(smol, prompt, max_tokens=24, **options)

    async def all_kinds(llm):
        kinds = [SamplingParams(max_tokens=24, output_kind=k, **options) for k in RequestOutputKind]
        return await asyncio.gather(*(collect(llm.generate(prompt, params)) for params in kinds))

    with AsyncLLM(tiny.SMOL) as llm:
        cumulative, deltas, (final,) = asyncio.run(all_kinds(llm))
    assert cumulative[-1].outputs == final.outputs == whole.outputs
    assert len(deltas) > 2
    for sample in whole.outputs:
        own = [each for output in deltas for each in output.outputs if each.index == sample.index]
        assert "".join(each.text for each in own) == sample.text
        assert [entry for each in own for entry in each.logprobs] == sample.logprobs
        assert [each.finish_reason for each in own if each.finished()] == [sample.finish_reason]


def test_abort_and_reusing_an_id(llm):
    async def scenario():
        stream = llm.generate(PROMPT, ENDLESS, "a")
        await anext(stream)
        with pytest.raises(ValueError, match="in use"):
            await anext(llm.generate(PROMPT, ENDLESS, "a"))
        await llm.abort("a")
        assert (await collect(stream))[-1].outputs[0].finish_reason == "abort"
        return (await collect(llm.generate(PROMPT, SamplingParams(ignore_eos=True), "a")))[-1]

    last = asyncio.run(scenario())
    assert (last.request_id, len(last.outputs[0].token_ids)) == ("a", 16)


def test_an_abort_may_come_while_the_prompt_is_being_read(llm):
    async def scenario():
        task = asyncio.create_task(collect(llm.generate(PROMPT, ENDLESS, "a")))
        await asyncio.sleep(0)
        await llm.abort(["a"])
        return await task

    assert asyncio.run(scenario())[-1].outputs[0].finish_reason == "abort"


def test_leaving_a_stream_ends_its_work(llm):
    steps = []
    counted = SamplingParams(
        max_tokens=None, ignore_eos=True, logits_processors=[lambda _, x: steps.append(1) or x]
    )

    async def scenario():
        stream = llm.generate(PROMPT, counted)
        await anext(stream)
        await stream.aclose()
        at_close = len(steps)
        await collect(llm.generate(PROMPT, SamplingParams(ignore_eos=True)))
        assert len(steps) <= at_close + 2

    asyncio.run(scenario())


def test_one_requests_failure_harms_no_other(llm):
    broken = SamplingParams(logits_processors=[lambda output, x: x if len(output) < 3 else 1 / 0])

    async def scenario():
        streams = llm.generate(PROMPT, broken), llm.generate(PROMPT, ENDLESS)
        return await asyncio.gather(*map(collect, streams), return_exceptions=True)

    error, outputs = asyncio.run(scenario())
    assert "ZeroDivisionError" in str(error)
    assert len(outputs[-1].outputs[0].token_ids) == 512 - 20


def test_closing_ends_open_requests(llm):
    async def scenario():
        stream = llm.generate(PROMPT, SamplingParams(n=500, max_tokens=None, ignore_eos=True))
        await anext(stream)
        llm.close()
        await collect(stream)

    with pytest.raises(RuntimeError, match="closed"):
        asyncio.run(scenario())
