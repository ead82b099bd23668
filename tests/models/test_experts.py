"""The families with experts against transformers: small random models, dense and quantised."""

import json
import random

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from tests import tiny
from tests.models.test_families import CHUNKED, LLAMA, QWEN_WINDOW, scored
from tests.ops.harness import GPU_BACKENDS

ROUTED = LLAMA | {"num_experts": 5, "num_experts_per_tok": 3}
QWEN = ROUTED | {"moe_intermediate_size": 40}
FAMILIES = {
    "mixtral": ROUTED | {"sliding_window": 21},
    "qwen2_moe": QWEN | QWEN_WINDOW | {"shared_expert_intermediate_size": 56},
    "qwen3_moe": QWEN
    | {"norm_topk_prob": True, "attention_bias": True, "num_hidden_layers": 4}
    | {"decoder_sparse_step": 2, "mlp_only_layers": [3]},
    "granitemoe": LLAMA
    | {"hidden_size": 96, "num_local_experts": 7, "num_experts_per_tok": 4}
    | {"embedding_multiplier": 3, "attention_multiplier": 0.1, "residual_multiplier": 0.4}
    | {"logits_scaling": 2.5, "attention_bias": True, "tie_word_embeddings": True},
}
PROMPT = tiny.random_prompt(random.Random(0), 75)


def save(folder, name, original=True, **changes):
    config = AutoConfig.for_model(name, **FAMILIES[name] | changes)
    return tiny.save_model(folder, config, save_original_format=original)


def round_to_fp8(folder, model):
    """Makes a saved model an FP8 checkpoint. Returns transformers' model of those weights."""
    path = folder / "model.safetensors"
    rounded, stored = load_file(path), load_file(path)
    for key, matrix in rounded.items():
        routes = any(part in key for part in (".gate.", ".router."))
        if matrix.dim() > 1 and ".layers." in key and "vision" not in key and not routes:
            scales = matrix.abs().amax((-2, -1), keepdim=True) / 448
            stored[key], stored[f"{key}_scale"] = (matrix / scales).to(torch.float8_e4m3fn), scales
            rounded[key] = stored[key].float() * scales
    save_file(rounded, path)
    model = type(model).from_pretrained(folder)
    (folder / "model.safetensors").unlink()  # transformers may still have it mapped.
    save_file(stored, path)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8"}
    (folder / "config.json").write_text(json.dumps(config))
    return model


def assert_same_in_any_batch(llm):
    prompts = [tiny.random_prompt(random.Random(n), n) for n in (50, 1, 19)]
    salted = [prompt | {"cache_salt": "alone"} for prompt in prompts]
    assert scored(llm, prompts) == [scored(llm, prompt)[0] for prompt in salted]


@pytest.mark.parametrize("original", [True, False])
@pytest.mark.parametrize("name", FAMILIES)
def test_matches_transformers_in_both_spellings(name, original, tmp_path, make_llm):
    model = save(tmp_path, name, original)
    llm = make_llm(tmp_path, **CHUNKED)
    tiny.assert_matches_transformers(llm, model, PROMPT)
    assert_same_in_any_batch(llm)


@pytest.mark.gpu
def test_on_a_gpu(tmp_path, make_llm):
    model = save(tmp_path, "qwen2_moe", num_hidden_layers=1)
    with GPU_BACKENDS[0].selected() as gpu:
        small = {"max_num_seqs": 2, "num_gpu_blocks_override": 64}
        llm = make_llm(tmp_path, device=gpu.device, **CHUNKED, **small)
        tiny.assert_matches_transformers(llm, model, tiny.random_prompt(random.Random(0), 9), 2)


@pytest.mark.parametrize(
    ("name", "original"), [("mixtral", True), ("granitemoe", True), ("qwen3_moe", False)]
)
def test_an_fp8_checkpoint_matches_its_dequantised_model(name, original, tmp_path, make_llm):
    model = round_to_fp8(tmp_path, save(tmp_path, name, original))
    tiny.assert_matches_transformers(make_llm(tmp_path, **CHUNKED), model, PROMPT)


@pytest.mark.parametrize("quantization", ["int8", "int4", "fp8"])
def test_quantising_at_load_gives_the_same_from_both_spellings(quantization, tmp_path, make_llm):
    answers = []
    for original in True, False:
        save(tmp_path / str(original), "qwen2_moe", original)
        llm = make_llm(tmp_path / str(original), quantization=quantization, **CHUNKED)
        answers.append(scored(llm, PROMPT))
    assert answers[0] == answers[1] != scored(make_llm(tmp_path / "True", **CHUNKED), PROMPT)
    assert_same_in_any_batch(llm)


def test_what_cannot_be_right_is_refused_by_name(tmp_path, make_llm):
    save(tmp_path, "mixtral")
    for overrides, message in [
        ({"num_experts_per_tok": 6}, "num_experts_per_tok 6"),
        ({"num_local_experts": 4}, r"mlp\.gate\.weight .* has shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            make_llm(tmp_path, hf_overrides=overrides)
