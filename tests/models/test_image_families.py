"""The families that take images of any size, against transformers' own processors and models."""

import json
import shutil
from copy import deepcopy
from functools import cache
from typing import Any, NamedTuple

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from octavo import LoRARequest, SamplingParams
from tests import tiny, tiny_media, tiny_vision
from tests.models.test_images import SCORED, answers, encodings  # noqa: F401
from tests.ops.harness import GPU_BACKENDS
from tests.tiny_media import picture, saved, with_images
from tests.tiny_vision import FAMILIES

# GLM's processor makes a NumPy array of a tensor.
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")

WIDE, TALL, DOT = picture(0, 61, 38), picture(1, 20, 70), picture(2, 1, 1)
PAIR = "Is\n<image>\n\nlike <image>? Say.", WIDE, TALL
# One of each kind runs in the quick tests: DeepStack, a recurrent state, and images seen both ways.
QUICK = "qwen3_vl", "qwen3_5", "gemma3"


def families(*quick):
    marks = {name: () if name in quick else pytest.mark.extended for name in FAMILIES}
    cases = [pytest.param(name, marks=each) for name, each in marks.items()]
    return pytest.mark.parametrize("family", cases, indirect=True)


def only(*names):
    return pytest.mark.parametrize("family", names, indirect=True)


class Family(NamedTuple):
    folder: Any
    model: Any
    processor: Any

    def prompt(self, text, *images):
        return with_images(tiny_vision.marked(text, self.processor), *images)

    def scored(self, llm, prompts, adapter=None, **particular):
        """An image's token among those sampled would make transformers look for another image."""
        banned = {self.model.config.image_token_id: -100}
        params = SamplingParams(ignore_eos=True, logit_bias=banned, **SCORED | particular)
        return llm.generate(prompts, params, lora_request=adapter, use_tqdm=False)

    def error(self, output, prompt, **settings):
        images = list(prompt["multi_modal_data"]["image"]) or None
        inputs = self.processor(
            text=prompt["prompt"], images=images, return_tensors="pt", **settings
        )
        assert output.prompt_token_ids == inputs.pop("input_ids")[0].tolist()
        del inputs["attention_mask"]
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[name] = torch.nn.functional.pad(
                inputs[name], (0, len(output.outputs[0].token_ids))
            )
        if hasattr(self.model.model, "rope_deltas"):
            self.model.model.rope_deltas = None
        return tiny.logprob_errors(output, self.model, **inputs).max()


@pytest.fixture(scope="module")
def saved_family(tmp_path_factory):
    @cache
    def save(name):
        folder = tmp_path_factory.mktemp(name)
        return Family(folder, *tiny_vision.save(folder, name))

    return save


@pytest.fixture
def family(request, saved_family):
    return saved_family(request.param)


@pytest.fixture
def load(make_llm, family):
    usual = {"skip_tokenizer_init": False, "dtype": "float32", "num_gpu_blocks_override": 256}
    usual |= {"max_num_batched_tokens": 19, "max_num_seqs": 8}
    return lambda folder=family.folder, **options: make_llm(folder, **usual | options)


@pytest.fixture
def copied(family, tmp_path):
    return shutil.copytree(family.folder, tmp_path / "copy")


@families(*QUICK, "qwen2_5_vl", "ministral3", "qwen4_moe", "kimi_k25", "glm5_next")
def test_a_mixed_batch_in_chunks_matches_transformers(load, family):
    prompts = [
        family.prompt(*PAIR),
        family.prompt("Text alone, and enough of it to need several chunks"),
        family.prompt("<image><image><image>", DOT, picture(3, 150, 4), picture(4, 200, 230)),
    ]
    for output, prompt in zip(family.scored(load(), prompts), prompts, strict=True):
        assert family.error(output, prompt) < 1e-3


@pytest.mark.slow
@only("kimi_k25", "qwen4_moe")
def test_replicas_that_share_their_experts_each_see_their_own_images(load, family, threaded_ranks):
    prompts = [family.prompt(*PAIR), family.prompt("Text alone"), family.prompt("<image>", TALL)]
    llm = load(data_parallel_size=2, enable_expert_parallel=True)
    assert answers(family.scored(llm, prompts)) == answers(family.scored(load(), prompts))


@families("qwen3_5", "gemma3")
def test_the_same_answer_in_any_batch(load, family):
    prompts = [
        family.prompt(f"{i * 'ab'}<image> and <image>", picture(i % 3, 30, 9 * i + 9), WIDE)
        for i in (0, 1, 2, 3, 3, 5)
    ]
    plain = load(enforce_eager=True, enable_prefix_caching=False, max_num_batched_tokens=512)
    expected = [answers(family.scored(plain, each, max_tokens=36))[0] for each in prompts]
    drafts = {"num_speculative_tokens": 3}
    for options in (
        {"speculative_config": drafts | {"method": "ngram"}},
        {"speculative_config": drafts | {"model": str(family.folder)}},
        {"num_gpu_blocks_override": 13, "max_num_batched_tokens": 16},
    ):
        llm = load(**options)
        for _ in range(2):
            assert answers(family.scored(llm, prompts, max_tokens=36)) == expected, options
    assert llm._engine.scheduler.preemptions


@only(*QUICK)
def test_a_conversation_encodes_each_image_once(load, family, encodings):  # noqa: F811
    llm, params, messages = load(), SamplingParams(temperature=0, max_tokens=1, logprobs=3), []
    fresh, outputs = load(enable_prefix_caching=False), []
    for images in [WIDE], [], [TALL, WIDE]:
        urls = (tiny_media.data_url(saved(each)) for each in images)
        messages += tiny_media.asking("What is there to see?", *urls)
        outputs += llm.chat(messages, params, use_tqdm=False)
        messages.append({"role": "assistant", "content": "Blots."})
    assert encodings.call_count == 2
    assert outputs[2].num_cached_tokens > len(outputs[0].prompt_token_ids)
    assert answers(fresh.chat(messages[:-1], params, use_tqdm=False)) == answers(outputs[2:])


@only("gemma3", "qwen3_vl")
@pytest.mark.parametrize("scores", [None, 3])
def test_a_prefix_hit_may_end_anywhere_in_an_image(load, family, scores):
    llm, fresh = load(), load(enable_prefix_caching=False)
    for lead in range(10, 16):
        first, second = (family.prompt(f"{'x' * lead}<image>{end}", TALL) for end in "ab")
        family.scored(llm, first, prompt_logprobs=scores)
        (hit,) = family.scored(llm, second, prompt_logprobs=scores)
        assert hit.num_cached_tokens >= 15
        assert answers([hit]) == answers(family.scored(fresh, second, prompt_logprobs=scores))


@only("gemma3")
def test_an_image_seen_both_ways_must_fit_a_step(load, family):
    llm = load(max_num_batched_tokens=15)
    with pytest.raises(ValueError, match=r"16 tokens in one step.*raise max_num_batched_tokens"):
        family.scored(llm, family.prompt(*PAIR))
    text = family.prompt("Text is not held to that")
    assert family.error(*family.scored(llm, text), text) < 1e-3


@only("gemma3")
def test_pan_and_scan(load, family):
    settings = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16}
    prompt = family.prompt(*PAIR)
    (output,) = family.scored(load(mm_processor_kwargs=settings), prompt)
    assert output.prompt_token_ids.count(family.model.config.boi_token_id) == 3 + 5
    assert family.error(output, prompt, **settings) < 1e-3


@only("qwen3_vl")
@pytest.mark.parametrize(
    "settings", [{"max_pixels": 600}, {"size": {"shortest_edge": 256, "longest_edge": 600}}]
)
def test_qwen_takes_a_bound_on_pixels(load, family, copied, settings):
    path = copied / "preprocessor_config.json"  # As Qwen2.5-VL's has it.
    path.write_text(json.dumps(json.loads(path.read_text()) | {"max_pixels": 2400}))
    prompt, size = family.prompt(*PAIR), {"shortest_edge": 256, "longest_edge": 600}
    (output,) = family.scored(load(copied, mm_processor_kwargs=settings), prompt)
    assert family.error(output, prompt, size=size) < 1e-3


@only("qwen3_vl")
def test_an_image_has_one_digest_for_each_setting_of_the_processor(load, family):
    def digests(**settings):
        processor = load(mm_processor_kwargs=settings).requests.processor
        prompt = family.prompt("<image><image>", WIDE, WIDE)
        return {each.digest for each in processor.process(prompt).media}

    assert len(digests() | digests()) == 1
    assert len(digests() | digests(image_mean=[0, 0, 0])) == 2


@only("qwen3_vl", "mistral3")
def test_photos_as_people_send_them(load, family):
    from transformers.image_utils import load_image

    turned, faded = Image.Exif(), WIDE.convert("RGBA")
    turned[0x0112] = 6
    faded.putalpha(TALL.resize(WIDE.size).convert("L"))
    files = [
        saved(WIDE, "JPEG", exif=turned),
        saved(WIDE.convert("CMYK"), "JPEG"),
        saved(WIDE.convert("L")),
        saved(WIDE.convert("P")),
        saved(WIDE, "WEBP", exif=turned),
    ]
    clear = [faded, faded.convert("LA")]
    theirs = [load_image(tiny_media.data_url(each)) for each in files] + clear
    llm = load()
    for ours, image in zip(files + list(map(saved, clear)), theirs, strict=True):
        (output,) = family.scored(llm, family.prompt("<image>?", ours), max_tokens=1)
        assert family.error(output, family.prompt("<image>?", image)) < 1e-3


@only("qwen3_5")
def test_video_is_refused_by_name(load):
    llm, video = load(), {"type": "video_url", "video_url": {"url": "data:,"}}
    with pytest.raises(ValueError, match="video is not supported"):
        llm.chat([{"role": "user", "content": [video]}])
    with pytest.raises(ValueError, match="video is not supported"):
        llm.generate({"prompt": "Hi", "multi_modal_data": {"video": [WIDE]}})


@only("gemma3", "qwen3_vl")
def test_without_its_tower_a_model_takes_text(load, family, copied, tmp_path):
    def check(llm, cause):
        assert not hasattr(llm._engine.executor.runner.model, "tower")
        assert family.error(*family.scored(llm, text), text) < 1e-3
        with pytest.raises(ValueError, match=cause):
            family.scored(llm, family.prompt(*PAIR))

    text, state = family.prompt("Text alone, and enough of it for two chunks"), tmp_path / "state"
    check(llm := load(limit_mm_per_prompt={"image": 0}), "limit_mm_per_prompt allows no images")
    llm.save_sharded_state(state)
    check(load(state, load_format="sharded_state"), "saved without its vision tower")
    if family.model.config.model_type == "gemma3":  # Its manifests once did not say.
        manifest = json.loads((state / "sharded_state.json").read_text())
        del manifest["text_only"]
        (state / "sharded_state.json").write_text(json.dumps(manifest))
        check(load(state, load_format="sharded_state"), "saved without its vision tower")
    (copied / "preprocessor_config.json").unlink()
    check(load(copied), "has no preprocessor_config.json")


@families("qwen3_vl_moe")
def test_the_other_spelling_on_disk(load, family, copied):
    """The modules' own names. Stacked experts are `[in, out]`, as Qwen3-VL's were published."""
    tensors = {name: each.clone() for name, each in family.model.state_dict().items()}
    if family.model.config.model_type == "qwen3_vl_moe":
        tensors |= {n: t.mT.contiguous() for n, t in tensors.items() if ".experts." in n}
    save_file(tensors, copied / "model.safetensors")
    prompt = family.prompt(*PAIR)
    assert family.error(*family.scored(load(copied), prompt), prompt) < 1e-3


@only("qwen3_vl_moe")
def test_stacked_fp8_experts_as_they_were_published(load, family, copied):
    """Values and their blocks' scales are both `[in, out]`."""
    model = deepcopy(family.model)
    tensors = {name: each.clone() for name, each in model.state_dict().items()}
    for name, weight in model.state_dict().items():
        if ".experts." in name:
            count, rows, columns = weight.shape
            scales = (1 + torch.rand(count, rows // 8, -(-columns // 32))) / 200
            each = scales.repeat_interleave(8, 1).repeat_interleave(32, 2)[..., :columns]
            values = (weight / each).to(torch.float8_e4m3fn)
            weight.copy_(values.float() * each)
            tensors[name] = values.mT.contiguous()
            tensors[f"{name}_scale_inv"] = scales.mT.contiguous()
    save_file(tensors, copied / "model.safetensors")
    others = "visual", "self_attn", "mlp.gate", "lm_head"
    fp8 = {"quant_method": "fp8", "weight_block_size": [8, 32], "ignored_layers": others}
    llm, prompt = load(copied, hf_overrides={"quantization_config": fp8}), family.prompt(*PAIR)
    assert family._replace(model=model).error(*family.scored(llm, prompt), prompt) < 1e-3


@only("ministral3")
def test_a_head_of_its_own_is_used_though_the_config_does_not_say(load, family, copied):
    config = json.loads((copied / "config.json").read_text())
    del config["tie_word_embeddings"]
    (copied / "config.json").write_text(json.dumps(config))
    assert any("lm_head" in name for name in load_file(copied / "model.safetensors"))
    prompt = family.prompt(*PAIR)
    assert family.error(*family.scored(load(copied), prompt), prompt) < 1e-3


@families()
@pytest.mark.parametrize("split", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_on_two_ranks_and_from_their_saved_state(load, family, threaded_ranks, tmp_path, split):
    llm, prompt = load(**{split: 2}), family.prompt(*PAIR)
    outputs = family.scored(llm, prompt)
    assert family.error(*outputs, prompt) < 1e-3
    llm.save_sharded_state(tmp_path / "state")
    again = load(tmp_path / "state", load_format="sharded_state", **{split: 2})
    assert answers(family.scored(again, prompt)) == answers(outputs)


@only("qwen3_vl")
def test_the_first_stage_must_have_the_blocks_that_images_feed(load, threaded_ranks):
    with pytest.raises(ValueError, match="images feed the first 2"):
        load(pipeline_parallel_size=4)


@families()
def test_quantised(load, family):
    prompt = family.prompt(*PAIR)
    (exact,), (rounded,) = (family.scored(load(quantization=q), prompt) for q in (None, "int8"))
    pairs = zip(exact.prompt_token_ids, exact.prompt_logprobs, rounded.prompt_logprobs, strict=True)
    changes = torch.tensor([a[token].logprob - b[token].logprob for token, a, b in pairs if a])
    assert 0 < changes.abs().median() < 0.05


@families()
def test_an_adapter_of_the_language_model(load, family, tmp_path):
    import peft

    settings = peft.LoraConfig(
        target_modules=r".*language_model.*[qvo]_proj", init_lora_weights=False
    )
    own = family._replace(model=type(family.model).from_pretrained(family.folder))
    peft.get_peft_model(own.model, settings).save_pretrained(tmp_path)
    prompt, request = family.prompt(*PAIR), LoRARequest("adapter", 1, str(tmp_path))
    adapted, plain = family.scored(load(enable_lora=True), [prompt] * 2, [request, None])
    assert max(own.error(adapted, prompt), family.error(plain, prompt)) < 1e-3
    assert own.error(plain, prompt) > 1e-2


@families()
@pytest.mark.parametrize(("dtype", "bound"), [("float32", 1e-3), ("float16", 0.05)])
@pytest.mark.gpu
def test_on_a_gpu(load, family, dtype, bound):
    prompt = family.prompt("The first <image> of two <image>?", picture(1, 24, 17), DOT)
    with GPU_BACKENDS[0].selected() as gpu:
        llm = load(device=gpu.device, dtype=dtype, max_num_seqs=2, max_model_len=80)
        (output,) = family.scored(llm, prompt, max_tokens=2)
    assert family.error(output, prompt) < bound


@only("qwen3_vl")
def test_a_scaling_given_at_launch_keeps_the_axes_of_positions(load, family):
    yarn = {"rope_type": "yarn", "factor": 2.0}
    config = deepcopy(family.model.config)
    config.text_config.rope_parameters |= yarn
    stretched = type(family.model).from_pretrained(family.folder, config=config)
    prompt = family.prompt(*PAIR)
    (output,) = family.scored(load(rope_scaling=yarn), prompt)
    assert family._replace(model=stretched).error(output, prompt) < 1e-3
