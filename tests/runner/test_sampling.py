import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from octavo import SamplingParams
from tests import tiny

PROMPT = tiny.random_prompt(random.Random(0), 20)


@pytest.fixture
def llm(make_llm):
    return make_llm(dtype="float32")


def greedy(llm, **params):
    return tiny.generate(llm, PROMPT, **{"temperature": 0, "max_tokens": 30} | params)[0].outputs[0]


def test_repetition_penalty_is_transformers(llm, tiny_llama):
    ids = torch.tensor([PROMPT["prompt_token_ids"]])
    model = AutoModelForCausalLM.from_pretrained(tiny_llama)
    expected = model.generate(ids, do_sample=False, repetition_penalty=1.7, max_new_tokens=30)
    actual = greedy(llm, repetition_penalty=1.7).token_ids
    assert actual == expected[0, 20:].tolist() != greedy(llm).token_ids


def test_presence_and_frequency_follow_their_formula(llm):
    def by_hand(output, logits):
        counts = torch.tensor(output, dtype=torch.long).bincount(minlength=len(logits))
        return logits - 0.7 * counts + 2.0 * (counts > 0)

    ours = greedy(llm, presence_penalty=-2.0, frequency_penalty=0.7).token_ids
    assert ours == greedy(llm, logits_processors=[by_hand]).token_ids != greedy(llm).token_ids


def test_logprobs_come_from_before_any_edit(llm):
    edited = greedy(llm, logit_bias={9: 100}, logprobs=2, max_tokens=1)
    plain = greedy(llm, logprobs=2, max_tokens=1).logprobs[0]
    assert edited.token_ids == [9]
    assert list(edited.logprobs[0]) == [9, *plain]
    assert edited.logprobs[0][9].rank > 2
    assert edited.cumulative_logprob == edited.logprobs[0][9].logprob


def test_allowed_tokens(llm):
    assert set(greedy(llm, allowed_token_ids=[5, 6], temperature=50).token_ids) == {5, 6}


def test_stop_tokens_eos_and_min_tokens(llm):
    eos = {"logit_bias": {2: 100}}
    assert (greedy(llm, **eos).token_ids, greedy(llm, **eos).stop_reason) == ([2], None)
    assert greedy(llm, **eos, ignore_eos=True).token_ids == [2] * 30
    assert greedy(llm, **eos, min_tokens=4).token_ids.index(2) == 4
    stopped = greedy(llm, logit_bias={7: 100}, stop_token_ids=[7], ignore_eos=True)
    assert (stopped.token_ids, stopped.finish_reason, stopped.stop_reason) == ([7], "stop", 7)


def test_a_processor_may_ask_for_the_prompt(llm):
    def copy(prompt, output, logits):
        return logits.index_fill(0, torch.tensor(prompt[len(output)]), 1e9)

    copied = greedy(llm, logits_processors=[copy], max_tokens=20)
    assert copied.token_ids == PROMPT["prompt_token_ids"]


def test_a_processor_may_have_optional_arguments_and_must_return_logits(llm):
    assert greedy(llm, logits_processors=[lambda _, x, scale=1.0: x * scale]) == greedy(llm)
    with pytest.raises(RuntimeError, match="211 logits"):
        greedy(llm, logits_processors=[lambda _, x: x.max()])


def test_sample_i_uses_seed_plus_i(llm):
    (output,) = tiny.generate(llm, PROMPT, n=3, seed=10)
    singles = [tiny.generate(llm, PROMPT, seed=10 + i)[0].outputs[0].token_ids for i in range(3)]
    assert [sample.token_ids for sample in output.outputs] == singles
    assert singles[0] != singles[1]


def test_the_engine_seed_governs_unseeded_requests(make_llm):
    def samples(seed):
        return [o.outputs[0].token_ids for o in tiny.generate(make_llm(seed=seed), [PROMPT] * 2)]

    first = samples(1)
    assert first == samples(1) != samples(2)
    assert first[0] != first[1]


def test_bad_words(smol):
    def text(**params):
        options = SamplingParams(temperature=0, max_tokens=6, **params)
        return smol.generate("The largest city in the US is", options)[0].outputs[0].text

    assert "New York" in text()
    assert "New York" not in text(bad_words=["New York"])
    assert "New" not in text(bad_words=["New"])


def test_scoring_a_long_prompt_never_holds_all_its_logits(make_llm, monkeypatch):
    overrides = {"vocab_size": 50_000, "max_position_embeddings": 8192}
    llm = make_llm(load_format="dummy", hf_overrides=overrides, max_num_batched_tokens=8192)
    model, rows = llm._engine.executor.runner.model, []
    logits = model.logits
    monkeypatch.setattr(model, "logits", lambda x: rows.append(len(x)) or logits(x))
    prompt = tiny.random_prompt(random.Random(0), 8000)
    (output,) = tiny.generate(llm, prompt, prompt_logprobs=0, max_tokens=0)
    assert len(output.prompt_logprobs) == 8000 and output.outputs[0].token_ids == []
    assert max(rows) * 50_000 * 4 <= 32 << 20
