"""Image models that Octavo does not have, run through transformers' modules."""

from unittest import mock

import pytest
import transformers

from tests import tiny, tiny_media, tiny_vision
from tests.models.test_image_families import PAIR, TALL, Family
from tests.tiny_media import TEMPLATE, byte_tokenizer

CHUNKED = {"dtype": "float32", "max_num_batched_tokens": 19, "max_num_seqs": 8}
CHUNKED |= {"skip_tokenizer_init": False, "num_gpu_blocks_override": 256}
TOWER = tiny_media._TOWER | {"patch_size": 8}


def llava_next():
    """Tiles, with a learned embedding at the end of each row."""
    tokenizer, grids = byte_tokenizer("<image>"), [[32, 64], [64, 32], [64, 64]]
    config = transformers.LlavaNextConfig(
        vision_config=TOWER | {"model_type": "clip_vision_model"},
        image_grid_pinpoints=grids,
        **tiny_media._language_model(tokenizer),
    )
    images = transformers.LlavaNextImageProcessorPil(
        size={"shortest_edge": 32}, crop_size=32, image_grid_pinpoints=grids
    )
    return config, transformers.LlavaNextProcessor(
        images, tokenizer, 8, "default", TEMPLATE, num_additional_image_tokens=1
    )


def qwen2_vl():
    """Positions on three axes."""
    text = tiny.LLAMA | {"num_attention_heads": 4, "hidden_size": 64}
    text["rope_parameters"] = tiny_vision._ROTARY | {"mrope_section": [2, 3, 3]}
    tower = {"depth": 2, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "patch_size": 4}
    return tiny_vision._qwen("qwen2_vl", text, tower, "Qwen2VLProcessor")


def saved(folder, make):
    with mock.patch.dict(tiny_vision.FAMILIES, other=make):
        family = Family(folder, *tiny_vision.save(folder, "other"))
    if make is llava_next:
        family.processor.save_pretrained(folder)  # With its own settings.
    return family


@pytest.mark.parametrize("make", [llava_next, qwen2_vl])
def test_matches_transformers(make, tmp_path, make_llm):
    family = saved(tmp_path, make)
    prompts = [family.prompt(*PAIR), family.prompt("No picture"), family.prompt("<image>?", TALL)]
    outputs = family.scored(make_llm(tmp_path, **CHUNKED), prompts)
    for output, prompt in zip(outputs, prompts, strict=True):
        assert family.error(output, prompt) < 1e-3


@pytest.mark.parametrize(
    ("name", "reason"),
    [("qwen3_vl", "its decoder takes (visual_pos|deepstack)"), ("gemma3", "tokens")],
)
def test_images_that_it_cannot_take_exactly_are_refused(name, reason, tmp_path, make_llm):
    family = saved(tmp_path, tiny_vision.FAMILIES[name])
    options = CHUNKED | {"model_impl": "transformers"}
    with pytest.raises(ValueError, match=f"{reason}.*limit_mm_per_prompt"):
        make_llm(tmp_path, **options)
    llm = make_llm(tmp_path, **options, limit_mm_per_prompt={"image": 0})
    prompt = family.prompt("No picture")
    assert family.error(family.scored(llm, prompt)[0], prompt) < 1e-3


def test_a_scaling_by_length_is_refused_where_positions_follow_images(tmp_path, make_llm):
    qwen2_vl()[0].save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="rope_scaling depends on length"):
        make_llm(tmp_path, rope_scaling={"rope_type": "dynamic", "factor": 2.0})


@pytest.mark.slow
def test_a_real_model_answers_as_our_own_family_does(make_llm):
    content = [{"type": "image_pil", "image_pil": TALL}, {"type": "text", "text": "What is it?"}]

    def answer(**options):
        options |= {"mm_processor_kwargs": {"do_image_splitting": False}}
        llm = make_llm(tiny_media.SMOLVLM, skip_tokenizer_init=False, dtype="float32", **options)
        params = tiny.SamplingParams(temperature=0, max_tokens=8)
        (output,) = llm.chat([{"role": "user", "content": content}], params)
        return output.prompt_token_ids, output.outputs[0].token_ids

    assert answer(model_impl="transformers") == answer()
