"""gpt-oss against transformers: small random models, dense and with MXFP4 experts."""

import json
import random
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import GptOssConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests import tiny
from tests.frontend.inputs.test_lora import error_with, save_adapter
from tests.models.test_experts import PROMPT, assert_same_in_any_batch
from tests.models.test_families import CHUNKED, scored
from tests.ops.harness import GPU_BACKENDS

pytestmark = pytest.mark.usefixtures("threaded_ranks")

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
# Three blocks of 32 do not halve, and the limit is low enough to cut off many values.
SIZES = tiny.LLAMA | {"hidden_size": 64, "intermediate_size": 96, "sliding_window": 20}
SIZES |= {"num_local_experts": 5, "num_experts_per_tok": 3, "swiglu_limit": 1.5}
SIZES |= {"rope_parameters": YARN | {"truncate": False, "rope_theta": 150000.0}}
PUBLISHED = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        *("model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head")
    ],
}


def save(folder, mxfp4):
    """Returns transformers' model, with its own reading of any MXFP4 blocks."""
    model = tiny.save_model(folder, GptOssConfig(**SIZES))
    if not mxfp4:
        return model
    stored = load_file(folder / "model.safetensors")
    for name, stack in model.named_parameters():
        if name.endswith("_proj"):
            shape = len(stack), stack.shape[2], stack.shape[1] // 32
            blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            scales = torch.randint(121, 125, shape, dtype=torch.uint8)
            stack.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            del stored[name]
    resaved = {
        re.sub(r"(\.0\..*)(_blocks|_scales)$", r"\1_blocks\2", n): x for n, x in stored.items()
    }
    save_file(resaved, folder / "model.safetensors")  # Block 0 has the other spelling.
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": PUBLISHED}))
    return model


@pytest.fixture(scope="module", params=["dense", "mxfp4"])
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, save(folder, request.param == "mxfp4")


def test_matches_transformers_in_any_batch(saved, make_llm):
    folder, model = saved
    llm = make_llm(folder, **CHUNKED)
    tiny.assert_matches_transformers(llm, model, PROMPT, tolerance=1e-3)
    assert_same_in_any_batch(llm)
    assert_same_in_any_batch(make_llm(folder, **CHUNKED | {"dtype": "bfloat16"}))


@pytest.mark.parametrize("stages", [1, 2])
def test_a_prompt_that_is_not_scored_skips_the_last_block_and_changes_nothing(
    saved, stages, make_llm
):
    llm = make_llm(saved[0], pipeline_parallel_size=stages, enable_prefix_caching=False, **CHUNKED)
    prompts, settings = [PROMPT, PROMPT], {"temperature": 0, "logprobs": 3, "max_tokens": 3}
    short, whole = (tiny.generate(llm, prompts, prompt_logprobs=n, **settings) for n in (None, 0))
    assert [each.outputs[0].logprobs for each in short] == [whole[0].outputs[0].logprobs] * 2


def test_on_two_ranks_with_an_adapter_and_from_their_saved_state(saved, tmp_path, make_llm):
    folder, base = saved
    model, adapter = save_adapter(tmp_path / "adapter", base)
    options = CHUNKED | {"tensor_parallel_size": 2}
    llm = make_llm(folder, enable_lora=True, **options)
    assert error_with(llm, model, adapter) < 1e-3 < error_with(llm, model, None)
    tiny.assert_matches_transformers(llm, base, PROMPT, tolerance=1e-3)
    llm.save_sharded_state(tmp_path / "saved")
    again = make_llm(tmp_path / "saved", load_format="sharded_state", **options)
    assert scored(again, PROMPT) == scored(make_llm(folder, **options), PROMPT)


@pytest.mark.parametrize(("quantization", "most"), [("int8", 0.05), ("fp8", 0.2), ("int4", 0.6)])
def test_quantised_at_load(quantization, most, tmp_path, make_llm):
    """Gate and up rows that were swapped or left interleaved would be off by more than 1."""
    model = save(tmp_path, mxfp4=False)
    llm = make_llm(tmp_path, quantization=quantization, **CHUNKED)
    (output,) = tiny.generate(llm, PROMPT, max_tokens=1, logprobs=0, prompt_logprobs=0)
    assert 1e-3 < tiny.logprob_errors(output, model).mean() < most
    assert_same_in_any_batch(llm)


@pytest.mark.gpu
def test_on_a_gpu(saved, make_llm):
    folder, model = saved
    with GPU_BACKENDS[0].selected() as gpu:
        small = {"max_num_seqs": 2, "num_gpu_blocks_override": 64}
        llm = make_llm(folder, device=gpu.device, **CHUNKED, **small)
        prompt = tiny.random_prompt(random.Random(0), 23)
        tiny.assert_matches_transformers(llm, model, prompt, 2, tolerance=1e-3)


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_mxfp4_experts_stay_at_their_size(load_format, tmp_path, make_llm):
    save(tmp_path, mxfp4=True)
    model = make_llm(tmp_path, load_format=load_format)._engine.executor.runner.model
    packed = model.blocks[0].mlp.experts.packed
    blocks, row_scales = 3 * 64 * 96 // 32, 2 * 96 + 64
    assert packed.up[0].nbytes + packed.down[0].nbytes == 5 * (17 * blocks + 4 * row_scales)


def test_windowed_layers_keep_only_their_window(saved, make_llm):
    """The two layers would need 26 pages for 400 tokens each, if both kept them all."""
    folder, model = saved
    llm = make_llm(folder, max_model_len=416, num_gpu_blocks_override=34, **CHUNKED)
    prompt = tiny.random_prompt(random.Random(0), 400)
    tiny.assert_matches_transformers(llm, model, prompt, tolerance=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda scales: scales.fill_(255), "scales holds NaN"),
        (lambda scales: scales.float(), "scales is torch.float32"),
        (lambda scales: scales[:, :, :1].contiguous(), "scales .* has shape"),
    ],
)
def test_damaged_scales_are_refused(change, message, tmp_path, make_llm):
    save(tmp_path, mxfp4=True)
    stored, name = (
        load_file(tmp_path / "model.safetensors"),
        "model.layers.1.mlp.experts.down_proj_scales",
    )
    save_file(stored | {name: change(stored[name].clone())}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        make_llm(tmp_path)
