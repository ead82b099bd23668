"""Beam search against transformers', and best_of."""

import random

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from octavo import BeamSearchParams, SamplingParams
from tests import tiny
from tests.models.test_families import FAMILIES

PROMPTS = [tiny.random_prompt(random.Random(n), n) for n in (1, 16, 29)]


def transformers_beams(model, prompt, stops, **options):
    tokens = torch.tensor([prompt["prompt_token_ids"]])
    found = model.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        num_beams=4,
        num_return_sequences=4,
        max_new_tokens=20,
        eos_token_id=stops,
        pad_token_id=0,
        return_dict_in_generate=True,
        output_scores=True,
        **options,
    )
    lengths = tokens.shape[1] + (found.beam_indices >= 0).sum(1)
    beams = [beam[:length].tolist() for beam, length in zip(found.sequences, lengths, strict=True)]
    return beams, found.sequences_scores.tolist()


@pytest.mark.parametrize(("penalty", "least"), [(1.0, 0), (0.0, 0), (2.0, 0), (0.5, 4)])
def test_beams_and_their_scores_are_those_of_transformers(make_llm, tiny_llama, penalty, least):
    model, stops = AutoModelForCausalLM.from_pretrained(tiny_llama), list(range(2, 211, 12))
    options = {"length_penalty": penalty, "min_tokens": least, "stop_token_ids": stops}
    llm, endings = make_llm(dtype="float32"), set()
    outputs = tiny.generate(
        llm, PROMPTS, n=4, use_beam_search=True, max_tokens=20, logprobs=0, **options
    )
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        beams, scores = transformers_beams(
            model, prompt, stops, length_penalty=penalty, min_new_tokens=least
        )
        assert [output.prompt_token_ids + beam.token_ids for beam in output.outputs] == beams
        own = [beam.cumulative_logprob / len(beam.token_ids) ** penalty for beam in output.outputs]
        assert own == pytest.approx(scores, abs=2e-3)
        endings |= {beam.finish_reason for beam in output.outputs}
    assert ("length" if penalty > 1 else "stop") in endings


def test_the_same_beams_with_windows_few_pages_few_slots_and_ranks(
    tmp_path, make_llm, threaded_ranks
):
    model = tiny.save_model(tmp_path, AutoConfig.for_model("gemma2", **FAMILIES["gemma2"]))
    params = BeamSearchParams(beam_width=4, max_tokens=20)
    expected = make_llm(tmp_path, dtype="float32").beam_search(PROMPTS, params)
    beams, _ = transformers_beams(model, PROMPTS[2], [2])
    assert [beam.tokens for beam in expected[2].sequences] == beams
    for options in (
        {"num_gpu_blocks_override": 9, "enable_prefix_caching": False},
        {"max_num_seqs": 3, "speculative_config": {"method": "ngram"}},
        {"pipeline_parallel_size": 2},
    ):
        llm = make_llm(tmp_path, dtype="float32", **options)
        assert llm.beam_search(PROMPTS, params) == expected
        assert llm._engine.stats().pages_held == 0


def test_best_of_keeps_the_likeliest_samples(make_llm):
    llm = make_llm()
    (every,) = tiny.generate(llm, PROMPTS[1], n=6, seed=3, logprobs=0)
    (best,) = tiny.generate(llm, PROMPTS[1], n=2, best_of=6, seed=3)
    ranked = sorted(every.outputs, key=lambda sample: -sample.cumulative_logprob)
    assert [(s.index, s.token_ids, s.logprobs) for s in best.outputs] == [
        (index, sample.token_ids, None) for index, sample in enumerate(ranked[:2])
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"n": 3, "best_of": 2},
        {"temperature": 0, "best_of": 2},
        {"length_penalty": 2},
        {"use_beam_search": True, "stop": "x"},
        {"use_beam_search": True, "repetition_penalty": 1.1},
        {"use_beam_search": True, "n": 1000},
    ],
)
def test_what_cannot_be_honoured_is_refused(options):
    with pytest.raises(ValueError) as caught:
        SamplingParams(**options)
    assert caught.value.field == list(options)[-1]
