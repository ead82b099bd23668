"""Mixtral from quantised checkpoints, natively and through the fallback."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import MixtralConfig

from octavo import ops
from octavo.weights.formats.kv_scales import read_kv_scales
from tests import tiny
from tests.ops.harness import Cpu
from tests.weights.test_formats import ATTENTION, FIXTURES, PROMPT, Case

WRITTEN = FIXTURES / "mixtral"
NUMBERED = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


@pytest.fixture(autouse=True)
def least_rounding():
    """This level rounds inputs to 16 bits for any weights, so the usual tolerance holds."""
    with Cpu("portable").selected():
        yield


def prompt_errors(llm, folder=WRITTEN):
    prompt = {"prompt_token_ids": list(range(24))}
    (output,) = tiny.generate(llm, prompt, prompt_logprobs=0, max_tokens=1)
    ours = torch.tensor([each[i].logprob for i, each in enumerate(output.prompt_logprobs) if i])
    exact = load_file(folder / "logits.safetensors")["logits"].log_softmax(-1).diagonal(1)
    return (ours - exact).abs()


@pytest.mark.parametrize("model_impl", ["octavo", "transformers"])
def test_what_llmcompressor_writes(make_llm, model_impl):
    assert prompt_errors(make_llm(WRITTEN, dtype="float32", model_impl=model_impl)).max() < 2e-3


def test_each_kv_head_has_its_own_scale(make_llm, monkeypatch):
    read = []

    def spy(*arguments):
        read.append(read_kv_scales(*arguments))
        return read[-1]

    monkeypatch.setattr("octavo.weights.loader.read_kv_scales", spy)
    assert 0 < prompt_errors(make_llm(WRITTEN, dtype="float32", kv_cache_dtype="fp8")).mean() < 0.1
    stored = load_file(WRITTEN / "model.safetensors")
    scales = [stored[f"{ATTENTION}.{kind}_scale"].flatten().tolist() for kind in "kv"]
    assert read[0].tolist() == scales and len({*scales[0], *scales[1]}) == 4


def only_for(pattern):
    def change(config):
        config["config_groups"]["group_0"]["targets"] = [pattern, "re:.*self_attn"]

    return change


@pytest.mark.parametrize(
    ("names", "change"),
    [
        (["awq"] * 2, lambda config: config.update(modules_to_not_convert=["gate"])),
        (
            ["gptq-4-act-order", "gptq-4"],
            lambda config: config.update(bits=8, dynamic={r".*(attn|moe.*\.w\d)": {"bits": 4}}),
        ),
        (["w4a16-asymmetric"] * 2, only_for(r"re:.*block_sparse_moe\.experts\.\d\.w[123]$")),
        (["w8a8-dynamic"] * 2, only_for(r"re:.*\.mlp\.experts\.\d\.(gate|up|down)_proj$")),
        (["fp8-block"] * 2, only_for(r"re:.*block_sparse_moe.*(gate|up|down)_proj$")),
    ],
    ids=["awq", "gptq", "w4a16", "w8a8", "fp8"],
)
def test_each_format_under_the_names_in_its_config(names, change, tmp_path, make_llm):
    """Expert `e` is the MLP of a Llama fixture, with its scales divided by `2 ** e`."""
    cases = [Case(name, tmp_path / f"llama-{e}") for e, name in enumerate(names)]
    if (order := cases[0].tensors.get("model.layers.0.mlp.gate_proj.g_idx")) is not None:
        cases[0].tensors["model.layers.0.mlp.up_proj.g_idx"] = order.clone()  # As in real files.
    sizes = {key: cases[0].config[key] for key in tiny.LLAMA}
    model = tiny.save_model(tmp_path, MixtralConfig(**sizes, num_local_experts=2))
    tensors, experts = load_file(tmp_path / "model.safetensors"), model.model.layers[0].mlp.experts
    for e, case in enumerate(cases):
        gate, up = experts.gate_up_proj.data[e].chunk(2)
        dense = {"gate_proj": gate, "up_proj": up, "down_proj": experts.down_proj.data[e]}
        for old, weight in case.weights().items():
            part = old.rpartition(".")[2]
            if part in dense:
                new = f"model.layers.0.block_sparse_moe.experts.{e}.{NUMBERED[part]}"
                dense[part].copy_(ops.dequantize(weight) / 2**e)
            elif e == 0:
                model.get_submodule(new := old).weight.data.copy_(ops.dequantize(weight))
            else:
                continue
            del tensors[f"{new}.weight"]
            for key in (key for key in case.tensors if key.startswith(old)):
                stored = case.tensors[key]
                tensors[key.replace(old, new)] = stored / 2**e if "scale" in key else stored
    save_file(tensors, tmp_path / "model.safetensors")
    change(quantization := cases[0].quantization)
    config = model.config.to_dict() | {"quantization_config": quantization}
    (tmp_path / "config.json").write_text(json.dumps(config))
    tiny.assert_matches_transformers(make_llm(tmp_path, dtype="float32"), model, PROMPT, 2)
    make_llm(tmp_path, load_format="dummy")
