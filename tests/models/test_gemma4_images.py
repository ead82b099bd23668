"""Images in Gemma 4 and Muse, against transformers' own processors and models.

Two of those processors import torchvision, which only scales for them. Pillow does that here, and
their other steps are taken from their sources.
"""

import ast
import itertools
import json
import math
import random
import sys
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from octavo.models.config.pillow_processors import MuseProcessor
from octavo.runner.hooks.media import MediaHook
from tests import tiny_gemma4
from tests.executor.test_layouts import layout
from tests.frontend.inputs.test_lora import save_adapter
from tests.models.test_gemma4 import each_of
from tests.models.test_image_families import DOT, PAIR, TALL, WIDE, Family
from tests.models.test_images import answers
from tests.ops.harness import GPU_BACKENDS
from tests.tiny_media import TEMPLATE, byte_tokenizer, picture

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

TOWER = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "patch_size": 2}
TOWER |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 24}
TOWER |= {"position_embedding_size": 210, "rms_norm_eps": 1e-2}
AUDIO = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 8}
UNIFIED = {"patch_size": 2, "mm_embed_dim": 40, "output_proj_dims": 40, "mm_posemb_size": 70}
BOTH_WAYS = {"use_bidirectional_attention": "vision"}
GEMMAS = {
    "small": ("gemma4_text small", {}, TOWER | {"use_clipped_linears": True}, AUDIO),
    "large": ("gemma4_text experts", BOTH_WAYS, TOWER | {"standardize": True}, None),
    "unified": ("gemma4_unified_text", BOTH_WAYS, UNIFIED, {"audio_embed_dim": 8}),
}
NAMES = [*GEMMAS, "muse"]


@cache
def from_source(model_type, name):
    """A function of a model's image processor."""
    folder = Path(transformers.__file__).parent / "models" / model_type
    tree = ast.parse((folder / f"image_processing_{model_type}.py").read_text())
    (function,) = (each for each in ast.walk(tree) if getattr(each, "name", "") == name)
    scope = {"torch": torch, "math": math, "itertools": itertools}
    exec(ast.unparse(function), scope)
    return scope[name]


def unchecked(kind, *parts, **settings):
    """A processor, without its parts for audio and video."""
    with mock.patch.object(kind, "check_argument_for_proper_class"):
        return kind(*parts, **settings)


class UnifiedImages(transformers.Gemma4ImageProcessorPil):
    def _preprocess(self, *images, **settings):
        out = super()._preprocess(*images, **settings)
        merge, merged = from_source("gemma4_unified", "patches_merge"), []
        keys = "pixel_values", "image_position_ids", "num_soft_tokens_per_image"
        for pixels, places, count in zip(*map(out.get, keys), strict=True):
            count = int(count)
            parts = merge(*(torch.as_tensor(x[None, : 9 * count]) for x in (pixels, places)), count)
            padding = 0, 0, 0, 70 - count
            merged.append([torch.nn.functional.pad(x, padding, value=-1) for x in parts])
        out["pixel_values"], out["image_position_ids"] = map(torch.cat, zip(*merged, strict=True))
        return out


class MuseImages(transformers.BaseImageProcessor):
    patch_size, merge_size, max_image_tokens = 4, 2, 40

    def __call__(self, images, **_):
        resize, patchify = (from_source("muse_glimmer", x) for x in ("smart_resize", "patchify"))
        pixels, grids = [], []
        for image in images:
            size = resize(image.height, image.width, 8, self.max_image_tokens)
            scaled = torch.tensor(np.array(image.resize(size[::-1], Image.LANCZOS))) / 127.5 - 1
            patches, *grid = patchify(None, scaled.permute(2, 0, 1)[None].contiguous(), 4, 2)
            pixels.append(patches[0])
            grids.append([1, *grid])
        return {"pixel_values": torch.cat(pixels), "image_grid_thw": torch.tensor(grids)}


def gemma(name):
    marks = {"boi": "<|image>", "eoi": "<image|>", "image": "<|image|>"}
    marks |= {"audio": "<|audio|>", "video": "<|video|>", "boa": "<|audio>", "eoa": "<audio|>"}
    tokenizer = byte_tokenizer(*marks.values())
    ids = {f"{key}_token_id": tokenizer.convert_tokens_to_ids(x) for key, x in marks.items()}
    tokenizer._set_model_specific_special_tokens({f"{k}_token": v for k, v in marks.items()})
    family, changes, vision, audio = GEMMAS[name]
    sizes = ["vocab_size"] + ["vocab_size_per_layer_input"] * (name == "small")
    text = tiny_gemma4.config_of(family, **changes, **dict.fromkeys(sizes, len(tokenizer)))
    kind = text.model_type.removesuffix("_text")
    config = transformers.AutoConfig.for_model(
        kind, text_config=text, vision_config=vision, audio_config=audio, **ids
    )
    settings = {"patch_size": 2, "max_soft_tokens": 70}
    is_unified = name == "unified"
    images = (UnifiedImages if is_unified else transformers.Gemma4ImageProcessorPil)(**settings)
    from transformers.models.gemma4.processing_gemma4 import Gemma4Processor

    settings["image_processor_type"] = f"Gemma4{'Unified' * is_unified}ImageProcessor"
    return config, unchecked(Gemma4Processor, None, images, tokenizer, None), settings


def muse():
    from transformers.models.muse_glimmer.processing_muse_glimmer import MuseGlimmerProcessor

    tokenizer = byte_tokenizer("<|image_start|>", "<|image_end|>", "<|patch|>")
    text = tiny_gemma4.MUSE | {"vocab_size": len(tokenizer)}
    config = tiny_gemma4.config_of(
        "muse_glimmer", text_config=text, image_token_id=len(tokenizer) - 1
    )
    settings = {"image_processor_type": "MuseGlimmerImageProcessor", "patch_size": 4}
    processor = unchecked(MuseGlimmerProcessor, MuseImages(), None, tokenizer)
    return config, processor, settings | {"max_image_tokens": 40}


def mask_as_in_generate(model):
    """The unified model's `forward` alone lets images see both ways in full layers too."""

    def add_masks(_, args, inputs):
        shaped = torch.empty(*inputs["input_ids"].shape, 0)
        types = inputs["mm_token_type_ids"]
        masks = model.create_masks_for_generate(model.config, shaped, None, None, None, types)
        return args, inputs | {"attention_mask": masks}

    model.register_forward_pre_hook(add_masks, with_kwargs=True)


@pytest.fixture(scope="module")
def saved_family(tmp_path_factory):
    @cache
    def save(name):
        folder = tmp_path_factory.mktemp(name)
        config, processor, settings = muse() if name == "muse" else gemma(name)
        (folder / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
        processor.tokenizer.chat_template = TEMPLATE.replace("<image>\n", processor.image_token)
        processor.tokenizer.save_pretrained(folder)
        model = tiny_gemma4.save_config(folder, config)
        if name == "unified":
            mask_as_in_generate(model)
        return Family(folder, model, processor)

    return save


@pytest.fixture
def load(make_llm):
    usual = {"skip_tokenizer_init": False, "dtype": "float32", "num_gpu_blocks_override": 512}
    usual |= {"max_num_batched_tokens": 75, "max_num_seqs": 8}
    return lambda folder, **options: make_llm(folder, **usual | options)


@each_of(NAMES, "small", "unified", "muse")
def test_a_mixed_batch_in_chunks_matches_transformers_and_itself(name, saved_family, load):
    family = saved_family(name)
    prompts = [
        family.prompt(*PAIR),
        family.prompt("Text alone, and enough of it to outgrow a window"),
        family.prompt("<image><image><image>", DOT, picture(3, 150, 1), picture(4, 200, 230)),
    ]
    llm = load(family.folder)
    outputs = family.scored(llm, prompts)
    for output, prompt in zip(outputs, prompts, strict=True):
        assert family.error(output, prompt) < 1e-3
    # Alone and unscored: first as a hit, and then afresh, which may skip the query-only layers.
    for salt in {}, {"cache_salt": "afresh"}:
        (alone,) = family.scored(llm, prompts[0] | salt, prompt_logprobs=None)
        assert alone.outputs[0].logprobs == outputs[0].outputs[0].logprobs


@pytest.mark.extended
@pytest.mark.parametrize("name", NAMES)
def test_with_an_adapter_on_four_ranks(name, saved_family, load, threaded_ranks, tmp_path):
    family = saved_family(name)
    targets = r".*language_model.*([qvo]_proj|per_layer_(model_)?projection)"
    model, adapter = save_adapter(tmp_path, family.model, target_modules=targets)
    llm, prompt = load(family.folder, enable_lora=True, **layout(2, 2)), family.prompt(*PAIR)
    adapted, plain = family.scored(llm, [prompt] * 2, [adapter, None])
    own = family._replace(model=model.base_model.model)
    assert max(own.error(adapted, prompt), family.error(plain, prompt)) < 1e-3
    assert own.error(plain, prompt) > 1e-2


@pytest.mark.extended
@pytest.mark.parametrize("name", NAMES)
def test_quantised_and_from_its_saved_state(name, saved_family, load, tmp_path):
    family = saved_family(name)
    llm, prompt = load(family.folder, quantization="int8"), family.prompt(*PAIR)
    (exact,), (rounded,) = (family.scored(each, prompt) for each in (load(family.folder), llm))
    pairs = zip(exact.prompt_token_ids, exact.prompt_logprobs, rounded.prompt_logprobs, strict=True)
    changes = torch.tensor([a[token].logprob - b[token].logprob for token, a, b in pairs if a])
    assert 0 < changes.abs().median() < 0.1
    llm.save_sharded_state(tmp_path)
    again = load(tmp_path, load_format="sharded_state")
    assert answers(family.scored(again, prompt)) == answers([rounded])


@pytest.mark.gpu
@pytest.mark.extended
@pytest.mark.parametrize("name", NAMES)
def test_on_a_gpu(name, saved_family, load, monkeypatch):
    """With small images alone, as the emulator is slow."""
    monkeypatch.setattr(MediaHook, "profile_run", lambda _: None)
    processing = sys.modules[transformers.Gemma4ImageProcessorPil.__module__]
    monkeypatch.setattr(processing, "_SUPPORTED_SOFT_TOKENS", (6, 70))
    family, few = saved_family(name), {"max_soft_tokens": 6} if name in GEMMAS else {}
    prompt = family.prompt("A <image>?", picture(1, 24, 16))
    with GPU_BACKENDS[0].selected() as gpu:
        small = {"max_num_seqs": 2, "max_model_len": 32, "mm_processor_kwargs": few}
        llm = load(family.folder, device=gpu.device, **small)
        (output,) = family.scored(llm, prompt, max_tokens=2)
    assert family.error(output, prompt, **few) < 1e-3


@pytest.mark.extended
@pytest.mark.parametrize("name", NAMES)
def test_the_image_that_a_gpu_is_profiled_with_is_the_largest(name, saved_family, load):
    tower = load(saved_family(name).folder)._engine.executor.runner.model.tower
    with torch.inference_mode():
        assert len(tower.encode(tower.largest_input())) == (4096 if name == "muse" else 1120)


def test_the_unified_encoder_under_transformers_own_names(saved_family, load, tmp_path):
    family = saved_family("unified")
    family.model.save_pretrained(tmp_path, save_original_format=False)
    (tmp_path / "processor_config.json").symlink_to(family.folder / "processor_config.json")
    llm, prompt = load(tmp_path, tokenizer=str(family.folder)), family.prompt("<image>?", TALL)
    assert family.error(*family.scored(llm, prompt), prompt) < 1e-3


def test_muse_scales_to_the_size_that_its_own_processor_does():
    rng, theirs = random.Random(0), from_source("muse_glimmer", "smart_resize")
    for _ in range(100):
        height, most = rng.randint(1, 150), rng.choice([3, 40, 4096])
        width = rng.choice([height, 2 * height, rng.randint(1, 150)])
        processor = MuseProcessor(patch_size=4, max_image_tokens=most)
        (pixels,) = processor([Image.new("RGB", (width, height))])["pixel_values"]
        assert pixels.shape[1:] == theirs(height, width, 8, most)


def test_audio_and_video_are_refused_by_name(saved_family, load):
    llm = load(saved_family("small").folder)
    for kind, part in ("audio", "input_audio"), ("audio", "audio_url"), ("video", "video_url"):
        with pytest.raises(ValueError, match=f"{kind} is not supported"):
            llm.chat([{"role": "user", "content": [{"type": part, part: {"url": "data:,"}}]}])
        with pytest.raises(ValueError, match=f"{kind} is not supported"):
            llm.generate({"prompt": "Hi", "multi_modal_data": {kind: [WIDE]}})
