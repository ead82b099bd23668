"""The settings that a model is saved with, against transformers' `generate`."""

import inspect
import json
import random
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from transformers.models.whisper import generation_whisper

from octavo import SamplingParams
from octavo.frontend import generation_config
from octavo.frontend.transcription import Transcription
from tests import tiny, tiny_media

TEXTS = ["A", "The tide comes in twice a day, and goes out as often.", "Fog at nine."]
PROMPTS = [tiny.random_prompt(random.Random(seed), 4 + 3 * seed) for seed in range(3)]
GREEDY = {"do_sample": False, "temperature": 0.7, "max_new_tokens": 12}
CNN = {
    "num_beams": 4,
    "length_penalty": 2.0,
    "early_stopping": True,
    "no_repeat_ngram_size": 3,
    "min_length": 6,
    "max_length": 16,
    "forced_bos_token_id": 1,
    "forced_eos_token_id": 2,
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("llama"), tiny_media.byte_tokenizer("<end>")
    tokenizer.save_pretrained(folder)
    config = transformers.LlamaConfig(**tiny.LLAMA | {"vocab_size": len(tokenizer)})
    return folder, tiny.save_model(folder, config)


@pytest.fixture(scope="module")
def bart(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bart")
    model, tokenizer = tiny_media.save_bart(folder)
    model.final_logits_bias[0, 2] += 2.5  # Beams then end at many lengths.
    model.save_pretrained(folder)
    return folder, model, tokenizer


@pytest.fixture
def saved_with(make_llm, tmp_path):
    def load(source, settings, file="generation_config.json", **options):
        folder = shutil.copytree(source, tmp_path / "model", dirs_exist_ok=True)
        values = json.loads((folder / file).read_text()) | settings
        (folder / "generation_config.json").unlink()
        (folder / file).write_text(json.dumps(values))
        return make_llm(folder, **{"dtype": "float32", "skip_tokenizer_init": False} | options)

    return load


def tokens_of(output):
    return output.prompt_token_ids + output.outputs[0].token_ids


def theirs(model, prompt, **settings):
    return model.generate(torch.tensor([prompt["prompt_token_ids"]]), **settings)[0].tolist()


def test_every_key_that_transformers_reads_is_classified():
    keys = set(vars(transformers.GenerationConfig()))
    source = inspect.getsource(generation_whisper)
    keys |= set(re.findall(r'generation_config(?:\.|, ")([a-z]\w+)', source)) - {"json"}
    assert keys > {"top_h", "language", "no_speech_threshold"}
    assert keys - generation_config.KNOWN == set()
    assert not generation_config.INERT & generation_config.APPLIED


def test_each_setting_of_a_decoder_gives_transformers_answer(llama, saved_with):
    folder, model = llama
    plain = [theirs(model, prompt, **GREEDY) for prompt in PROMPTS]
    new = plain[0][4:]
    for settings in [
        {},
        {"no_repeat_ngram_size": 1},
        {"suppress_tokens": new[1:3]},
        {"begin_suppress_tokens": new[:2]},
        {"bad_words_ids": [new[2:4], [plain[1][8]], [plain[2][9], plain[2][10]]]},
        {"eos_token_id": [2, new[1]], "min_length": 8},
        {"eos_token_id": [2, new[1]], "min_new_tokens": 4},
        {"max_new_tokens": None, "max_length": 13, "forced_eos_token_id": 2},
        {"forced_eos_token_id": 2},
        {"num_beams": 3, "no_repeat_ngram_size": 1, "suppress_tokens": new},
    ]:
        outputs = saved_with(folder, GREEDY | settings).generate(PROMPTS, use_tqdm=False)
        expected = [theirs(model, prompt, **GREEDY | settings) for prompt in PROMPTS]
        assert list(map(tokens_of, outputs)) == expected, settings
        assert (expected != plain) == bool(settings)
        if "forced_eos_token_id" in settings:
            assert outputs[0].outputs[0].finish_reason == "length"


def test_rules_hold_among_drafts_and_in_another_rank(llama, saved_with, threaded_ranks):
    folder, model = llama
    settings = GREEDY | {"no_repeat_ngram_size": 1, "forced_eos_token_id": 2}
    expected = [theirs(model, prompt, **settings) for prompt in PROMPTS]
    for options in {"speculative_config": {"model": str(folder)}}, {"pipeline_parallel_size": 2}:
        outputs = saved_with(folder, settings, **options).generate(PROMPTS, use_tqdm=False)
        assert list(map(tokens_of, outputs)) == expected


def test_a_length_alone_costs_the_sampler_nothing(llama, saved_with, monkeypatch):
    monkeypatch.delattr("octavo.runner.sampling.sampler.LogitEdits")
    (output,) = saved_with(llama[0], {"max_length": 9, "do_sample": False}).generate(
        PROMPTS[0], use_tqdm=False
    )
    assert len(tokens_of(output)) == 9


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"early_stopping": False},
        {"early_stopping": "never", "length_penalty": 1.0},
        {"min_length": 16, "no_repeat_ngram_size": 2},
        {"max_length": None, "min_length": None, "max_new_tokens": 9, "min_new_tokens": 8},
        {"num_beams": 1, "do_sample": False, "min_length": 16, "no_repeat_ngram_size": 2},
    ],
    ids=str,
)
def test_bart_with_the_settings_of_a_summariser(bart, saved_with, changes):
    folder, model, tokenizer = bart
    outputs = saved_with(folder, CNN | changes).generate(TEXTS, use_tqdm=False)
    for text, output in zip(TEXTS, outputs, strict=True):
        source = tokenizer(text, return_tensors="pt").input_ids
        assert [tokens_of(output)] == model.generate(source, **CNN | changes).tolist()


WHISPER = {
    "lang_to_id": {"<|en|>": 10, "<|de|>": 11, "<|fr|>": 12},
    "task_to_id": {"transcribe": 13, "translate": 14},
    "is_multilingual": True,
    "no_timestamps_token_id": 210,
    "max_length": 9,
    "_from_model_config": False,
}


def test_whisper_takes_the_language_and_task_that_it_was_saved_with(saved_with, tmp_path):
    _, extractor = tiny_media.save_whisper(source := tmp_path / "whisper")
    samples = np.random.default_rng(0).integers(-9000, 9000, 16000, np.int16)
    features = extractor(samples / 32768, sampling_rate=16000, return_tensors="pt").input_features
    file, answers = tiny_media.recording(samples, 16000), set()
    for settings, language in [
        ({"language": "german", "task": "translate"}, None),
        ({"language": "<|fr|>"}, None),
        ({"language": "fr", "task": "translate"}, "en"),
        ({"task": "translate"}, None),
        ({"forced_decoder_ids": [[1, 12], [2, 14], [3, 210]], "suppress_tokens": [77]}, None),
        ({"forced_decoder_ids": [[1, None], [2, 13]], "num_beams": 3}, None),
    ]:
        llm = saved_with(source, WHISPER | settings, skip_tokenizer_init=True)
        work = Transcription(llm.requests.processor, file, language, "")
        detected = [llm.generate(*job, use_tqdm=False)[0] for job in work.detection()]
        work.begin(detected, llm.requests.defaults, temperature=0)
        (job,) = work.jobs()
        model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(tmp_path / "model")
        (expected,) = model.generate(features, language=language, return_dict_in_generate=True)[0]
        assert tokens_of(llm.generate(*job, use_tqdm=False)[0]) == expected.tolist(), settings
        if "language" in settings and not language:
            (output,) = tiny.generate(llm, job[0] | {"prompt_token_ids": []}, max_tokens=1)
            assert output.prompt_token_ids == expected[:4].tolist()
        answers.add(tuple(expected[:3].tolist()))
    assert len(answers) >= 4
    with pytest.raises(ValueError, match="sets return_timestamps=True"):
        saved_with(source, WHISPER | {"return_timestamps": True}, skip_tokenizer_init=True)


def test_stop_strings(llama, saved_with):
    folder = llama[0]
    llm = saved_with(folder, {"stop_strings": ["aa", "<end>"], "max_new_tokens": 9})
    for spelling, text, count in ("a", "", 2), ("<end>", "", 1), ("b", "b" * 9, 9):
        bias = {llm.get_tokenizer().convert_tokens_to_ids(spelling): 100}
        params = SamplingParams(**llm.requests.defaults.fill_in({"logit_bias": bias}))
        (sample,) = llm.generate("Hi", params, use_tqdm=False)[0].outputs
        assert (sample.text, len(sample.token_ids)) == (text, count)
    with pytest.raises(ValueError, match=r"stop_strings=.* \(with no tokenizer\)"):
        saved_with(folder, {"stop_strings": "a"}, skip_tokenizer_init=True)


def test_a_request_wins_over_what_it_contradicts(llama, saved_with):
    settings = {"do_sample": False, "temperature": 0.5, "max_length": 6, "no_repeat_ngram_size": 1}
    llm = saved_with(llama[0], settings)
    fill_in = llm.requests.defaults.fill_in
    asked = [{}, {"top_p": 1}, {"temperature": 0.9}, {"n": 2}, {"top_k": 5}]
    assert [fill_in(given)["temperature"] for given in asked] == [0, 0, 0.9, 0.5, 0.5]
    with pytest.raises(ValueError, match="max_length=6; set max_tokens"):
        llm.generate(PROMPTS[1])
    params = SamplingParams(**fill_in({"max_tokens": 3, "allowed_token_ids": [7]}))
    assert llm.generate(PROMPTS[1], params, use_tqdm=False)[0].outputs[0].token_ids == [7] * 3


def test_an_older_model_keeps_its_settings_in_config_json(llama, saved_with):
    settings = {"max_length": 20, "top_k": 50, "top_p": 0.5, "repetition_penalty": 1.2}
    params = saved_with(llama[0], settings, "config.json").get_default_sampling_params()
    assert params == SamplingParams(top_p=0.5, repetition_penalty=1.2)


@pytest.mark.parametrize(
    "settings",
    [
        {"top_h": 0.4, "do_sample": True},
        {"typical_p": 0.9},
        {"sequence_bias": [[[5], 2.0]]},
        {"watermarking_config": {"bias": 2.0}},
        {"penalty_alpha": 0.6, "top_k": 4},
        {"do_sample": True, "num_beams": 2},
        {"repetition_penalty": 1.3, "num_beams": 2},
        {"forced_bos_token_id": 1},
    ],
    ids=str,
)
def test_the_rest_is_refused_with_a_cure_that_works(llama, saved_with, settings):
    with pytest.raises(ValueError, match=f"sets {next(iter(settings))}=") as caught:
        saved_with(llama[0], settings)
    cure = json.loads(re.search(r"override_generation_config as (\{.*?\})", str(caught.value))[1])
    saved_with(llama[0], settings, override_generation_config=cure)


def test_the_options_replace_the_file(llama, saved_with):
    settings = {"top_h": 0.4, "top_p": 0.5, "eos_token_id": 9, "forced_bos_token_id": 1}
    options = {"generation_config": "vllm", "override_generation_config": {"top_k": 3}}
    llm = saved_with(llama[0], settings, **options)
    assert llm.get_default_sampling_params() == SamplingParams(top_k=3)
    assert tiny.generate(llm, "Hi", logit_bias={9: 100})[0].outputs[0].token_ids == [9]
    with pytest.raises(ValueError, match="no setting top_pp; did you mean top_p"):
        saved_with(llama[0], {}, override_generation_config={"top_pp": 1})
    saved_with(llama[0], {"top_h": 0.4}, runner="pooling")
    with pytest.raises(ValueError, match="suppress_tokens has token id 999"):
        saved_with(llama[0], {"suppress_tokens": [999]})
