"""LoRA adapters against PEFT, which also writes them."""

import copy
import json
import random
import shutil
from unittest.mock import Mock

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from octavo import LoRARequest, SamplingParams
from tests import tiny
from tests.models import test_experts
from tests.models.test_families import CHUNKED, FAMILIES
from tests.ops.harness import GPU_BACKENDS
from tests.runner.test_same_answer import answers, workload

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

PROMPT = tiny.random_prompt(random.Random(0), 40)
LORA = CHUNKED | {"enable_lora": True}
SCORED = SamplingParams(temperature=0, logprobs=2, prompt_logprobs=2, max_tokens=4)


def save_adapter(folder, base, seed=0, **config):
    """By default, of every linear layer and the token embedding."""
    base, table = copy.deepcopy(base), base.get_input_embeddings()
    kinds = "Linear", "Conv1D"
    everything = [
        name
        for name, module in base.named_modules()
        if type(module).__name__.endswith(kinds) or module is base.get_input_embeddings()
    ]
    torch.manual_seed(seed)
    config = {"target_modules": everything, "r": 4, "init_lora_weights": False} | config
    model = peft.get_peft_model(base, peft.LoraConfig(**config)).eval()
    for name, parameter in model.named_parameters():
        if "lora_embedding" in name:
            parameter.data.normal_(std=table.weight.std().item())
    model.save_pretrained(folder)
    return model, LoRARequest(folder.name, 1, folder)


def error_with(llm, model, adapter, prompt=PROMPT):
    (output,) = llm.generate(prompt, SCORED, lora_request=adapter, use_tqdm=False)
    return tiny.logprob_errors(output, model).max()


@pytest.fixture(scope="module")
def base(tiny_llama):
    return AutoModelForCausalLM.from_pretrained(tiny_llama)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_matches_peft(name, tmp_path, make_llm):
    base = tiny.save_model(tmp_path, AutoConfig.for_model(name.split()[0], **FAMILIES[name]))
    model, adapter = save_adapter(tmp_path / "adapter", base)
    llm = make_llm(tmp_path, **LORA)
    assert error_with(llm, model, adapter) < 2e-3
    assert error_with(llm, base, None) < 2e-3 < error_with(llm, model, None)


@pytest.mark.parametrize("name", test_experts.FAMILIES)
def test_attention_beside_experts_matches_peft(name, tmp_path, make_llm):
    base = test_experts.save(tmp_path, name)
    model, adapter = save_adapter(tmp_path / "adapter", base, target_modules=["k_proj", "o_proj"])
    assert error_with(make_llm(tmp_path, **LORA), model, adapter) < 2e-3


@pytest.mark.parametrize("name", ["llama", "phi3", "falcon 40b", "gpt_bigcode", "gemma2"])
def test_on_several_ranks(name, tmp_path, make_llm, threaded_ranks):
    base = tiny.save_model(tmp_path, AutoConfig.for_model(name.split()[0], **FAMILIES[name]))
    model, adapter = save_adapter(tmp_path / "adapter", base)
    llm = make_llm(tmp_path, tensor_parallel_size=2, pipeline_parallel_size=2, **LORA)
    assert error_with(llm, model, adapter) < 2e-3


@pytest.mark.gpu
def test_on_a_gpu(base, tmp_path, make_llm):
    model, adapter = save_adapter(tmp_path, base)
    with GPU_BACKENDS[0].selected() as gpu:
        llm = make_llm(device=gpu.device, max_num_seqs=2, num_gpu_blocks_override=16, **LORA)
        assert error_with(llm, model, adapter, tiny.random_prompt(random.Random(0), 7)) < 2e-3


def test_patterns_rslora_and_a_pickled_file(base, tmp_path, make_llm):
    patterns = {"rank_pattern": {"layers.1.*v_proj": 7}, "alpha_pattern": {"up_proj": 3}}
    targets = ["q_proj", "v_proj", "up_proj"]
    model, adapter = save_adapter(
        tmp_path, base, target_modules=targets, use_rslora=True, **patterns
    )
    torch.save(load_file(tmp_path / "adapter_model.safetensors"), tmp_path / "adapter_model.bin")
    (tmp_path / "adapter_model.safetensors").unlink()
    config = tmp_path / "adapter_config.json"
    config.write_text(config.read_text(), "utf-8-sig", newline="\r\n")
    assert error_with(make_llm(**LORA), model, adapter) < 2e-3


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_mixed_paged_and_preempted_each_gets_its_own_answer(base, tmp_path, make_llm, quantization):
    adapters = [save_adapter(tmp_path / str(i), base, i, r=3 + 5 * i)[1] for i in range(3)]
    prompts, params = workload(1)
    chosen = random.Random(0).choices([*adapters, None], k=len(prompts))
    common = {"enable_lora": True, "quantization": quantization}
    plain = make_llm(enforce_eager=True, enable_prefix_caching=False, **common)
    expected = [
        plain.generate(prompt, own, lora_request=adapter, use_tqdm=False)[0]
        for prompt, own, adapter in zip(prompts, params, chosen, strict=True)
    ]
    busy = make_llm(max_loras=2, max_num_batched_tokens=77, num_gpu_blocks_override=23, **common)
    found = busy.generate(prompts, params, lora_request=chosen, use_tqdm=False)
    assert answers(found) == answers(expected)
    assert busy._engine.stats().preemptions


def test_the_cache_knows_an_adapter_by_its_weights(base, tmp_path, make_llm):
    llm, (_, adapter) = make_llm(**LORA), save_adapter(tmp_path / "a", base)

    def cached(adapter):
        return llm.generate(PROMPT, lora_request=adapter, use_tqdm=False)[0].num_cached_tokens

    twin = LoRARequest("another name", 2, shutil.copytree(tmp_path / "a", tmp_path / "b"))
    assert [cached(None), cached(adapter), cached(twin)] == [0, 0, 32]
    retrained, _ = save_adapter(tmp_path / "a", base, seed=1)
    assert cached(adapter) == 0
    assert error_with(llm, retrained, adapter) < 2e-3


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"bias": "all"}, "bias='all'"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"a_variant_of_next_year": 2}, "a_variant_of_next_year"),
        ({"r": 5}, "imply"),
        ({"r": 0}, "of the adapter"),
        ({"rank_pattern": {"(": 1}}, "of the adapter"),
    ],
)
def test_settings_that_are_not_implemented_are_refused(base, tmp_path, make_llm, config, message):
    _, adapter = save_adapter(tmp_path, base)
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    with pytest.raises(ValueError, match=message):
        make_llm(**LORA).generate(PROMPT, lora_request=adapter)


def test_tensors_that_do_not_suit_are_refused(base, tmp_path, make_llm):
    _, adapter = save_adapter(tmp_path, base)
    llm, file = make_llm(**LORA), tmp_path / "adapter_model.safetensors"
    tensors, head = {k: v.clone() for k, v in load_file(file).items()}, "base_model.model.lm_head"
    for change, message in [
        ({f"{head}.base_layer.weight": torch.ones(211, 48)}, "its own lm_head.weight"),
        ({f"{head}.lora_B.weight": torch.ones(215, 4)}, "vocabulary"),
        ({f"{head}.lora_B.weight": torch.full((211, 4), torch.nan)}, "not finite"),
        ({"base_model.model.tower.lora_A.weight": torch.ones(4, 4)}, "changes tower"),
        ({f"{head}.lora_magnitude_vector": torch.ones(4)}, "lora_magnitude_vector"),
    ]:
        save_file(tensors | change, file)
        with pytest.raises(ValueError, match=message):
            llm.generate(PROMPT, lora_request=adapter)
    save_file(tensors, file)
    with pytest.raises(ValueError, match="max_lora_rank=2"):
        make_llm(max_lora_rank=2, **LORA).generate(PROMPT, lora_request=adapter)
    with pytest.raises(ValueError, match="enable_lora"):
        make_llm().generate(PROMPT, lora_request=adapter)
    with pytest.raises(ValueError, match="max_loras needs enable_lora"):
        make_llm(max_loras=2)


def test_an_adapter_that_vanishes_before_it_runs_fails_only_its_own_request(
    base, tmp_path, make_llm
):
    llm, (_, adapter) = make_llm(**LORA), save_adapter(tmp_path / "a", base)
    checked = llm.adapters.find(adapter.lora_path)
    (tmp_path / "a/adapter_model.safetensors").unlink()
    with pytest.raises(RuntimeError, match=r"prompts\[0\].*no adapter_model") as caught:
        llm.generate([PROMPT] * 2, SCORED, lora_request=[checked, None], use_tqdm=False)
    assert tiny.logprob_errors(caught.value.outputs[1], base).max() < 2e-3


def test_an_adapter_that_cannot_be_read_when_it_runs_fails_alone(
    base, tmp_path, make_llm, monkeypatch
):
    llm, (_, adapter) = make_llm(**LORA), save_adapter(tmp_path, base)
    llm.adapters.find(adapter.lora_path)
    monkeypatch.setattr("octavo.weights.peft.list_tensors", Mock(side_effect=PermissionError))
    with pytest.raises(RuntimeError, match=r"prompts\[0\].*cannot read the adapter") as caught:
        llm.generate([PROMPT] * 2, SCORED, lora_request=[adapter, None], use_tqdm=False)
    assert caught.value.outputs[1].finished


def test_ordinary_mistakes_are_named(base, tmp_path, make_llm):
    llm, (_, adapter) = make_llm(**LORA), save_adapter(tmp_path / "a", base)
    with pytest.raises(ValueError, match="expected a LoRARequest, not str"):
        llm.generate(PROMPT, lora_request=adapter.lora_path)
    with pytest.raises(ValueError, match="is an adapter; load its base model"):
        make_llm(adapter.lora_path)
    llm.save_sharded_state(tmp_path / "saved")
    saved = make_llm(tmp_path / "saved", load_format="sharded_state", **LORA)
    with pytest.raises(ValueError, match="cannot be compared with a sharded checkpoint"):
        saved.generate(PROMPT, lora_request=adapter)
