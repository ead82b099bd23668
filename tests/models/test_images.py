"""Vision-language models, against transformers' own processors and models."""

from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers

from octavo import LLM, LoRARequest, SamplingParams
from octavo.models.vision.tower import VisionTower
from octavo.runner.hooks import media
from tests import tiny, tiny_media
from tests.ops.harness import GPU_BACKENDS
from tests.tiny_media import picture, with_images

SCORED = {"temperature": 0, "logprobs": 3, "prompt_logprobs": 3, "max_tokens": 6}
WIDE, TALL = picture(0), picture(1, 20, 70)
PAIR = with_images("Is <image> like <image>? Say.", WIDE, TALL)
FAMILIES = {
    "llava": tiny_media.save_llava,
    "llava, other settings": lambda folder: tiny_media.save_llava(
        folder,
        vision_feature_layer=-1,
        vision_feature_select_strategy="full",
        multimodal_projector_bias=False,
        tie_word_embeddings=True,
    ),
    "idefics3": tiny_media.save_idefics3,
}


@pytest.fixture
def load(make_llm, tiny_llava):
    usual = {"skip_tokenizer_init": False, "dtype": "float32", "num_gpu_blocks_override": 256}
    return lambda folder=tiny_llava, **options: make_llm(folder, **usual | options)


@pytest.fixture
def encodings():
    encode = VisionTower.encode
    with mock.patch.object(VisionTower, "encode", autospec=True, side_effect=encode) as spy:
        yield spy


def scored(llm, prompts, **particular):
    """A placeholder among the sampled tokens would make transformers look for another image."""
    banned = {llm.requests.processor.placeholder: -100}
    return tiny.generate(llm, prompts, ignore_eos=True, logit_bias=banned, **SCORED | particular)


def errors(output, prompt, model, processor):
    images = list(prompt["multi_modal_data"]["image"])
    inputs = processor(text=prompt["prompt"], images=images or None, return_tensors="pt")
    assert output.prompt_token_ids == inputs.pop("input_ids")[0].tolist()
    del inputs["attention_mask"]
    return tiny.logprob_errors(output, model, **inputs)


def answers(outputs):
    return [(o.prompt_logprobs, o.outputs[0].token_ids, o.outputs[0].logprobs) for o in outputs]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_mixed_batch_in_chunks_matches_transformers(load, tmp_path, family):
    reference = FAMILIES[family](tmp_path)
    prompts = [PAIR, with_images("Text alone"), with_images("<image><image>", TALL, TALL)]
    outputs = scored(load(tmp_path, max_num_batched_tokens=11), prompts)
    for output, prompt in zip(outputs, prompts, strict=True):
        assert errors(output, prompt, *reference).max() < 2e-3


def test_llava_as_the_hub_spells_it(load, tmp_path):
    reference = tiny_media.save_llava(tmp_path)
    prefixes = {
        "model.language_model.": "language_model.model.",
        "lm_head.": "language_model.lm_head.",
        "model.vision_tower.": "vision_tower.vision_model.",
        "model.multi_modal_projector.": "multi_modal_projector.",
    }
    tensors = {
        old + name.removeprefix(new): tensor
        for name, tensor in reference[0].state_dict().items()
        for new, old in prefixes.items()
        if name.startswith(new)
    }
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    assert errors(*scored(load(tmp_path), PAIR), PAIR, *reference).max() < 2e-3


def test_chat_gives_the_tokens_of_transformers_processor(load, tiny_llava):
    def conversation(image):
        return [
            {"role": "system", "content": [{"type": "text", "text": "Be brief."}]},
            {"role": "user", "content": [image, {"type": "text", "text": "What is it?"}]},
        ]

    llm, processor = load(), transformers.AutoProcessor.from_pretrained(tiny_llava)
    theirs = conversation({"type": "image", "image": WIDE})
    (expected,) = processor.apply_chat_template(theirs, tokenize=True, add_generation_prompt=True)
    url = {"type": "image_url", "image_url": {"url": tiny_media.data_url(tiny_media.saved(WIDE))}}
    forms = [theirs, conversation(url), conversation({"type": "image_pil", "image_pil": WIDE})]
    outputs = llm.chat(forms, SamplingParams(**SCORED), use_tqdm=False)
    assert outputs[0].prompt_token_ids == expected
    assert answers(outputs) == answers(outputs[:1]) * 3


def test_an_image_is_encoded_once_and_cached_by_its_content(load, encodings):
    llm, text = load(max_num_batched_tokens=5), "Look at this picture: <image> and describe it."
    first, *_ = scored(llm, [with_images(text, WIDE), with_images("<image>?", WIDE)])
    assert encodings.call_count == 1

    retouched = WIDE.copy()
    retouched.putpixel((24, 18), (0, 0, 0))
    same, other = scored(llm, [with_images(text, i) for i in (tiny_media.saved(WIDE), retouched)])
    # Whole pages, less the last position, whose logits score the next token.
    assert (same.num_cached_tokens, other.num_cached_tokens) == (47, 15)
    assert answers([same]) == answers([first]) != answers([other])
    assert encodings.call_count == 2

    scored(llm, with_images(text, WIDE) | {"cache_salt": "another user"})
    assert encodings.call_count == 3


def test_an_image_outlasts_its_chunks_when_no_cache_can_hold_it(load, encodings, monkeypatch):
    monkeypatch.setattr(media, "_CACHE_BYTES", 0)
    scored(load(max_num_batched_tokens=3), PAIR)
    assert encodings.call_count == 2


def test_the_same_answer_in_any_batch(load, tmp_path):
    prompts = [
        with_images(f"{i * 'ab'}<image> and <image>", picture(i % 3), WIDE) for i in range(7)
    ]
    plain = load(enforce_eager=True, enable_prefix_caching=False)
    expected = [answers(scored(plain, prompt, max_tokens=30))[0] for prompt in prompts]
    tiny_media.save_llava(tmp_path, vision_feature_layer=0)
    for options in (
        {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}},
        {"speculative_config": {"model": str(tmp_path), "num_speculative_tokens": 3}},
        {"num_gpu_blocks_override": 9, "max_num_batched_tokens": 13},
    ):
        llm = load(**options)
        assert answers(scored(llm, prompts, max_tokens=30)) == expected, options
    assert llm._engine.scheduler.preemptions


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (with_images("<image>"), "1 of the placeholder <image> and 0 images"),
        (with_images("<image>", WIDE, TALL), "1 of the placeholder <image> and 2 images"),
        (with_images("<image>" * 4, *[WIDE] * 4), "limit_mm_per_prompt"),
        (with_images("<image>" * 3, *[WIDE] * 3), "with image 3 .* max_model_len=40"),
        (with_images("<image><image>", WIDE, b"GIF89a"), "image 2: it "),
        (with_images("<image>", 7), "expected a Pillow image"),
        ({"prompt": "Hi", "multi_modal_data": {"audio": b""}}, "audio is not supported"),
    ],
)
def test_refusals(load, prompt, message):
    llm = load(limit_mm_per_prompt={"image": 3}, max_model_len=40)
    with pytest.raises(ValueError, match=message):
        scored(llm, prompt)


def test_truncation_moves_an_image_and_never_cuts_one(load):
    llm, prompt = load(), with_images("Dropped. <image>?", WIDE)
    short = with_images(" <image>?", WIDE) | {"add_special_tokens": False}
    assert answers(scored(llm, prompt, truncate_prompt_tokens=18)) == answers(scored(llm, short))
    with pytest.raises(ValueError, match="would cut into an image"):
        scored(llm, prompt, truncate_prompt_tokens=16)
    whole, right = scored(llm, with_images("<image>?", WIDE)), {"truncation_side": "right"}
    longer = with_images("<image>? Dropped.", WIDE)
    assert answers(scored(llm, longer, truncate_prompt_tokens=18, **right)) == answers(whole)
    with pytest.raises(ValueError, match="would cut into an image"):
        scored(llm, longer, truncate_prompt_tokens=16, **right)


def test_a_text_model_refuses_images(make_llm):
    with pytest.raises(ValueError, match="takes no multi_modal_data"):
        tiny.generate(make_llm(), {"prompt_token_ids": [3], "multi_modal_data": {"image": WIDE}})
    with pytest.raises(ValueError, match="mm_processor_kwargs is for models that take images"):
        make_llm(mm_processor_kwargs={"size": 8})


def test_the_processor_takes_settings(load, tmp_path):
    model, processor = tiny_media.save_idefics3(tmp_path)
    processor.image_processor.do_image_splitting = False
    llm = load(tmp_path, mm_processor_kwargs={"do_image_splitting": False})
    assert errors(*scored(llm, PAIR), PAIR, model, processor).max() < 2e-3
    with pytest.raises(ValueError, match="has no setting width"):
        load(tmp_path, mm_processor_kwargs={"width": 8})
    with pytest.raises(ValueError, match="does not suit the model"):
        load(tmp_path, mm_processor_kwargs={"max_image_size": {"longest_edge": 16}})


def test_an_adapter_of_the_language_model(load, tmp_path):
    import peft

    model, processor = tiny_media.save_llava(tmp_path)
    settings = peft.LoraConfig(
        target_modules=r".*language_model.*[qv]_proj", init_lora_weights=False
    )
    adapted = peft.get_peft_model(model, settings)
    adapted.save_pretrained(tmp_path / "adapter")
    llm, params = load(tmp_path, enable_lora=True), SamplingParams(**SCORED | {"max_tokens": 1})
    request = LoRARequest("adapter", 1, str(tmp_path / "adapter"))
    ours, plain = llm.generate([PAIR] * 2, params, lora_request=[request, None], use_tqdm=False)
    assert (
        errors(ours, PAIR, model, processor).max()
        < 2e-3
        < errors(plain, PAIR, model, processor).max()
    )


def test_an_adapter_of_the_tower_is_refused(load, tmp_path):
    import peft

    model, _ = tiny_media.save_llava(tmp_path)
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(
        folder := tmp_path / "adapter"
    )
    with pytest.raises(ValueError, match="vision_tower"):
        load(enable_lora=True).generate(PAIR, lora_request=LoRARequest("tower", 1, str(folder)))


def test_quantisation_spares_the_tower(load):
    llms = load(), load(quantization="int8")
    towers = [llm._engine.executor.runner.model.tower for llm in llms]
    (image,) = llms[0].requests.processor.process(with_images("<image>", WIDE)).media
    assert torch.equal(*(tower.encode(image.data) for tower in towers))
    exact, rounded = (scored(llm, PAIR)[0].outputs[0].cumulative_logprob for llm in llms)
    assert exact != rounded


@pytest.mark.parametrize(
    ("family", "dtype", "bound"), [("llava", "float16", 0.05), ("idefics3", "float32", 2e-3)]
)
@pytest.mark.gpu
def test_on_a_gpu(load, tmp_path, family, dtype, bound):
    reference = FAMILIES[family](tmp_path)
    prompt = with_images("A <image>?", picture(1, 99, 9))
    with GPU_BACKENDS[0].selected() as gpu:
        small = {"device": gpu.device, "max_num_batched_tokens": 14, "max_num_seqs": 2}
        (output,) = scored(load(tmp_path, dtype=dtype, **small), prompt, max_tokens=2)
    assert errors(output, prompt, *reference).max() < bound


@pytest.mark.parametrize("split", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_on_two_ranks_and_from_their_saved_state(load, threaded_ranks, tmp_path, split):
    reference = tiny_media.save_llava(tmp_path)
    llm = load(tmp_path, max_num_batched_tokens=11, **{split: 2})
    outputs = scored(llm, PAIR)
    assert errors(*outputs, PAIR, *reference).max() < 2e-3
    llm.save_sharded_state(tmp_path / "state")
    again = load(tmp_path / "state", load_format="sharded_state", **{split: 2})
    assert answers(scored(again, PAIR)) == answers(outputs)


@pytest.mark.slow
def test_smolvlm():
    name, size = tiny_media.SMOLVLM, {"size": {"longest_edge": 1024}}
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(name, **size)
    flag = picture(0, 600, 280)
    flag.paste("white", (0, 0, 600, 280))
    flag.paste("red", (220, 60, 380, 220))
    text = {"type": "text", "text": "What colour is the square?"}
    messages = [{"role": "user", "content": [{"type": "image", "image": flag}, text]}]
    with LLM(name, dtype="float32", mm_processor_kwargs=size, max_num_batched_tokens=100) as llm:
        (output,) = llm.chat(messages, SamplingParams(**SCORED | {"max_tokens": 12}))
    assert "red" in output.outputs[0].text.lower()
    prompt = with_images(processor.apply_chat_template(messages, add_generation_prompt=True), flag)
    assert errors(output, prompt, model, processor).max() < 2e-3
