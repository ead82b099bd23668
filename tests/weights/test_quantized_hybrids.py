"""Hybrid models in each quantised format, with the modules left out that publishers leave out."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from octavo.core.options import ModelOptions
from octavo.layers.linear import Linear
from octavo.models.build import build_model
from octavo.models.config.hf import read_config
from octavo.weights.repository import Repository
from tests import published, tiny_hybrids
from tests.executor.test_layouts import assert_agree, layout
from tests.models.test_families import CHUNKED, scored
from tests.models.test_hybrids import PROMPT, WRAPPED, assert_matches, edit_config, save_wrapped
from tests.ops.harness import Cpu
from tests.weights.test_quantized_experts import FIXTURES, prompt_errors

pytestmark = pytest.mark.usefixtures("threaded_ranks")

GROUP = 32
HEADS = {"hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 96}
EXPERTS = HEADS | {"moe_intermediate_size": 64}
DELTA_NET = {"linear_value_head_dim": 32}
QWEN = EXPERTS | DELTA_NET | {"shared_expert_intermediate_size": 64}
SIZES = {
    "qwen3_5": HEADS | DELTA_NET,
    "qwen3_5_moe": QWEN,
    "qwen3_next": QWEN,
    "nemotron_h": EXPERTS | {"mamba_head_dim": 16, "moe_shared_expert_intermediate_size": 64},
    "granitemoehybrid": HEADS | {"mamba_n_heads": 8, "shared_intermediate_size": 64},
    "lfm2_moe": EXPERTS,
}
NEVER = r"embed|lm_head|visual|\.gate$|router|expert_gate|in_proj_(a|b|ba)$"


@pytest.fixture(autouse=True)
def least_rounding():
    """This level rounds inputs to 16 bits for any weights, so the usual tolerance holds."""
    with Cpu("portable").selected():
        yield


def save(folder, name):
    return (save_wrapped if name in WRAPPED else tiny_hybrids.save)(folder, name, **SIZES[name])


def words(codes, order=range(8)):
    """Four-bit codes, eight to an int32 along the last axis."""
    fields = codes.long().unflatten(-1, (-1, 8))[..., list(order)]
    return (fields << torch.arange(0, 32, 4)).sum(-1).int()


def four_bits(matrix):
    groups = matrix.unflatten(-1, (-1, GROUP))
    scales = (groups.abs().amax(-1, keepdim=True) / 7).half().float()
    levels = (groups / scales).round()
    return levels.flatten(-2) + 8, scales[..., 0], (levels * scales).flatten(-2)


# Each format gives a matrix's tensors and the values that they stand for.


def gptq(matrix):
    codes, scales, rounded = four_bits(matrix)
    zeros = words(torch.full_like(scales.T, 7))
    return {"qweight": words(codes).T, "qzeros": zeros, "scales": scales.T.half()}, rounded


def awq(matrix):
    codes, scales, rounded = four_bits(matrix)
    packed, zeros = words(codes.T, (0, 2, 4, 6, 1, 3, 5, 7)), words(torch.full_like(scales.T, 8))
    return {"qweight": packed, "qzeros": zeros, "scales": scales.T.half()}, rounded


def compressed(matrix):
    codes, scales, rounded = four_bits(matrix)
    shape = torch.tensor(matrix.shape)
    return {"weight_packed": words(codes), "weight_scale": scales, "weight_shape": shape}, rounded


def block_fp8(matrix):
    peaks = matrix.abs().unflatten(-1, (-1, GROUP)).amax(-1)
    scales = torch.stack([rows.amax(-2) for rows in peaks.split(GROUP, -2)], -2) / 448
    spread = scales.repeat_interleave(GROUP, -1).repeat_interleave(GROUP, -2)
    spread = spread[..., : matrix.shape[-2], :]
    values = (matrix / spread).to(torch.float8_e4m3fn)
    return {"weight": values, "weight_scale_inv": scales}, values.float() * spread


def modelopt(matrix):
    scale = matrix.abs().max() / 448
    values = (matrix / scale).to(torch.float8_e4m3fn)
    tensors = {"weight": values, "weight_scale": scale, "input_scale": torch.tensor(0.1)}
    return tensors, values.float() * scale


def config_of(format, kept):
    if format is gptq:
        dynamic = {f"-:{re.escape(name)}$": {} for name in kept}
        return {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "dynamic": dynamic}
    if format is compressed:
        group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": GROUP}}
        return {"quant_method": "compressed-tensors", "config_groups": {"0": group}, "ignore": kept}
    return {
        awq: {"quant_method": "awq", "bits": 4, "group_size": GROUP},
        block_fp8: {"quant_method": "fp8", "weight_block_size": [GROUP, GROUP]},
        modelopt: {"quant_method": "modelopt", "quant_algo": "FP8"},
    }[format] | {"ignore" if format is modelopt else "modules_to_not_convert": kept}


def save_quantized(folder, name, format, left_out):
    """Gives transformers' model of the rounded weights, and the modules that were not rounded."""
    kind = type(save(folder, name))
    path, stored, kept = folder / "model.safetensors", {}, []
    rounded = load_file(path)
    for key, tensor in rounded.items():
        module = key.removesuffix(".weight")
        is_matrix = module != key and tensor.dim() > 1 and "conv1d" not in key
        if is_matrix and not re.search(rf"{NEVER}|conv\.conv|{left_out}", module):
            tensors, rounded[key] = format(tensor)
            stored |= {f"{module}.{suffix}": each.contiguous() for suffix, each in tensors.items()}
        else:
            stored[key] = tensor
            kept += [module] * is_matrix
    save_file(rounded, path)
    model = kind.from_pretrained(folder)
    path.unlink()  # transformers may still have it mapped.
    save_file(stored, path)
    edit_config(folder, quantization_config=config_of(format, kept))
    return model, kept


@pytest.mark.parametrize("name", ["qwen3_5_moe", "nemotron_h"])
def test_what_llmcompressor_and_modelopt_write(name, make_llm):
    assert prompt_errors(make_llm(FIXTURES / name, **CHUNKED), FIXTURES / name).max() < 1e-3


@pytest.mark.parametrize("name", ["qwen3_5_moe-fp4", "nemotron_h-fp4"])
def test_the_four_bit_floats_that_they_write_split_and_saved(name, tmp_path, make_llm):
    llm = make_llm(FIXTURES / name, **CHUNKED, **layout(2))
    assert prompt_errors(llm, FIXTURES / name).max() < 1e-3
    llm.save_sharded_state(tmp_path)
    again = make_llm(tmp_path, load_format="sharded_state", **CHUNKED, **layout(2))
    assert prompt_errors(again, FIXTURES / name).max() < 1e-3


def test_qwen3_next_in_nvfp4(tmp_path, make_llm):
    rules = {r"_proj(_qkvz)?$": published.nvfp4}
    ignored = ["lm_head", "*.in_proj_ba", "*.gate", "*.shared_expert_gate"]
    config = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ignored}
    model = published.quantize(
        tmp_path, save(tmp_path, "qwen3_next"), rules, quantization_config=config
    )
    assert_matches(make_llm(tmp_path, **CHUNKED, **layout(2)), model, max_tokens=2)


@pytest.mark.parametrize(
    ("name", "format", "left_out"),
    [
        ("qwen3_5", block_fp8, "none"),
        ("qwen3_5", awq, r"layers\.0\.|[qk]_proj"),
        ("qwen3_5_moe", gptq, "attn|shared_expert"),
        ("qwen3_5_moe", compressed, r"0\.linear_attn\.in_proj_z"),
        ("qwen3_next", block_fp8, "none"),
        ("qwen3_next", gptq, r"layers\.2\.linear_attn"),
        ("nemotron_h", modelopt, r"layers\.[02]\."),
        ("nemotron_h", compressed, r"4\.mixer\.in_proj"),
        ("granitemoehybrid", block_fp8, r"0\.mamba\.out_proj"),
        ("lfm2_moe", awq, r"0\.conv"),
    ],
)
def test_a_checkpoint_matches_its_dequantised_model(name, format, left_out, tmp_path, make_llm):
    model, kept = save_quantized(tmp_path, name, format, left_out)
    assert_matches(make_llm(tmp_path, **CHUNKED, **layout(2)), model, max_tokens=2)

    # Memory is planned, and splits are checked, by what the config says of each module.
    options, cpu = ModelOptions(str(tmp_path)), torch.device("cpu")
    ours = build_model(read_config(Repository(options)), options)
    kept = {re.sub(r"^(backbone|model\.language_model)", "model", module) for module in kept}
    for layer in ours.layers():
        for module in layer.names if isinstance(layer, Linear) and layer.role == "block" else ():
            assert (ours.quantization.scheme(module, "block", cpu) is None) == (module in kept)


@pytest.mark.parametrize("place", ["side file", "text_config"])
def test_other_places_for_the_config(place, tmp_path, make_llm):
    model, kept = save_quantized(tmp_path, "qwen3_5", modelopt, "none")
    config = json.loads((tmp_path / "config.json").read_text())
    if place == "side file":
        settings = {"quant_algo": "FP8", "kv_cache_quant_algo": None, "exclude_modules": kept}
        side = {"producer": {"name": "modelopt"}, "quantization": settings}
        (tmp_path / "hf_quant_config.json").write_text(json.dumps(side))
    else:
        config["text_config"]["quantization_config"] = config["quantization_config"]
    edit_config(tmp_path, "quantization_config", text_config=config["text_config"])
    llm = make_llm(tmp_path, **CHUNKED)
    assert_matches(llm, model, max_tokens=1)
    llm.save_sharded_state(tmp_path / "saved")
    again = make_llm(tmp_path / "saved", load_format="sharded_state", **CHUNKED)
    assert scored(again, PROMPT) == scored(llm, PROMPT)


@pytest.mark.parametrize(
    ("name", "quantization"),
    [
        ("qwen3_5", "int4"),
        ("qwen3_next", "int8"),
        ("nemotron_h", "int4"),
        ("granitemoehybrid", "int8"),
        ("lfm2_moe", "fp8"),
    ],
)
def test_quantised_at_load_split_and_saved(name, quantization, tmp_path, make_llm):
    save(tmp_path, name)
    split = make_llm(tmp_path, quantization=quantization, **CHUNKED, **layout(2, 2))
    assert_agree(split, make_llm(tmp_path, quantization=quantization, **CHUNKED))
    split.save_sharded_state(tmp_path / "saved")
    again = make_llm(tmp_path / "saved", load_format="sharded_state", **CHUNKED, **layout(2, 2))
    assert scored(again, PROMPT) == scored(split, PROMPT)
