"""Speculation changes no bit of an answer."""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig

from octavo import LLM, SamplingParams, StructuredOutputsParams
from octavo.frontend.client import launch
from octavo.runner.forward_pass import ForwardPass
from octavo.runner.speculation.draft_model import DraftModel
from tests import tiny
from tests.models.test_families import FAMILIES
from tests.ops.harness import GPU_BACKENDS
from tests.runner.test_same_answer import workload

NGRAM = {"method": "ngram", "prompt_lookup_min": 1, "disable_by_batch_size": 1000}
PROMPT = tiny.random_prompt(random.Random(0), 20)


@pytest.fixture(scope="module")
def draft(tiny_llama, tmp_path_factory):
    """The model itself, disturbed so that it is often wrong, and made cheap by quantising."""
    model, folder = (
        AutoModelForCausalLM.from_pretrained(tiny_llama),
        tmp_path_factory.mktemp("draft"),
    )
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.005 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return {"model": str(folder), "quantization": "int8", "disable_by_batch_size": 1000}


def run(llm, prompts, params):
    """The answers, and how many drafts they say were accepted."""
    outputs = llm.generate(prompts, params, use_tqdm=False)
    samples = [sample for output in outputs for sample in output.outputs]
    plain = [replace(sample, num_accepted_draft_tokens=0) for sample in samples]
    accepted = sum(sample.num_accepted_draft_tokens for sample in samples)
    return (plain, [output.prompt_logprobs for output in outputs]), accepted


@pytest.mark.parametrize("method", ["ngram", "model"])
@pytest.mark.parametrize("ranks", [{}, {"tensor_parallel_size": 2}], ids=str)
def test_greedy_or_seeded_chunked_and_preempted(make_llm, draft, method, ranks, threaded_ranks):
    prompts, params = workload(1)
    for each in params[::2]:  # Few tokens, so that n-grams recur.
        each.allowed_token_ids = [5, 6, 7]
    options = {"dtype": "float32", "max_num_batched_tokens": 77, "num_gpu_blocks_override": 23}
    config = NGRAM if method == "ngram" else draft
    llm = make_llm(speculative_config=config, **options, **ranks)
    llm._engine.executor.steps_in_flight = 2
    found, accepted = run(llm, prompts, params)
    assert found == run(make_llm(**options, **ranks), prompts, params)[0]
    stats = llm._engine.stats()
    assert stats.draft_tokens > stats.accepted_drafts == accepted > 20
    assert stats.preemptions and not stats.pages_held


def test_a_proposer_sees_each_steps_states_and_tokens_before_it_drafts(
    make_llm, tiny_llama, draft, monkeypatch
):
    states, seen, asked = {}, set(), []

    class Watching(DraftModel):
        def observe(self, plan, hidden):
            super().observe(plan, hidden)
            seen.update(plan.seq_indices)
            if plan.sampled:  # One sequence at a time, and the first of its sampled tokens.
                row = plan.counts[0] - 1 - plan.drafts[0]
                position = plan.starts[0] + row
                token = self._table.tokens[plan.seq_indices[0], position + 1].item()
                states[position] = hidden[row].clone(), token

        def propose(self, plan):
            seen.difference_update(admission.seq_index for admission in plan.admissions)
            if any(plan.drafts):
                asked.append(plan.seq_indices[0] in seen)
            super().propose(plan)

    monkeypatch.setattr("octavo.runner.speculation.choice.DraftModel", Watching)
    llm = make_llm(speculative_config=draft, dtype="float32")
    scheduler, step = llm._engine.scheduler, llm._engine.step

    def step_and_preempt_once():
        deltas = step()
        if asked and not scheduler.preemptions:
            scheduler.preempt(*scheduler.running)
        return deltas

    llm._engine.step = step_and_preempt_once
    (output,) = tiny.generate(llm, PROMPT, temperature=0, max_tokens=30, ignore_eos=True)
    tokens = output.prompt_token_ids + output.outputs[0].token_ids
    model = AutoModelForCausalLM.from_pretrained(tiny_llama).model
    expected = model(torch.tensor([tokens])).last_hidden_state[0]
    assert scheduler.preemptions and len(asked) > 1 and all(asked)
    for position, (hidden, token) in states.items():
        torch.testing.assert_close(hidden, expected[position], atol=1e-3, rtol=0)
        assert token == tokens[position + 1]


def test_with_windows_in_a_pipeline(tmp_path, make_llm, threaded_ranks):
    tiny.save_model(tmp_path, AutoConfig.for_model("gemma2", **FAMILIES["gemma2"]))
    params = SamplingParams(seed=1, allowed_token_ids=[5, 6], max_tokens=90, logprobs=1)
    llm = make_llm(tmp_path, speculative_config=NGRAM, pipeline_parallel_size=2)
    found, accepted = run(llm, [PROMPT] * 2, params)
    assert accepted and found == run(make_llm(tmp_path), [PROMPT] * 2, params)[0]


@pytest.mark.gpu
def test_on_a_gpu(make_llm, tiny_llama, draft):
    with GPU_BACKENDS[0].selected() as gpu:
        small = {"max_num_seqs": 2, "max_num_batched_tokens": 16, "num_gpu_blocks_override": 16}
        config = draft | {"quantization": None}
        llm = make_llm(device=gpu.device, dtype="float32", speculative_config=config, **small)
        model = AutoModelForCausalLM.from_pretrained(tiny_llama)
        tiny.assert_matches_transformers(llm, model, PROMPT, max_tokens=6)
        assert llm._engine.stats().accepted_drafts


def test_a_real_model_with_stops_and_grammars(smol):
    text = "red green blue white black, red green blue white black, red green blue white black, red"
    shape = StructuredOutputsParams(regex="( green blue white black, red){2} green blue pink")
    params = [
        SamplingParams(temperature=0, max_tokens=24, logprobs=1, **options)
        for options in ({"stop": "ck, red green"}, {"structured_outputs": shape})
    ]
    with LLM(tiny.SMOL, speculative_config={"method": "ngram"}) as llm:
        found, accepted = run(llm, [text] * 2, params)
    assert accepted > 8 and found == run(smol, [text] * 2, params)[0]


def test_drafting_backs_off_when_it_fails_or_the_batch_is_large(make_llm, tmp_path, monkeypatch):
    passes, run = [], ForwardPass.run
    monkeypatch.setattr(ForwardPass, "run", lambda *a: passes.append(1) or run(*a))
    monkeypatch.setattr(launch, "Engine", partial(launch.Engine, clock=passes.__len__))
    tiny.save_model(tmp_path, LlamaConfig(**tiny.LLAMA | {"hidden_size": 12}))
    llm = make_llm(speculative_config={"model": str(tmp_path)})
    tiny.generate(llm, PROMPT, temperature=0, max_tokens=200, ignore_eos=True)
    assert 0 < llm._engine.stats().draft_tokens < 20

    llm = make_llm(speculative_config=NGRAM | {"disable_by_batch_size": 4})
    tiny.generate(llm, [[5, 5]] * 4, allowed_token_ids=[5], max_tokens=30)
    assert llm._engine.stats().draft_tokens == 0
    (output,) = tiny.generate(llm, [[5, 5]], allowed_token_ids=[5], max_tokens=100)
    assert output.outputs[0].num_accepted_draft_tokens > 70


def test_what_cannot_work_is_refused_at_start_up(make_llm, draft, tmp_path):
    tiny.save_model(tmp_path / "other", LlamaConfig(**tiny.LLAMA | {"vocab_size": 99}))
    tiny.save_model(tmp_path / "windows", AutoConfig.for_model("mistral", **FAMILIES["mistral"]))
    for config, options, message in [
        ({}, {}, "either"),
        ({"method": "eagle"}, {}, "eagle"),
        (NGRAM | {"num_speculative_token": 3}, {}, "unknown field"),
        ({"model": str(tmp_path / "other")}, {}, "same vocabulary"),
        (draft, {"pipeline_parallel_size": 2}, "pipeline"),
        (draft, {"model": tmp_path / "windows"}, "sliding window"),
    ]:
        with pytest.raises(ValueError, match=message):
            make_llm(speculative_config=config, **options)
    with pytest.raises(ValueError, match="nothing to draft"):
        make_llm(runner="pooling", speculative_config={"method": "ngram"})
