"""Tokens and logprobs are bit-identical however a request is run."""

import random

import pytest
from transformers import LlamaConfig

from octavo import SamplingParams
from tests import tiny
from tests.ops.harness import CPU_BACKENDS


def workload(seed):
    rng = random.Random(seed)
    stem = tiny.random_prompt(rng, 300)["prompt_token_ids"]
    prompts, params = [], []
    for i in range(14):
        own = tiny.random_prompt(rng, rng.randint(1, 20))["prompt_token_ids"]
        prompts.append({"prompt_token_ids": stem[: rng.choice([0, 32, 45, 300])] + own})
        sampling = {"seed": i, "top_p": 0.9, "top_k": 50, "n": rng.choice([1, 3])}
        params.append(
            SamplingParams(
                **rng.choice([{"temperature": 0}, sampling]),
                **rng.choice([{}, {"repetition_penalty": 1.3, "frequency_penalty": 0.4}]),
                max_tokens=rng.randint(1, 40),
                logprobs=rng.choice([0, 3]),
                prompt_logprobs=rng.choice([None, 0, 2]),
                stop_token_ids=rng.sample(range(tiny.VOCABULARY), 6),
            )
        )
    return prompts, params


def answers(outputs):
    return [(output.prompt_logprobs, output.outputs) for output in outputs]


def alone(llm, prompts, params):
    runs = zip(prompts, params, strict=True)
    return answers(llm.generate(*each, use_tqdm=False)[0] for each in runs)


@pytest.mark.parametrize("dtype", ["auto", "float32"])
@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_batched_chunked_cached_and_preempted(make_llm, dtype, steps_in_flight):
    prompts, params = workload(steps_in_flight)
    plain = make_llm(dtype=dtype, enforce_eager=True, enable_prefix_caching=False, max_num_seqs=1)
    expected = alone(plain, prompts, params)
    preemptions = cached = 0
    for options in (
        {},
        {"max_num_batched_tokens": 13, "block_size": 32},
        {"num_gpu_blocks_override": 24},
        {"num_gpu_blocks_override": 24, "enable_prefix_caching": False, "enforce_eager": True},
    ):
        llm = make_llm(dtype=dtype, **options)
        llm._engine.executor.steps_in_flight = steps_in_flight
        for _ in range(2):
            outputs = llm.generate(prompts, params, use_tqdm=False)
            assert answers(outputs) == expected, options
            cached += sum(output.num_cached_tokens for output in outputs)
        scheduler = llm._engine.scheduler
        assert scheduler.cache.pool.available == scheduler.cache.pool.size
        preemptions += scheduler.preemptions
    assert preemptions and cached


@pytest.mark.parametrize("level", CPU_BACKENDS[:-1], ids=str)
def test_at_the_lower_levels(make_llm, level):
    prompts, params = workload(3)
    with level.selected():
        batched = make_llm(max_num_batched_tokens=29).generate(prompts, params, use_tqdm=False)
        assert answers(batched) == alone(make_llm(), prompts, params)


def test_on_a_real_model(smol):
    texts = ["The capital of France is", "def fibonacci(n):", "Once upon a time " * 20]
    params = [SamplingParams(seed=7, max_tokens=10, logprobs=2, prompt_logprobs=1)] * 3
    assert answers(smol.generate(texts, params, use_tqdm=False)) == alone(smol, texts, params)


def test_a_request_that_turns_to_nan_spoils_no_page_that_another_shares(make_llm, tmp_path):
    model = tiny.save_model(tmp_path, LlamaConfig(**tiny.LLAMA | {"tie_word_embeddings": False}))
    model.model.embed_tokens.weight.data[100] = float("nan")
    model.save_pretrained(tmp_path)
    llm, stem = make_llm(tmp_path, max_num_batched_tokens=18), list(range(3, 35))
    with pytest.raises(RuntimeError, match="not finite"):
        tiny.generate(llm, {"prompt_token_ids": [*stem, 100, *[7] * 20]})
    (after,), (fresh,) = (
        tiny.generate(each, {"prompt_token_ids": [*stem, 5]}, temperature=0, logprobs=1)
        for each in (llm, make_llm(tmp_path))
    )
    assert after.num_cached_tokens == 32 and after.outputs[0].logprobs == fresh.outputs[0].logprobs
