"""DeepSeek-V3.2 and GLM-5 against transformers, with prompts of which the indexer keeps little."""

import random

import pytest
from transformers import AutoConfig

from octavo.core.options import ModelOptions
from octavo.models.build import build_model
from octavo.models.config.hf import read_config
from octavo.models.transforms.pipeline_parallel import plan_stages
from octavo.sampling_params import BeamSearchParams
from octavo.weights.repository import Repository
from tests import published, tiny
from tests.executor.test_layouts import layout
from tests.models.test_experts import assert_same_in_any_batch
from tests.models.test_families import CHUNKED
from tests.models.test_hybrids import PROMPT, SMALL, add_tensors, assert_matches
from tests.ops.harness import GPU_BACKENDS
from tests.tiny_latent import DEEPSEEK, INDEXER, YARN, save_deepseek

pytestmark = pytest.mark.usefixtures("threaded_ranks")

SHARING = {"num_hidden_layers": 4, "indexer_types": ["full", "full", "shared", "shared"]}
FAMILIES = {"deepseek_v32": INDEXER | {"rope_scaling": YARN}, "glm_moe_dsa": INDEXER | SHARING}


@pytest.fixture(scope="module", params=FAMILIES)
def saved(request, tmp_path_factory):
    """The folder of a small model, and transformers' model of it."""
    folder = tmp_path_factory.mktemp(request.param)
    return folder, save_deepseek(folder, request.param, **FAMILIES[request.param])


def errors(llm, model, prompt=PROMPT):
    (output,) = tiny.generate(llm, prompt, prompt_logprobs=0, logprobs=0, max_tokens=1)
    return tiny.logprob_errors(output, model)


def shapes_of(folder, model_type, **settings):
    AutoConfig.for_model(model_type, **settings).save_pretrained(folder)
    options = ModelOptions(str(folder))
    return build_model(read_config(Repository(options)), options)


def test_matches_transformers_and_itself_in_any_batch(saved, make_llm):
    llm = make_llm(saved[0], model_impl="octavo", **CHUNKED)
    assert_matches(llm, saved[1])
    assert_same_in_any_batch(llm)


def test_the_indexer_drops_tokens_that_would_matter(saved, make_llm):
    keeping_all = make_llm(saved[0], hf_overrides={"index_topk": 500}, **CHUNKED)
    off, kept = errors(keeping_all, saved[1]), INDEXER["index_topk"]
    assert off[:kept].max() < 1e-3 and off[2 * kept :].median() > 0.05


def test_on_tensor_ranks_and_pipeline_stages(saved, make_llm):
    assert_matches(make_llm(saved[0], **CHUNKED, **layout(2, 2)), saved[1], max_tokens=2)


@pytest.mark.parametrize("saved", ["glm_moe_dsa"], indirect=True)
def test_hits_chunks_preemption_and_drafts_change_no_bit(saved, make_llm):
    def answers(llm):
        prompts = [{"prompt_token_ids": [5, 6, 7, 8] * n} for n in (11, 12, 3)]
        outputs = tiny.generate(llm, prompts, temperature=0, logprobs=1, max_tokens=30)
        return [output.outputs[0].logprobs for output in outputs], outputs[0].num_cached_tokens

    usual = make_llm(saved[0], dtype="float32")
    expected, _ = answers(usual)
    assert answers(usual) == (expected, 32)
    for options in [
        {"enable_prefix_caching": False, "enforce_eager": True, "block_size": 32},
        {"num_gpu_blocks_override": 7, "max_model_len": 112},
        {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}},
    ]:
        assert answers(make_llm(saved[0], **CHUNKED | options))[0] == expected


@pytest.mark.parametrize("saved", ["deepseek_v32"], indirect=True)
def test_beams_copy_the_indexers_keys(saved, make_llm):
    params = BeamSearchParams(beam_width=3, max_tokens=5, ignore_eos=True)
    (found,) = make_llm(saved[0], **CHUNKED).beam_search([PROMPT], params, use_tqdm=False)
    for beam in found.sequences:
        logprobs = tiny.reference_logprobs(saved[1], beam.tokens)[-6:-1]
        assert abs(logprobs[range(5), beam.tokens[-5:]].sum() - beam.cum_logprob) < 1e-3


@pytest.mark.extended
@pytest.mark.parametrize("name", FAMILIES)
def test_block_fp8_as_it_is_published(name, tmp_path, make_llm):
    """The indexer's weights and the routers stay floats, though the config does not say so."""
    sizes = {"hidden_size": 64, "q_lora_rank": 64, "v_head_dim": 32}
    sizes |= {"intermediate_size": 64, "moe_intermediate_size": 64}
    model = save_deepseek(tmp_path, name, **FAMILIES[name] | sizes)
    rules = {r"(?<!weights)_proj(_with_mqa)?$|\.wq_b$|\.wk$": published.block_fp8}
    method = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0"}
    method |= {"activation_scheme": "dynamic", "weight_block_size": [32, 32]}
    model = published.quantize(tmp_path, model, rules, quantization_config=method)
    for shards in 1, 2:
        assert_matches(make_llm(tmp_path, **CHUNKED, **layout(shards)), model, max_tokens=2)


@pytest.mark.extended
def test_the_published_widths_over_a_long_prompt(tmp_path, make_llm):
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128}
    model = save_deepseek(tmp_path, "deepseek_v32", **sizes, index_n_heads=64, index_topk=150)
    llm = make_llm(tmp_path, dtype="float32", max_num_batched_tokens=100)
    assert_matches(llm, model, tiny.random_prompt(random.Random(0), 450))


@pytest.mark.gpu
@pytest.mark.extended
@pytest.mark.parametrize("saved", ["glm_moe_dsa"], indirect=True)
def test_on_a_gpu(saved, make_llm):
    prompt = tiny.random_prompt(random.Random(0), 27)
    with GPU_BACKENDS[0].selected() as gpu:
        llm = make_llm(saved[0], device=gpu.device, **CHUNKED, **SMALL)
        assert_matches(llm, saved[1], prompt, 3)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("saved", ["deepseek_v32"], indirect=True)
@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
def test_on_tensor_cores(kv_cache_dtype, saved, make_llm):
    """Rounding may change a choice, so the measure is the error of not choosing at all."""
    prompt = tiny.random_prompt(random.Random(0), 40)
    dense = make_llm(saved[0], hf_overrides={"index_topk": 500}, **CHUNKED)
    limit = errors(dense, saved[1], prompt)[20:].median() / 3
    options = CHUNKED | SMALL | {"dtype": "bfloat16", "kv_cache_dtype": kv_cache_dtype}
    with GPU_BACKENDS[0].selected() as gpu:
        llm = make_llm(saved[0], device=gpu.device, **options)
        assert errors(llm, saved[1], prompt)[20:].median() < limit


def test_a_checkpoint_may_hold_indexers_for_the_layers_that_share(tmp_path, make_llm):
    model = save_deepseek(tmp_path, "glm_moe_dsa", **FAMILIES["glm_moe_dsa"])
    add_tensors(tmp_path, "model.layers.2.self_attn.indexer.wk.weight")
    assert_matches(make_llm(tmp_path, **CHUNKED), model, max_tokens=1)
    add_tensors(tmp_path, "model.layers.1.self_attn.indexer.other.weight")
    with pytest.raises(ValueError, match=r"does not use, such as model\.layers\.1\.self_attn"):
        make_llm(tmp_path)


def test_only_layers_with_an_indexer_cache_its_keys_and_stages_begin_at_those(tmp_path):
    model = shapes_of(tmp_path, "glm_moe_dsa", index_topk_freq=4)
    full = [0, *range(1, 78, 4)]
    specs = [layer.cache_spec for layer in model.layers() if hasattr(layer, "cache_spec")]
    assert sum(spec.elements for spec in specs) == 78 * 576 + len(full) * 128
    for stages in range(1, len(full) + 1):
        counts = plan_stages(model, stages)
        assert len(counts) == stages and sum(counts) == 78 and min(counts) > 0
        assert {sum(counts[:stage]) for stage in range(stages)} <= set(full)
        assert max(counts) <= 78 / stages + 6
    with pytest.raises(ValueError, match=r"size=22 cannot work: .* 'shared' .* may be 1 to 21"):
        plan_stages(model, 22)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"indexer_types": ["shared", "full"]}, "full, in the first layer"),
        ({"indexer_types": ["full", "other"]}, "full or shared for each of 2 layers"),
        ({"indexer_types": ["full"]}, "full or shared for each of 2 layers"),
        ({"index_head_dim": 40}, "keys of 40 channels"),
        ({"index_head_dim": 16, "qk_rope_head_dim": 32}, "index_head_dim 16"),
        ({"index_topk": 0}, "cannot keep 0 entries"),
        ({"q_lora_rank": 0}, "q_lora_rank 0"),
    ],
)
def test_what_cannot_run_is_refused_by_name(changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        shapes_of(tmp_path, "glm_moe_dsa", **DEEPSEEK | INDEXER | changes)
