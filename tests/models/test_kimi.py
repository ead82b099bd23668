"""Kimi K2.5 as it is published. `test_image_families` has it as transformers saves it."""

import json

import pytest

from tests import published, tiny_vision
from tests.executor.test_layouts import layout
from tests.models.test_hybrids import edit_config
from tests.models.test_image_families import PAIR, Family
from tests.models.test_qwen4 import edit_tensors
from tests.ops.harness import Cpu

INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
QUANTIZATION = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": INT4}},
    "ignore": [
        *("lm_head", "re:.*self_attn.*", "re:.*shared_experts.*"),
        r"re:.*mlp\.(gate|up|gate_up|down)_proj.*",
    ],
}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
NVFP4 |= {"ignore": ["language_model.model.layers.*.self_attn*", "*shared_experts*", "*.0.mlp*"]}
OPTIONS = {"skip_tokenizer_init": False, "dtype": "float32", "max_num_batched_tokens": 19}


def as_published(name):
    """transformers does not quite restore the publisher's names as it saves."""
    name = name.removeprefix("model.").replace("encoder.patch_embed", "patch_embed")
    return name.replace("language_model.model.blocks", "language_model.model.layers")


def respell(folder, **tower):
    """Write the config and the processor's settings in the publisher's terms."""
    config = json.loads((folder / "config.json").read_text())
    vision = config["vision_config"]
    sizes = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    tower |= {f"vt_{name}": vision[name] for name in sizes}
    tower |= {f"init_{name}": vision[name] for name in ("pos_emb_height", "pos_emb_width")}
    tower |= {"patch_size": 4, "merge_kernel_size": [2, 2], "model_type": ""}
    edit_config(
        folder,
        *("image_token_id", "projection_hidden_size", "projection_layer_norm_eps"),
        architectures=["KimiK25ForConditionalGeneration"],
        auto_map={"AutoConfig": "configuration_kimi_k25.KimiK25Config"},
        media_placeholder_token_id=config["image_token_id"],
        text_config=config["text_config"] | {"model_type": "kimi_k2"},
        vision_config=tower | {"projector_ln_eps": config["projection_layer_norm_eps"]},
    )
    path = folder / "preprocessor_config.json"
    images = json.loads(path.read_text())
    own = {name: images[name] for name in ("patch_size", "image_mean", "image_std")}
    own |= {"in_patch_limit": images["max_patches"], "merge_kernel_size": 2}
    own |= {"patch_limit_on_one_side": images["size"]["max_height"], "fixed_output_tokens": None}
    path.write_text(json.dumps({"media_proc_cfg": own}))


@pytest.mark.parametrize(
    ("rule", "config"),
    [
        (published.packed_int4, QUANTIZATION),
        pytest.param(published.nvfp4, NVFP4, marks=pytest.mark.extended),
    ],
)
def test_its_own_spelling_with_4_bit_experts_on_two_ranks(
    rule, config, tmp_path, make_llm, threaded_ranks, monkeypatch
):
    wide = tiny_vision.DEEPSEEK | {"hidden_size": 64, "moe_intermediate_size": 64}
    monkeypatch.setattr(tiny_vision, "DEEPSEEK", wide)
    model, processor = tiny_vision.save(tmp_path, "kimi_k25")
    model = published.quantize(tmp_path, model, {r"\.experts\.\d+\.": rule})
    edit_tensors(tmp_path, lambda tensors: {as_published(n): t for n, t in tensors.items()})
    respell(tmp_path)
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    edit_config(tmp_path, text_config=text | {"quantization_config": config})
    family = Family(tmp_path, model, processor)
    prompt = family.prompt(*PAIR)
    with Cpu("portable").selected():  # It rounds the inputs of integer weights least.
        (output,) = family.scored(make_llm(tmp_path, **OPTIONS, **layout(2)), prompt)
    assert family.error(output, prompt) < 1e-3


def test_a_tower_of_another_design_is_refused(tmp_path, make_llm):
    config, processor = tiny_vision.FAMILIES["kimi_k25"]()
    config.save_pretrained(tmp_path)
    processor.image_processor.save_pretrained(tmp_path)
    respell(tmp_path, mm_projector_type="mlp")
    with pytest.raises(ValueError, match="mm_projector_type 'mlp' is not implemented"):
        make_llm(tmp_path, load_format="dummy")
