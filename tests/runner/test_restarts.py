"""Each part of a runner's start can be done again."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from octavo import SamplingParams
from octavo.engine.features.drafts import Drafter
from tests import tiny
from tests.frontend.inputs.test_lora import save_adapter
from tests.ops.harness import CPU_BACKENDS, GPU_BACKENDS
from tests.runner.test_gpu import CONFIGS
from tests.runner.test_rotary import DYNAMIC

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

CONFIG = tiny.LLAMA | {"rope_parameters": DYNAMIC, "max_position_embeddings": 32}
PARAMS = SamplingParams(temperature=0, max_tokens=4, logprobs=2, ignore_eos=True)


def answer(llm, adapter=None):
    engine = llm._engine
    if drafter := engine._drafter:  # On a GPU, other drafts would round differently.
        engine._drafter = Drafter(drafter._speculation, engine.limits, clock=float)
    engine.reset()  # Which forgets the cached pages.
    (output,) = llm.generate(
        {"prompt_token_ids": [5, 6, 7]}, PARAMS, lora_request=adapter, use_tqdm=False
    )
    return output.outputs[0]


@pytest.mark.parametrize("backend", [CPU_BACKENDS[-1], GPU_BACKENDS[0]], ids=str)
def test_answers_stay_the_same_with_graphs_adapters_and_drafts(tmp_path, make_llm, backend):
    model = tiny.save_model(tmp_path, AutoConfig.for_model("llama", **CONFIG))
    _, adapter = save_adapter(tmp_path / "adapter", model, 1)
    small = {"max_num_seqs": 2, "max_num_batched_tokens": 8, "num_gpu_blocks_override": 8}
    features = {"enable_lora": True, "speculative_config": {"model": str(tmp_path)}}
    with backend.selected():
        llm = make_llm(tmp_path, device=backend.device, dtype="float32", **small, **features)
        runner, expected = llm._engine.executor.runner, answer(llm, adapter)
        limits = runner.limits
        for again in runner.load_weights, runner.allocate_cache, runner.build_hooks:
            again()
            assert answer(llm, adapter) == expected and runner.limits == limits
    assert llm._engine.stats().draft_tokens


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gemma2", {"kv_cache_dtype": "fp8"}),
        ("qwen2_moe", {"quantization": "int8"}),
        ("llama", {"model_impl": "transformers"}),
    ],
)
def test_other_kinds_of_model_load_again(tmp_path, make_llm, name, options):
    tiny.save_model(tmp_path, AutoConfig.for_model(name, **CONFIGS[name]))
    llm = make_llm(tmp_path, **options)
    expected = answer(llm)
    llm._engine.executor.runner.load_weights()
    assert answer(llm) == expected


def test_loading_again_takes_new_weights(tmp_path, make_llm):
    model = tiny.save_model(tmp_path, AutoConfig.for_model("llama", **CONFIG))
    llm = make_llm(tmp_path)
    before = answer(llm)
    with torch.no_grad():
        model.model.layers[0].mlp.down_proj.weight.neg_()
    model.save_pretrained(tmp_path)
    llm._engine.executor.runner.load_weights()
    assert answer(llm) == answer(make_llm(tmp_path)) != before


def test_loading_again_takes_new_scales_for_an_fp8_cache(tmp_path, make_llm):
    def save_scales(scale):
        names = [f"model.layers.{i}.self_attn.{part}_scale" for i in range(2) for part in "kv"]
        file = tmp_path / "model.safetensors"
        weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
        save_file(weights | {name: torch.tensor(scale) for name in names}, file)

    tiny.save_model(tmp_path, AutoConfig.for_model("llama", **CONFIG))
    save_scales(0.001)
    llm = make_llm(tmp_path, kv_cache_dtype="fp8")
    before = answer(llm)
    save_scales(0.05)
    llm._engine.executor.runner.load_weights()
    assert answer(llm) == answer(make_llm(tmp_path, kv_cache_dtype="fp8")) != before
