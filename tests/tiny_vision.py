"""Small random models of the families that take images of any size, with their own processors."""

import sys
from functools import cache
from importlib import import_module
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from tests import tiny, tiny_hybrids
from tests.tiny_latent import DEEPSEEK, YARN
from tests.tiny_media import TEMPLATE, byte_tokenizer

_QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
_QWEN_TOWER = {
    "depth": 3,
    "hidden_size": 48,
    "intermediate_size": 52,
    "num_heads": 2,
    "patch_size": 4,
    "out_hidden_size": 48,
}
_QWEN3_TOWER = _QWEN_TOWER | {"num_position_embeddings": 25, "deepstack_visual_indexes": [0, 2]}
_TOWER = {
    "hidden_size": 48,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 4,
    "image_size": 32,
}
_ROTARY = tiny_hybrids.ROTARY
_QWEN3 = tiny.LLAMA | {
    "num_hidden_layers": 4,
    "rope_parameters": _ROTARY | {"mrope_section": [4, 3, 1]},
}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
MINISTRAL3 = tiny.LLAMA | {
    "pad_token_id": 0,
    "max_position_embeddings": 384,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 300.0,
        "factor": 16.0,
        "original_max_position_embeddings": 24,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.3,
    },
}
GLM5_NEXT = tiny_hybrids.SIZES | {
    "num_key_value_heads": 6,
    "layer_types": ["linear_attention", "indexed_attention"],
    "mlp_layer_types": ["dense", "sparse"],
    "rms_norm_eps": 1e-2,
    "swiglu_limit": 1.0,
    "hc_eps": 1e-2,
    "hc_sinkhorn_iters": 3,
    "linear_num_heads": 6,
    "linear_head_dim": 16,
    "linear_lower_bound": -2.0,
    "q_lora_rank": 40,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "v_head_dim": 16,
    "index_n_heads": 24,  # With few, ReLU would leave several scores at exactly zero.
    "index_head_dim": 16,
    "index_kpool": 4,
    "index_topk": 12,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 40,
}


def _qwen(kind, text, vision, processor="Qwen3VLProcessor", **settings):
    names = "vision_start", "image_pad", "vision_end", "video_pad"
    tokenizer = byte_tokenizer(*(f"<|{name}|>" for name in names), single="$A")
    keys = "vision_start", "image", "vision_end", "video"
    ids = {f"{key}_token_id": len(tokenizer) - 4 + i for i, key in enumerate(keys)}
    text = text | {"vocab_size": len(tokenizer)}
    config = transformers.AutoConfig.for_model(
        kind, text_config=text, vision_config=vision, **ids | settings
    )
    size = {"shortest_edge": 256, "longest_edge": 2400}
    images = transformers.Qwen2VLImageProcessorPil(patch_size=4, size=size)
    kind = getattr(transformers, processor)
    # It would want a processor of videos, which needs torchvision.
    with mock.patch.object(kind, "check_argument_for_proper_class"):
        return config, kind(images, tokenizer, None, chat_template=_template(_QWEN_IMAGE))


def _gemma3():
    marks = {"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>"}
    tokenizer = byte_tokenizer(*marks.values())
    tokenizer.add_tokens(["\n" * count for count in range(1, 8)])  # As Gemma's has them.
    ids = {}
    for name, token in marks.items():
        ids[f"{name}_token_index"] = tokenizer.convert_tokens_to_ids(token)
    tokenizer._set_model_specific_special_tokens({f"{k}_token": v for k, v in marks.items()})
    text = tiny.LLAMA | {
        "vocab_size": len(tokenizer),
        "sliding_window": 12,
        "layer_types": ["sliding_attention", "full_attention"],
        "query_pre_attn_scalar": 20,
    }
    config = transformers.Gemma3Config(
        text_config=text, vision_config=_TOWER, mm_tokens_per_image=16, **ids
    )
    images = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    return config, transformers.Gemma3Processor(images, tokenizer, _template(marks["boi"]), 16)


def _mistral3(text, **settings):
    tokenizer = byte_tokenizer("[IMG]", "[IMG_BREAK]", "[IMG_END]")
    config = transformers.Mistral3Config(
        text_config=text | {"vocab_size": len(tokenizer)},
        vision_config=_TOWER | {"model_type": "pixtral", "hidden_act": "silu"},
        image_token_index=tokenizer.convert_tokens_to_ids("[IMG]"),
        **settings,
    )
    images = transformers.PixtralImageProcessorPil(size={"longest_edge": 44}, patch_size=4)
    return config, _pixtral_processor()(images, tokenizer, 4, 2, _template("[IMG]"))


def _glm5_next(**changes):
    tokenizer = byte_tokenizer("<|image|>", "<|video|>", single="$A")
    text = GLM5_NEXT | {"vocab_size": len(tokenizer)} | changes
    tower = {"projection_intermediate_size": 40, "swiglu_limit": 1.0, "rms_norm_eps": 1e-2}
    config = transformers.Glm5NextConfig(
        text_config=text,
        vision_config=_QWEN_TOWER | tower | {"depth": 2, "out_hidden_size": text["hidden_size"]},
        image_token_id=tokenizer.convert_tokens_to_ids("<|image|>"),
    )
    bounds = {"min_image_tokens": 4, "max_image_tokens": 36}
    images = transformers.Glm5NextImageProcessorPil(patch_size=4, **bounds)
    kind = transformers.Glm5NextProcessor
    with mock.patch.object(kind, "check_argument_for_proper_class"):
        return config, kind(images, tokenizer, None, chat_template=_template("<|image|>"))


def _pixtral_processor():
    """Its module imports a function from one that needs torchvision. Pillow's has the same."""
    package = "transformers.models.pixtral"
    for_pillow = import_module(f"{package}.image_processing_pil_pixtral")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, f"{package}.image_processing_pixtral", for_pillow)
        return import_module(f"{package}.processing_pixtral").PixtralProcessor


class Kimi_K25ImageProcessor(transformers.BaseImageProcessor):
    """transformers' own rules for sizes and patches, on Pillow, as Kimi's published code has it."""

    model_input_names = ["pixel_values", "image_grid_thw"]  # noqa: RUF012

    def preprocess(self, images, **_):
        theirs, patches, grids = _kimi_image_module(), [], []
        limits = self.patch_size, self.merge_size, self.max_patches, self.size["max_height"]
        for image in transformers.image_utils.make_flat_list_of_images(images):
            (height, width), padded = theirs.navit_resize(image.height, image.width, *limits)
            canvas = Image.new("RGB", padded[::-1])
            canvas.paste(image.resize((width, height), Image.Resampling.BICUBIC))
            pixels = torch.tensor((np.array(canvas) / 255 - self.image_mean) / self.image_std)
            pixels = pixels.float().permute(2, 0, 1)[None]
            cut, *grid = theirs.Kimi_K25ImageProcessor.patchify(None, pixels, self.patch_size)
            patches.append(cut[0])
            grids.append([1, *grid])
        outputs = torch.cat(patches), torch.tensor(grids)
        return transformers.BatchFeature(dict(zip(self.model_input_names, outputs, strict=True)))


@cache
def _kimi_image_module():
    """It imports torchvision, for what is not used here."""
    with pytest.MonkeyPatch.context() as patch:
        for name in "torchvision", "torchvision.transforms", "torchvision.transforms.v2":
            patch.setitem(sys.modules, name, mock.Mock())
        return import_module("transformers.models.kimi_k25.image_processing_kimi_k25")


def _kimi():
    tokenizer = byte_tokenizer("<|media_pad|>", single="$A")
    table = {"pos_emb_height": 5, "pos_emb_width": 5}
    config = transformers.Kimi_K25Config(
        text_config=DEEPSEEK | {"vocab_size": len(tokenizer), "rope_scaling": dict(YARN)},
        vision_config=_TOWER | table,
        projection_hidden_size=_TOWER["hidden_size"],
        projection_layer_norm_eps=1e-2,
        image_token_id=len(tokenizer) - 1,
        tie_word_embeddings=False,
    )
    limits = {"max_patches": 90, "size": {"max_height": 16, "max_width": 16}}
    colours = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.5, 0.4]}
    images = Kimi_K25ImageProcessor(patch_size=4, merge_size=2, **limits | colours)
    kind = transformers.Kimi_K25Processor
    with mock.patch.object(kind, "check_argument_for_proper_class"):
        return config, kind(images, tokenizer, None, chat_template=_template("<|media_pad|>"))


def _template(image):
    return TEMPLATE.replace("<image>\n", image)


FAMILIES = {
    "qwen2_5_vl": lambda: _qwen(
        "qwen2_5_vl",
        tiny.LLAMA
        | {"num_attention_heads": 4, "hidden_size": 64}
        | {"rope_parameters": _ROTARY | {"mrope_section": [2, 3, 3]}},
        _QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1], "out_hidden_size": 64},
        "Qwen2_5_VLProcessor",
    ),
    "qwen3_vl": lambda: _qwen("qwen3_vl", _QWEN3, _QWEN3_TOWER, tie_word_embeddings=True),
    "qwen3_vl_moe": lambda: _qwen("qwen3_vl_moe", _QWEN3 | _EXPERTS, _QWEN3_TOWER),
    "qwen3_5": lambda: _qwen("qwen3_5", tiny_hybrids.QWEN3_5, _QWEN3_TOWER),
    "qwen3_5_moe": lambda: _qwen(
        "qwen3_5_moe", tiny_hybrids.QWEN3_5 | tiny_hybrids.QWEN_EXPERTS, _QWEN3_TOWER
    ),
    "qwen4_moe": lambda: _qwen("qwen4_moe", tiny_hybrids.QWEN4, _QWEN3_TOWER),
    "kimi_k25": _kimi,
    "gemma3": _gemma3,
    "glm5_next": _glm5_next,
    "mistral3": lambda: _mistral3(
        tiny.LLAMA | {"model_type": "mistral", "sliding_window": None},
        multimodal_projector_bias=True,
    ),
    "ministral3": lambda: _mistral3(
        MINISTRAL3 | {"model_type": "ministral3"}, tie_word_embeddings=False
    ),
}


def save(folder, name, **saving):
    """Write a folder as the Hub has them. Returns transformers' model and processor."""
    config, processor = FAMILIES[name]()
    processor.image_processor.save_pretrained(folder)
    processor.tokenizer.chat_template = processor.chat_template
    processor.tokenizer.save_pretrained(folder)
    auto = transformers.AutoModelForImageTextToText
    return tiny_hybrids.save_config(folder, config, auto, **saving), processor


def marked(text, processor):
    """A text in which each `<image>` is spelled as the processor's model wants it."""
    is_qwen = type(processor).__name__.startswith("Qwen")
    return text.replace("<image>", _QWEN_IMAGE if is_qwen else processor.image_token)
