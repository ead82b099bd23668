"""The four kinds of logprobs, against transformers' own processors in float64."""

import pytest
import torch
from transformers import generation

from octavo import BeamSearchParams, SamplingParams
from tests import tiny
from tests.training.models import PROMPTS, SMALL

SETTINGS = [
    {},
    {"temperature": 0.6},
    {"temperature": 0, "logit_bias": {5: 3.0}},
    {"temperature": 1.3, "top_k": 4},
    {"temperature": 0.8, "top_p": 0.6, "repetition_penalty": 1.5},
    {"min_p": 0.2, "logit_bias": {5: 3.0}},
    {"temperature": 2, "min_p": 0.1, "top_k": 30, "top_p": 0.7},
    {"temperature": 0.5, "allowed_token_ids": [7, 9, 11]},
]
COMMON = {"seed": 3, "logprobs": 20, "prompt_logprobs": 0, "max_tokens": 6, "ignore_eos": True}
MODES = "raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"


def processed(logits, tokens, params):
    scores, tokens = logits[None].clone(), torch.tensor([tokens])
    scores = generation.RepetitionPenaltyLogitsProcessor(float(params.repetition_penalty))(
        tokens, scores
    )
    for token, bias in (params.logit_bias or {}).items():
        scores[0, token] += bias
    if allowed := params.allowed_token_ids:
        scores[0, [token not in allowed for token in range(len(logits))]] = -torch.inf
    if params.temperature:
        for warper in (
            generation.TemperatureLogitsWarper(float(params.temperature)),
            generation.MinPLogitsWarper(params.min_p),
            generation.TopKLogitsWarper(params.top_k if params.top_k > 0 else len(logits)),
            generation.TopPLogitsWarper(params.top_p),
        ):
            scores = warper(tokens, scores)
    return scores[0]


def assert_values_follow(mode, llm, model):
    each = [SamplingParams(**COMMON, **settings) for settings in SETTINGS]
    outputs = llm.generate([PROMPTS[1]] * len(each), each, use_tqdm=False)
    for output, params in zip(outputs, each, strict=True):
        prompt, sample = output.prompt_token_ids, output.outputs[0]
        tokens = prompt + sample.token_ids
        with torch.no_grad():
            logits = model(torch.tensor([tokens])).logits[0].double()
        for place, entries in enumerate(sample.logprobs, len(prompt)):
            row = logits[place - 1]
            row = processed(row, tokens[:place], params) if "processed" in mode else row
            row = row.log_softmax(0) if "logprobs" in mode else row
            found = torch.tensor([entry.logprob for entry in entries.values()]).double()
            torch.testing.assert_close(found, row[list(entries)], atol=1e-4, rtol=0)
            assert entries[tokens[place]].rank == 1 + (row > row[tokens[place]]).sum()
        own = output.prompt_logprobs[1][prompt[1]].logprob
        assert own == pytest.approx(logits[0].log_softmax(0)[prompt[1]].item(), abs=1e-4)
    return each, outputs


@pytest.mark.parametrize("mode", MODES)
def test_values_are_right_and_the_same_in_any_batch(mode, pairs, make_llm):
    pair = pairs("llama")
    llm = make_llm(pair.new, dtype="float32", logprobs_mode=mode, **SMALL)
    for params, output in zip(*assert_values_follow(mode, llm, pair.trained), strict=True):
        assert llm.generate(PROMPTS[1], params, use_tqdm=False)[0].outputs == output.outputs


def test_the_mode_changes_no_token_and_no_ranking(make_llm):
    def results(mode):
        llm = make_llm(logprobs_mode=mode, **SMALL)
        each = [SamplingParams(**COMMON, **settings) for settings in SETTINGS]
        each.append(SamplingParams(seed=1, temperature=0.7, best_of=3, logprobs=1, top_k=5))
        *plain, best = llm.generate([PROMPTS[1]] * len(each), each, use_tqdm=False)
        beams = llm.beam_search(PROMPTS[1], BeamSearchParams(beam_width=2, max_tokens=4))
        return [output.outputs[0].token_ids for output in plain], best.outputs, beams

    assert results("processed_logits") == results("raw_logprobs")


def test_drafts_change_no_processed_logprob(make_llm):
    def samples(**options):
        llm = make_llm(logprobs_mode="processed_logprobs", **SMALL, **options)
        settings = {"temperature": 0.7, "top_p": 0.9, "presence_penalty": 0.3, "max_tokens": 24}
        settings |= {"allowed_token_ids": [7, 9], "seed": 1, "logprobs": 2}
        return tiny.generate(llm, {"prompt_token_ids": [7, 9, 9] * 5}, **settings)[0].outputs[0]

    drafted = samples(speculative_config={"method": "ngram", "num_speculative_tokens": 3})
    assert drafted.num_accepted_draft_tokens
    assert drafted.logprobs == samples().logprobs
