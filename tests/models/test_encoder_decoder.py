"""BART and Whisper, against transformers."""

import json
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

from octavo import LLM, BeamSearchParams, SamplingParams
from octavo.models.encoder_decoder import EncoderDecoder
from tests import tiny, tiny_media
from tests.ops.harness import GPU_BACKENDS

SCORED = {"temperature": 0, "logprobs": 3, "prompt_logprobs": 3, "ignore_eos": True}
TEXTS = ["A", "The tide comes in twice a day, and goes out as often.", "Fog at nine."]
# The last has more tokens for the decoder than for the encoder.
PROMPTS = [*TEXTS, {"encoder_prompt": "Hi", "decoder_prompt": "A start that is longer than that"}]
ARTICLE = (
    "The lighthouse on Skerry Point will be switched off in March after 140 years, the harbour "
    "board said on Monday. Ships now navigate by satellite, and the lamp costs 90,000 pounds a "
    "year to run. Local fishermen have started a petition to keep it lit, saying that small boats "
    "still rely on it in fog. The board plans to turn the tower into a museum."
)


@pytest.fixture(scope="module")
def bart(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bart")
    return folder, tiny_media.save_bart(folder)[0]


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    return folder, *tiny_media.save_whisper(folder)


@pytest.fixture
def load(make_llm, bart):
    usual = {"skip_tokenizer_init": False, "dtype": "float32", "num_gpu_blocks_override": 128}
    return lambda folder=bart[0], **options: make_llm(folder, **usual | options)


@pytest.fixture
def encodings():
    write = EncoderDecoder.write_source
    with mock.patch.object(EncoderDecoder, "write_source", autospec=True, side_effect=write) as spy:
        yield spy


def worst_error(llm, model, prompts=PROMPTS, max_tokens=20):
    return max(
        tiny.logprob_errors(o, model, input_ids=torch.tensor([o.encoder_prompt_token_ids])).max()
        for o in tiny.generate(llm, prompts, max_tokens=max_tokens, **SCORED)
    )


def heard(audio, tokens=()):
    return {"prompt_token_ids": list(tokens), "multi_modal_data": {"audio": audio}}


def noise(seed, length=9000):
    return np.random.default_rng(seed).uniform(-0.5, 0.5, length).astype(np.float32)


def spectrum(extractor, samples):
    return extractor(samples, sampling_rate=16000, return_tensors="pt").input_features


@pytest.mark.parametrize("options", [{}, {"attention_backend": "torch"}], ids=str)
def test_bart_matches_transformers(load, bart, options):
    assert worst_error(load(max_num_batched_tokens=7, **options), bart[1]) < 2e-3


def test_bart_with_other_settings(load, tmp_path):
    model, _ = tiny_media.save_bart(tmp_path, scale_embedding=True, activation_function="relu")
    assert worst_error(load(tmp_path), model) < 2e-3


def test_bart_saved_without_its_head(load, tmp_path):
    model, _ = tiny_media.save_bart(tmp_path)
    model.model.save_pretrained(tmp_path)
    model.final_logits_bias.zero_()
    assert worst_error(load(tmp_path), model, TEXTS) < 2e-3


def test_bart_from_a_sharded_state(load, bart, tmp_path):
    load().save_sharded_state(tmp_path / "state")
    assert worst_error(load(tmp_path / "state", load_format="sharded_state"), bart[1]) < 2e-3


def test_whisper_matches_transformers(load, whisper):
    folder, model, extractor = whisper
    llm = load(folder, skip_tokenizer_init=True, max_num_batched_tokens=7)
    clips = [noise(0), noise(1, 16000), noise(2, 300)]
    prompts = [heard((clip, 16000), range(3, 3 + 30 * i)) for i, clip in enumerate(clips)]
    for clip, output in zip(clips, tiny.generate(llm, prompts, **SCORED), strict=True):
        assert output.prompt_token_ids[0] == model.config.decoder_start_token_id
        features = spectrum(extractor, clip)
        assert tiny.logprob_errors(output, model, input_features=features).max() < 2e-3


def test_beams_are_transformers_and_share_one_encoding(load, bart, encodings):
    llm = load(enable_prefix_caching=False)
    (ours,) = llm.beam_search(TEXTS[1], BeamSearchParams(beam_width=4, max_tokens=20))
    source = llm.get_tokenizer()(TEXTS[1], return_tensors="pt").input_ids
    theirs = bart[1].generate(source, num_beams=4, num_return_sequences=4, max_new_tokens=20)
    assert [beam.tokens for beam in ours.sequences] == theirs.tolist()
    assert encodings.call_count == 1


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_the_models_beams_and_lengths_are_the_defaults(load, tmp_path, file):
    model, tokenizer = tiny_media.save_bart(tmp_path)
    model.final_logits_bias[0, 2] += 20  # It ends as soon as it may.
    model.save_pretrained(tmp_path)
    settings = {"num_beams": 3, "min_length": 7, "max_length": 30, "forced_bos_token_id": 1}
    saved = json.loads((tmp_path / file).read_text())
    (tmp_path / "generation_config.json").unlink()
    (tmp_path / file).write_text(json.dumps(saved | settings))
    llm = load(tmp_path)
    for text, output in zip(TEXTS, llm.generate(TEXTS, use_tqdm=False), strict=True):
        source = tokenizer(text, return_tensors="pt").input_ids
        (theirs,) = model.generate(source, **settings).tolist()
        assert output.prompt_token_ids + output.outputs[0].token_ids == theirs
    assert llm.get_default_sampling_params().max_tokens == 28


def test_a_request_overrides_the_models_settings(load, tmp_path):
    model, _ = tiny_media.save_bart(tmp_path)
    settings = {"num_beams": 3, "length_penalty": 2.0, "min_length": 21, "no_repeat_ngram_size": 3}
    model.generation_config.update(**settings)
    model.generation_config.save_pretrained(tmp_path)
    defaults = load(tmp_path).requests.defaults
    for given, expected in [
        ({}, (True, 3, 16)),
        ({"temperature": 0, "top_p": 1, "max_tokens": None}, (True, 3, 20)),
        ({"n": 5, "max_tokens": 4}, (True, 5, 4)),
        ({"temperature": 1, "min_tokens": 2}, (False, 1, 2)),
        ({"stop": "."}, (False, 1, 16)),
        ({"use_beam_search": False}, (False, 1, 16)),
    ]:
        params = SamplingParams(**defaults.fill_in(given))
        assert (params.use_beam_search, params.candidates, params.min_tokens) == expected, given


def test_samples_and_later_requests_share_one_encoding(load, encodings):
    llm = load()
    for _ in range(2):
        tiny.generate(llm, TEXTS[1], n=4)
    assert encodings.call_count == 1
    tiny.generate(llm, {"prompt": TEXTS[1], "cache_salt": "another user"})
    assert encodings.call_count == 2


def test_the_same_answer_in_any_batch_and_every_page_comes_back(load):
    def answers(llm, prompts):
        outputs = tiny.generate(llm, prompts, max_tokens=50, **SCORED)
        return [(o.prompt_logprobs, o.outputs[0].token_ids, o.outputs[0].logprobs) for o in outputs]

    # These differ only in their source, and so must share none of the decoder's pages.
    prompts = [{"encoder_prompt": t, "decoder_prompt": "The same long start"} for t in TEXTS]
    plain = load(enforce_eager=True, enable_prefix_caching=False)
    expected = [answers(plain, prompt)[0] for prompt in prompts]
    for options in (
        {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}},
        {"num_gpu_blocks_override": 10, "max_num_batched_tokens": 13},
    ):
        llm = load(**options)
        assert answers(llm, prompts * 2) == expected * 2, options
        scheduler = llm._engine.scheduler
        assert scheduler.cache.pool.available == scheduler.cache.pool.size
    assert scheduler.preemptions


def test_truncation_keeps_the_start_and_the_end_token(load):
    llm = load()
    (output,) = tiny.generate(llm, "abc" * 50, truncate_prompt_tokens=-1)
    expected = llm.get_tokenizer()("abc" * 50, truncation=True, max_length=96).input_ids
    assert output.encoder_prompt_token_ids == expected
    (output,) = tiny.generate(llm, "abcdef", truncate_prompt_tokens=4, truncation_side="left")
    assert output.encoder_prompt_token_ids == llm.get_tokenizer().encode("ef")


def test_prompts_that_are_refused(load, whisper, make_llm):
    reads, hears = load(num_gpu_blocks_override=6), load(whisper[0], skip_tokenizer_init=True)
    for llm, prompt, message in [
        (reads, "a" * 95, "is 96 tokens, but the prompt has 97"),
        (reads, "a" * 90, "holds 0 tokens beside the encoder's 92"),
        (reads, {"prompt_token_ids": [999]}, "token id 999"),
        (reads, {"encoder_prompt": "a", "prompt": "b"}, "cannot stand beside encoder_prompt"),
        (hears, {"prompt_token_ids": [1]}, "needs one recording"),
        (hears, heard((noise(0, 16001), 16000)), "a prompt takes 1 s"),
        (hears, heard((np.full(99, np.nan), 16000)), "from -1 to 1"),
        (hears, heard((np.zeros(99, np.int16), 16000)), "array of floats"),
        (hears, heard(b"RIFF"), "cannot be decoded"),
        (make_llm(), {"encoder_prompt": "a"}, "only encoder-decoder models"),
    ]:
        with pytest.raises(ValueError, match=message):
            tiny.generate(llm, prompt)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel_size": 2}, "tensor_parallel_size needs"),
        ({"pipeline_parallel_size": 2}, "pipeline_parallel_size needs"),
        ({"enable_lora": True}, "enable_lora needs"),
        ({"runner": "pooling"}, "cannot embed"),
        ({"model_impl": "transformers"}, "BartForConditionalGeneration"),
    ],
    ids=str,
)
def test_options_that_are_refused(load, options, message):
    with pytest.raises(ValueError, match=message):
        load(**options)


def test_a_draft_model_is_refused(load, tiny_llama):
    with pytest.raises(ValueError, match="neither draft nor have a draft model"):
        load(speculative_config={"model": str(tiny_llama), "num_speculative_tokens": 2})


@pytest.mark.parametrize("options", [{"quantization": "int8"}, {"kv_cache_dtype": "fp8"}], ids=str)
def test_rounding_moves_logprobs_a_little(load, bart, options):
    assert 2e-3 < worst_error(load(**options), bart[1]) < 0.2


@pytest.mark.parametrize(("dtype", "bound"), [("float32", 2e-3), ("float16", 0.05)])
@pytest.mark.gpu
def test_on_a_gpu(load, bart, whisper, dtype, bound):
    folder, model, extractor = whisper
    with GPU_BACKENDS[0].selected() as gpu:
        small = {"device": gpu.device, "max_num_batched_tokens": 28, "max_num_seqs": 2}
        assert worst_error(load(dtype=dtype, **small), bart[1], PROMPTS[2:], max_tokens=2) < bound
        llm = load(folder, dtype=dtype, skip_tokenizer_init=True, **small)
        (output,) = tiny.generate(llm, heard(noise(0)), max_tokens=2, **SCORED)
    features = spectrum(extractor, noise(0))
    assert tiny.logprob_errors(output, model, input_features=features).max() < bound


@pytest.mark.slow
def test_bart_large_cnn():
    name = "facebook/bart-large-cnn"
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)
    with LLM(name, dtype="float32") as llm:
        (output,) = tiny.generate(llm, ARTICLE, temperature=0, max_tokens=20)
        assert "lighthouse" in output.outputs[0].text.lower()
        assert output.prompt_token_ids == [2, 0]
        assert worst_error(llm, model, [ARTICLE]) < 2e-3
        (output,) = llm.generate(ARTICLE, use_tqdm=False)
    expected = model.generate(torch.tensor([output.encoder_prompt_token_ids]))
    assert [output.prompt_token_ids + output.outputs[0].token_ids] == expected.tolist()


@pytest.mark.slow
def test_whisper_tiny():
    import soxr

    name = tiny_media.WHISPER
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name, dtype=torch.float32)
    samples, rate = tiny_media.speech("Please open the window.")
    prompt = {
        "prompt": "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>",
        "multi_modal_data": {"audio": (samples, rate)},
    }
    with LLM(name, dtype="float32") as llm:
        (output,) = tiny.generate(llm, prompt, **SCORED | {"ignore_eos": False})
    assert output.outputs[0].text == " Please open the window."
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    features = spectrum(extractor, soxr.resample(samples, rate, 16000))
    assert tiny.logprob_errors(output, model, input_features=features).max() < 2e-3
