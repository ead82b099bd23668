"""Gemma 4 and Muse against transformers, on small random models. Their images are tested apart."""

import random

import pytest
import torch
from transformers import AutoConfig

from octavo import SamplingParams
from octavo.core.step import Limits
from octavo.models.blocks.gemma4 import Gemma4Block
from octavo.models.families.gemma4 import gemma4
from octavo.runner.memory.cache_groups import assign_layers, plan_groups
from tests import tiny
from tests.executor.test_layouts import layout
from tests.frontend.inputs.test_lora import error_with, save_adapter
from tests.models.test_experts import assert_same_in_any_batch, round_to_fp8
from tests.models.test_families import CHUNKED, scored
from tests.models.test_hybrids import (
    PROMPT,
    SMALL,
    add_tensors,
    assert_bfloat16_strays_little,
    assert_matches,
    edit_config,
)
from tests.ops.harness import GPU_BACKENDS
from tests.tiny_gemma4 import FAMILIES, FULL, config_of, layers, save

pytestmark = [
    pytest.mark.usefixtures("threaded_ranks"),
    pytest.mark.filterwarnings("ignore:::peft"),
]

SHARING = "gemma4_text small"
DISTINCT = "gemma4_text experts", SHARING, "muse_glimmer"


def each_of(names, *quick):
    marks = {name: () if name in quick else pytest.mark.extended for name in names}
    return pytest.mark.parametrize("name", [pytest.param(n, marks=m) for n, m in marks.items()])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives a family's folder and transformers' model."""
    made = {}

    def get(name):
        if name not in made:
            folder = tmp_path_factory.mktemp("model")
            made[name] = folder, save(folder, name)
        return made[name]

    return get


@pytest.mark.parametrize("name", FAMILIES)
def test_matches_transformers_and_itself_in_any_batch(name, saved, make_llm):
    folder, model = saved(name)
    llm = make_llm(folder, **CHUNKED)
    assert_matches(llm, model)
    assert_same_in_any_batch(llm)


@each_of(FAMILIES, *DISTINCT)
def test_on_two_shards_and_two_stages(name, saved, make_llm):
    folder, model = saved(name)
    llm = make_llm(folder, **CHUNKED, **layout(2, 2))
    assert_matches(llm, model)
    assert_continues_alike(llm, model, random_prompts()[2:])


@pytest.mark.gpu
@pytest.mark.extended
@pytest.mark.parametrize("name", FAMILIES)
def test_on_a_gpu(name, saved, make_llm):
    folder, model = saved(name)
    prompt = tiny.random_prompt(random.Random(0), 27)
    with GPU_BACKENDS[0].selected() as gpu:
        llm = make_llm(folder, device=gpu.device, **CHUNKED, **SMALL)
        assert_continues_alike(llm, model, [prompt | {"cache_salt": "unscored"}])
        assert_matches(llm, model, prompt, 2)


@pytest.mark.gpu
@pytest.mark.extended
@pytest.mark.parametrize("name", DISTINCT)
def test_bfloat16_on_a_gpu_strays_no_further_than_in_transformers(name, tmp_path, make_llm):
    """A token takes all the experts, since rounding would decide a near tie between two."""
    model = save(tmp_path, name, **{"top_k_experts": 5} if "experts" in name else {})
    assert_bfloat16_strays_little(make_llm, tmp_path, model)


@each_of(DISTINCT, SHARING)
def test_adapters_of_every_projection_match_peft(name, saved, tmp_path, make_llm):
    folder, base = saved(name)
    model, adapter = save_adapter(tmp_path, base)
    ranks = layout(2, 2) if name == SHARING else layout(2)
    llm = make_llm(folder, enable_lora=True, **CHUNKED, **ranks)
    assert error_with(llm, model, adapter) < 1e-3 < error_with(llm, model, None)
    assert_continues_alike(llm, model, random_prompts(), [adapter, None, adapter], base)


@pytest.mark.extended
@pytest.mark.parametrize("name", DISTINCT)
def test_an_fp8_checkpoint_matches_its_dequantised_model(name, tmp_path, make_llm):
    model = round_to_fp8(tmp_path, save(tmp_path, name))
    assert_matches(make_llm(tmp_path, **CHUNKED), model)


@each_of(DISTINCT, SHARING)
def test_quantised_as_it_loads(name, saved, make_llm):
    folder, model = saved(name)
    errors = []
    for quantization in "int8", "int4":
        llm = make_llm(folder, quantization=quantization, **CHUNKED)
        (output,) = tiny.generate(llm, PROMPT, prompt_logprobs=3, logprobs=3, max_tokens=1)
        errors.append(tiny.logprob_errors(output, model).median())
    assert 1e-4 < errors[0] < min(errors[1] / 3, 0.1)
    assert_same_in_any_batch(llm)


def random_prompts():
    return [tiny.random_prompt(random.Random(n), n) for n in (61, 2, 30)]


def assert_continues_alike(llm, model, prompts, adapters=None, base=None):
    """With no prompt logprobs, so that most tokens skip the query-only layers."""
    params = SamplingParams(temperature=0, logprobs=3, max_tokens=3, ignore_eos=True)
    outputs = llm.generate(prompts, params, lora_request=adapters, use_tqdm=False)
    for output, adapter in zip(outputs, adapters or [True] * len(prompts), strict=True):
        prompt, sample = output.prompt_token_ids, output.outputs[0]
        expected = tiny.reference_logprobs(model if adapter else base, prompt + sample.token_ids)
        for row, entries in zip(expected[len(prompt) - 1 : -1], sample.logprobs, strict=True):
            assert max(abs(entry.logprob - row[token]) for token, entry in entries.items()) < 1e-3


@pytest.mark.parametrize("name", ["gemma4_text experts", SHARING])
def test_the_last_layers_run_only_for_wanted_logits(name, saved, make_llm, monkeypatch):
    rows, forward = [], Gemma4Block.forward

    def counting(self, residual, *others):
        rows.append(len(residual))
        return forward(self, residual, *others)

    monkeypatch.setattr(Gemma4Block, "forward", counting)
    folder, model = saved(name)
    assert_continues_alike(make_llm(folder, enforce_eager=True, **CHUNKED), model, random_prompts())
    every, sampled = 61 + 2 + 30 + 3 * 2, 3 * 3
    assert sum(rows) == (3 * every + 3 * sampled if name == SHARING else every + sampled)


def test_skipping_layers_changes_no_bit_with_scores_hits_and_drafts(saved, make_llm, monkeypatch):
    folder, rng = saved(SHARING)[0], random.Random(0)
    shared = [rng.randrange(3, 9) for _ in range(60)]
    prompts = [{"prompt_token_ids": [*shared[: rng.randrange(1, 60)], 9 + i]} for i in range(12)]
    params = [
        SamplingParams(
            temperature=0, logprobs=1, prompt_logprobs=rng.choice([None, 1]), max_tokens=9
        )
        for _ in prompts
    ]
    drafting = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}

    def answers(**options):
        llm = make_llm(folder, **CHUNKED, **options)
        outputs = llm.generate(prompts, params, use_tqdm=False)
        return [(each.prompt_logprobs, each.outputs[0].logprobs) for each in outputs]

    skipping = answers(speculative_config=drafting, max_num_seqs=3)
    monkeypatch.setattr("octavo.runner.runner.has_tail", lambda _: False)
    assert skipping == answers()


def test_a_checkpoint_as_its_publisher_spells_it(tmp_path, make_llm):
    """Its config has no `per_layer_config`, and its sharing layers still have keys and values."""
    model = save(tmp_path, "gemma4_unified_text")
    edit_config(tmp_path, "per_layer_config", global_head_dim=32, num_global_key_value_heads=1)
    add_tensors(tmp_path, *(f"model.layers.4.self_attn.{x}.weight" for x in ("k_norm", "v_proj")))
    assert_matches(make_llm(tmp_path, **CHUNKED), model, max_tokens=1)
    add_tensors(tmp_path, "model.layers.3.self_attn.v_proj.weight")
    with pytest.raises(ValueError, match=r"does not use, such as model\.layers\.3\.self_attn\.v_"):
        make_llm(tmp_path)


def test_one_saved_without_its_head_embeds(saved, tmp_path, make_llm):
    model = saved(SHARING)[1].model
    model.save_pretrained(tmp_path)
    with torch.no_grad():
        expected = model(torch.tensor([PROMPT["prompt_token_ids"]])).last_hidden_state[0, -1]
    (output,) = make_llm(tmp_path, **CHUNKED).embed(PROMPT, use_tqdm=False)
    found = torch.tensor(output.outputs.embedding)
    torch.testing.assert_close(found, expected / expected.norm(), atol=1e-5, rtol=0)


@pytest.mark.extended
def test_a_sharded_checkpoint_loads_again(tmp_path, make_llm):
    save(
        tmp_path,
        SHARING,
        enable_moe_block=True,
        num_experts=4,
        top_k_experts=2,
        moe_intermediate_size=32,
    )
    llm = make_llm(tmp_path, quantization="int8", **CHUNKED, **layout(1, 2))
    llm.save_sharded_state(tmp_path / "saved")
    again = make_llm(tmp_path / "saved", load_format="sharded_state", **CHUNKED, **layout(1, 2))
    assert scored(again, PROMPT) == scored(llm, PROMPT)


def published(period, count, window, kv_heads, full_kv_heads, shared=0):
    return layers(("w" * (period - 1) + "F") * (count // period)) | {
        "sliding_window": window,
        "num_attention_heads": 32,
        "num_key_value_heads": kv_heads,
        "num_global_key_value_heads": full_kv_heads,
        "attention_k_eq_v": True,
        "num_kv_shared_layers": shared,
    }


@pytest.mark.parametrize(
    ("shape", "most_waste"),
    [
        pytest.param(published(5, 35, 512, 1, 1, shared=20), 1.03, id="E2B"),
        pytest.param(published(6, 42, 512, 2, 2, shared=18), 1.03, id="E4B"),
        pytest.param(published(6, 48, 1024, 8, 1), 1.1, id="12B"),
        pytest.param(published(6, 30, 1024, 8, 2), 1.25, id="26B-A4B"),
        pytest.param(published(6, 60, 1024, 16, 4), 1.05, id="31B"),
    ],
)
def test_the_longest_context_takes_little_more_cache_than_its_design_needs(shape, most_waste):
    length = 131_072
    model = gemma4(AutoConfig.for_model("gemma4_text", **shape), length)
    groups = plan_groups(model)
    members = assign_layers(model, groups)
    page = 16 * max(sum(layer.cache_spec.elements for layer in group) for group in members)
    sizes = {"vocab_size": 1, "max_sequences": 1, "pages": 0, "page_size": 16}
    limits = Limits(**sizes, max_length=length, max_step_tokens=512, groups=groups)

    writing = shape["layer_types"][: shape["num_hidden_layers"] - shape["num_kv_shared_layers"]]
    full = length * 2 * shape["num_global_key_value_heads"] * 512
    windowed = shape["sliding_window"] * 2 * shape["num_key_value_heads"] * 256
    needed = sum(full if kind == FULL else windowed for kind in writing)
    assert needed <= limits.peak_pages(length) * page < most_waste * needed


def test_a_context_runs_in_a_cache_that_only_its_windows_make_large_enough(saved, make_llm):
    folder, model = saved(SHARING)
    llm = make_llm(folder, num_gpu_blocks_override=2 * 32 + 5, **CHUNKED)  # Two full groups.
    assert_matches(llm, model, tiny.random_prompt(random.Random(0), 500))


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"use_bidirectional_attention": "all"}, {}, "use_bidirectional_attention 'all'"),
        ({"num_kv_shared_layers": 5}, {}, "num_kv_shared_layers 5"),
        ({"vocab_size_per_layer_input": 100}, {}, "vocab_size_per_layer_input 100"),
        ({"per_layer_config": {1: {"head_dim": 32}}}, {}, "per_layer_config with 'head_dim'"),
        ({"per_layer_config": {1: {"intermediate_size": 8}}}, {}, "with 'intermediate_size'"),
        ({"per_layer_config": {1: {"skip": ["mlp"]}}}, {}, "with 'skip'"),
        ({"enable_moe_block": True}, {}, "a number of experts of 0"),
        ({}, layout(4), "the 6 attention heads. It may be 1, 2, 6 for"),
        ({}, layout(1, 4), "its last 4 share keys and values. It may be 1 to 3"),
    ],
)
def test_what_cannot_run_is_refused_by_name(changes, options, message, tmp_path, make_llm):
    config_of(SHARING, **changes).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        make_llm(tmp_path, load_format="dummy", **options)
