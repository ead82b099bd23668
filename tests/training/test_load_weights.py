"""After `load_weights`, an engine answers exactly as a fresh one with those weights does."""

import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from octavo.runner.graphs import recorded
from tests import tiny
from tests.executor.test_layouts import layout
from tests.ops.harness import GPU_BACKENDS
from tests.training.models import CONFIGS, PROMPTS, SMALL, answers

QUERY = "model.layers.0.self_attn.q_proj.weight"


@pytest.fixture
def load(make_llm):
    return lambda folder, **options: make_llm(folder, **SMALL | options)


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("names", ["checkpoint", "modules"])
def test_every_kind_of_model(name, names, pairs, load):
    pair = pairs(name)
    llm = load(pair.old)
    before = answers(llm)  # Which also fills the prefix cache, and records the graph.
    llm.load_weights(pair.stored if names == "checkpoint" else pair.trained.named_parameters())
    assert before != answers(llm) == answers(load(pair.new))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"quantization": "int4"}),
        ("llama", {"quantization": "int8", "enable_lora": True}),
        ("qwen2_moe", {"quantization": "fp8"}),
        ("llama", layout(2, 2) | {"quantization": "int8"}),
        ("qwen2_moe", layout(2)),
        ("deepseek_v3", layout(2) | {"quantization": "int8"}),
        ("llama", {"load_format": "dummy", "dtype": "float32"}),
    ],
)
def test_quantised_and_on_ranks(name, options, pairs, load, threaded_ranks):
    pair = pairs(name)
    llm = load(pair.old, **options)
    answers(llm)
    llm.load_weights(pair.trained.state_dict())
    assert answers(llm) == answers(load(pair.new, **options | {"load_format": "auto"}))


@pytest.mark.extended
def test_on_ranks_in_other_processes(pairs, load):
    pair = pairs("qwen2_moe")
    llm = load(pair.old, **layout(2))
    with pytest.raises(ValueError, match="no weight nothing"):
        llm.load_weights({"nothing": torch.ones(1)})
    llm.load_weights(pair.stored)
    assert answers(llm) == answers(load(pair.new, **layout(2)))


@pytest.mark.gpu
@pytest.mark.extended
@pytest.mark.parametrize("quantization", [None, "int4"])
def test_on_a_gpu(quantization, pairs, load):
    def tokens(llm):
        (output,) = tiny.generate(llm, PROMPTS[1], seed=1, logprobs=2, max_tokens=3)
        return output.outputs[0].logprobs

    pair = pairs("llama")
    with GPU_BACKENDS[0].selected() as gpu:
        options = {"device": gpu.device, "quantization": quantization, "enable_sleep_mode": True}
        expected = tokens(load(pair.new, **options))
        llm = load(pair.old, **options)
        assert tokens(llm) != expected
        llm.load_weights(pair.stored)
        assert tokens(llm) == expected
        llm.sleep()
        llm.wake_up()
        assert tokens(llm) == expected


@pytest.mark.parametrize("seed", range(3))
def test_a_few_at_a_time_in_any_order_from_one_buffer(seed, pairs, load):
    pair, rng = pairs("qwen2_moe"), random.Random(seed)
    llm, buffer = load(pair.old), torch.empty(1 << 16)
    weights = rng.sample(list(pair.stored.items()), k=len(pair.stored))
    while weights:
        count = rng.randint(1, 9)
        few, weights = weights[:count], weights[count:]
        llm.load_weights((n, buffer[: t.numel()].view(t.shape).copy_(t)) for n, t in few)
    assert answers(llm) == answers(load(pair.new))


def test_graphs_stay_valid(pairs, load, monkeypatch):
    pair = pairs("llama")
    llm, expected = load(pair.old), answers(load(pair.new))
    answers(llm)
    monkeypatch.setattr(recorded, "_Graph", None)
    llm.load_weights(pair.stored)
    assert answers(llm) == expected


def test_a_part_of_a_fused_layer(pairs, load, tmp_path):
    """The rest comes from the checkpoint the first time, and later from the layer itself."""
    pair = pairs("qwen2_moe")
    old, new = load_file(pair.old / "model.safetensors"), pair.stored
    some = QUERY, "model.layers.1.mlp.experts.2.up_proj.weight"
    mixed, llm = shutil.copytree(pair.old, tmp_path / "mixed"), load(pair.old)
    for most, other in (old, new), (new, old):
        llm.load_weights(part := {name: other[name] for name in some})
        save_file(most | part, mixed / "model.safetensors")
        assert answers(llm) == answers(load(mixed))
        llm.load_weights(new)


def test_a_quantised_layer_that_has_changed_needs_all_its_parts(pairs, load):
    pair = pairs("llama")
    llm = load(pair.old, quantization="int8")
    llm.load_weights(pair.stored)
    llm.load_weights({QUERY: pair.stored[QUERY]})
    with pytest.raises(ValueError, match=r"such as model\.layers\.0\.self_attn\.k_proj"):
        answers(llm)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"model.layers.9.mlp.up_proj.weight": torch.ones(1)}, r"no weight model\.layers\.9"),
        ({QUERY: torch.ones(64, 63)}, r"q_proj\.weight must have the shape \[64, 64\], not"),
        ({QUERY: torch.ones(64, 64, dtype=torch.int8)}, "must be torch.float32"),
        ({QUERY: torch.ones(64, 64, device="meta")}, "with values"),
        ([torch.ones(2)], r"\(name, tensor\) pairs"),
        (None, r"\(name, tensor\) pairs"),
    ],
)
def test_a_bad_weight_is_named_and_changes_nothing(weights, message, pairs, load):
    llm = load(pairs("llama").old)
    before = answers(llm)
    with pytest.raises(ValueError, match=message):
        llm.load_weights(weights)
    assert answers(llm) == before


def test_no_tier_of_the_prefix_cache_outlives_its_weights(pairs, load, tmp_path):
    def hits(llm):
        return tiny.generate(llm, PROMPTS[0], max_tokens=1)[0].num_cached_tokens

    pair = pairs("llama")
    tiers = {"kv_offloading_size": 0.01, "kv_offloading_dir": str(tmp_path)}
    llm = load(pair.old, **tiers, enable_sleep_mode=True)
    assert (hits(llm), hits(llm)) == (0, 64)
    llm.sleep(2)
    llm.wake_up(["weights"])
    llm.load_weights(pair.stored)
    llm.wake_up(["kv_cache"])
    assert (hits(llm), hits(llm)) == (0, 64)
    assert answers(llm) == answers(load(pair.new))
    llm.close()
    assert answers(load(pair.old, **tiers)) == answers(load(pair.old))
