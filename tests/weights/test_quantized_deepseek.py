"""DeepSeek-V3's design in the formats, and with the settings, in which it is published."""

import json
from functools import partial

import pytest

from tests import published, tiny
from tests.executor.test_layouts import assert_agree, layout
from tests.models.test_families import CHUNKED, scored
from tests.models.test_hybrids import PROMPT, SMALL, assert_matches
from tests.ops.harness import GPU_BACKENDS, Cpu
from tests.tiny_latent import YARN, save_deepseek

pytestmark = pytest.mark.usefixtures("threaded_ranks")

# As in the published models, a row is no whole number of blocks, and a head's query straddles them.
BLOCKS = {"hidden_size": 128, "q_lora_rank": 128, "kv_lora_rank": 256, "qk_rope_head_dim": 64}
BLOCKS |= {"qk_nope_head_dim": 128, "v_head_dim": 128, "intermediate_size": 256}
BLOCKS |= {"moe_intermediate_size": 256, "n_routed_experts": 4, "n_group": 1, "topk_group": 1}
BLOCKS |= {"num_attention_heads": 2, "num_key_value_heads": 2, "n_shared_experts": 1}
GROUPS = {"hidden_size": 64, "moe_intermediate_size": 64, "intermediate_size": 64}

FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
FP8 |= {"weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": WEIGHTS}},
    "ignore": [
        *("lm_head", "re:.*self_attn.*", "re:.*shared_experts.*"),
        r"re:.*mlp\.(gate|up|gate_up|down)_proj.*",
    ],
}


@pytest.fixture(autouse=True)
def least_rounding():
    """This level rounds inputs to 16 bits for any weights, so the usual tolerance holds."""
    with Cpu("portable").selected():
        yield


def deepseek_fp8(folder):
    rules = {"_proj": partial(published.block_fp8, block=128)}
    model = save_deepseek(folder, **BLOCKS, rope_scaling=YARN)
    return published.quantize(folder, model, rules, quantization_config=FP8)


def kimi_int4(folder):
    rules, model = {r"\.experts\.": published.packed_int4}, save_deepseek(folder, **GROUPS)
    return published.quantize(folder, model, rules, quantization_config=INT4, model_type="kimi_k2")


def nvidia_fp4(folder):
    model = save_deepseek(folder, **GROUPS)
    model = published.quantize(folder, model, {r"mlp\..*_proj": published.nvfp4})
    kept = ["lm_head", "model.layers.0.self_attn*", "model.layers.1.self_attn*", "model.layers.2*"]
    settings = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": kept}
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    return model


@pytest.mark.extended
@pytest.mark.parametrize("save", [deepseek_fp8, kimi_int4, nvidia_fp4])
def test_it_matches_its_dequantised_model_split_and_saved(save, tmp_path, make_llm):
    model = save(tmp_path)
    llm = make_llm(tmp_path, **CHUNKED, **layout(2))
    assert_matches(llm, model, max_tokens=2)
    llm.save_sharded_state(tmp_path / "saved")
    again = make_llm(tmp_path / "saved", load_format="sharded_state", **CHUNKED, **layout(2))
    assert scored(again, PROMPT) == scored(llm, PROMPT)


@pytest.mark.extended
@pytest.mark.parametrize("quantization", ["int8", "int4", "fp8"])
def test_quantised_at_load_on_one_rank_or_two(quantization, tmp_path, make_llm):
    save_deepseek(tmp_path, **GROUPS, v_head_dim=32)
    options = CHUNKED | {"quantization": quantization}
    assert_agree(make_llm(tmp_path, **options, **layout(2)), make_llm(tmp_path, **options))


@pytest.mark.gpu
@pytest.mark.extended
@pytest.mark.parametrize("save", [deepseek_fp8, kimi_int4, nvidia_fp4])
def test_on_a_gpu(save, tmp_path, make_llm):
    """A GPU with FP8 tensor cores also rounds the inputs, so this bounds only the usual error."""
    model, prompt = save(tmp_path), {"prompt_token_ids": PROMPT["prompt_token_ids"][:12]}
    with GPU_BACKENDS[0].selected() as gpu:
        llm = make_llm(tmp_path, device=gpu.device, **CHUNKED, **SMALL)
        (output,) = tiny.generate(llm, prompt, prompt_logprobs=2, logprobs=2, max_tokens=2)
    assert tiny.logprob_errors(output, model).median() < (0.2 if save is deepseek_fp8 else 1e-3)
