"""DeepSeek-V4 against transformers, and its pooled cache under each of the engine's features."""

import random
from itertools import cycle

import pytest
import torch
from transformers import DeepseekV4Config

from octavo import BeamSearchParams
from octavo.core.cache_spec import FullCache
from octavo.core.options import CacheOptions, EngineOptions
from octavo.layers.collectives import ParallelState
from octavo.models.families.deepseek_v4 import deepseek_v4
from octavo.runner.memory.cache_groups import plan_groups
from octavo.runner.memory.kv_storage import KVStorage
from octavo.runner.model_shard import ModelShard
from tests import tiny
from tests.engine.scripted_drafts import script_drafts
from tests.executor.test_layouts import layout
from tests.frontend.inputs.test_lora import error_with, save_adapter
from tests.models.test_families import scored
from tests.ops.harness import GPU_BACKENDS
from tests.runner.offload.test_tiers import ask, patient  # noqa: F401
from tests.runner.test_hybrid_features import PLAIN, drafting_workload
from tests.runner.test_speculation import NGRAM, run
from tests.tiny_deepseek_v4 import change_tensor, publish, save

pytestmark = pytest.mark.usefixtures("threaded_ranks")

# Three entries of 128 tokens, and a fourth as it generates. The indexer keeps 6 of 128.
LONG = tiny.random_prompt(random.Random(0), 506)
SHORT = tiny.random_prompt(random.Random(1), 150)
EXACT = {"dtype": "float32", "max_num_batched_tokens": 51}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepseek_v4")
    return folder, save(folder)


def assert_matches(llm, model, prompt=SHORT, max_tokens=5):
    tiny.assert_matches_transformers(llm, model, prompt, max_tokens, tolerance=1e-3)


def test_matches_transformers(saved, make_llm):
    assert_matches(make_llm(saved[0], **EXACT), saved[1], LONG)


@pytest.mark.parametrize(
    "changes",
    [
        {"original": False, "rope_scaling": None, "mlp_bias": True, "hc_mult": 2},
        {"compress_ratios": [0] * 4, "tie_word_embeddings": True},
        {"compress_rate_csa": 3, "compress_rate_hca": 10, "sliding_window": 600},
        {"head_dim": 512, "qk_rope_head_dim": 64, "index_head_dim": 128, "sliding_window": 128},
    ],
)
@pytest.mark.extended
def test_other_settings(changes, tmp_path, make_llm):
    model = save(tmp_path, **changes)
    assert_matches(make_llm(tmp_path, **EXACT), model, tiny.random_prompt(random.Random(2), 260))


@pytest.mark.parametrize(
    "expert_dtype",
    ["fp4", *(pytest.param(n, marks=pytest.mark.extended) for n in ("fp8", "nvfp4"))],
)
def test_as_published_on_ranks_and_from_their_saved_state(expert_dtype, tmp_path, make_llm):
    model = save(tmp_path)
    publish(tmp_path, model, expert_dtype)
    llm = make_llm(tmp_path, **EXACT, **layout(2))
    assert_matches(llm, model)
    llm.save_sharded_state(tmp_path / "saved")
    again = make_llm(tmp_path / "saved", load_format="sharded_state", **EXACT, **layout(2))
    prompt = tiny.random_prompt(random.Random(2), 40)
    assert scored(again, prompt) == scored(llm, prompt)


def crossing_pages(count):
    """Requests with common stems, whose answers need a new page of 128."""
    _, params = drafting_workload(count)
    for each in params:
        each.max_tokens, each.stop_token_ids, each.n = 16, [], min(each.n, 2)
    stem = LONG["prompt_token_ids"]
    prompts = [stem[: 114 + 128 * (i % 3 == 0)] + stem[-1 - i :] for i in range(count)]
    return [{"prompt_token_ids": each} for each in prompts], params[:count]


@pytest.mark.parametrize("dtype", ["auto", pytest.param("float32", marks=pytest.mark.extended)])
def test_batched_chunked_cached_preempted_and_speculated(dtype, saved, make_llm):
    folder, (prompts, params) = saved[0], crossing_pages(6 if dtype == "auto" else 14)
    expected, _ = run(make_llm(folder, dtype=dtype, **PLAIN), prompts, params)
    preemptions = accepted = 0
    for options in (
        {"max_num_batched_tokens": 43, "block_size": 128 if dtype == "auto" else 256},
        {"num_gpu_blocks_override": 16, "max_num_batched_tokens": 64, "speculative_config": NGRAM},
    ):
        llm = make_llm(folder, dtype=dtype, **options)
        llm._engine.executor.steps_in_flight += dtype == "auto"
        found, drafts = run(llm, prompts, params)
        assert found == expected, options
        accepted, preemptions = accepted + drafts, preemptions + llm._engine.stats().preemptions
        pool = llm._engine.scheduler.cache.pool
        assert pool.available == pool.size
    assert preemptions and accepted
    *_, again = (tiny.generate(llm, SHORT, max_tokens=1)[0] for _ in range(2))
    assert again.num_cached_tokens == 128


def test_rejected_drafts_and_a_hit_of_the_whole_prompt_change_no_entry(
    saved, make_llm, monkeypatch
):
    """Wrong drafts end groups of both sizes, and cross the end of a page."""
    prompt, greedy = tiny.random_prompt(random.Random(3), 120), {"temperature": 0, "logprobs": 2}
    plain = make_llm(saved[0], **PLAIN)
    (expected,) = tiny.generate(plain, prompt, max_tokens=20, ignore_eos=True, **greedy)[0].outputs
    right = cycle([0, 2, 1])

    def drafts(sequence):
        coming = expected.token_ids[sequence.generated :]
        return [*coming[: next(right)], 0, 0, 0, 0]

    script_drafts(monkeypatch, drafts)
    llm = make_llm(saved[0], speculative_config=NGRAM | {"num_speculative_tokens": 6})
    (found,) = tiny.generate(llm, prompt, max_tokens=20, ignore_eos=True, **greedy)[0].outputs
    assert found.logprobs == expected.logprobs and found.num_accepted_draft_tokens
    page = {"prompt_token_ids": prompt["prompt_token_ids"] + expected.token_ids[:8]}
    (hit,) = tiny.generate(llm, page, max_tokens=12, ignore_eos=True, **greedy)
    assert hit.num_cached_tokens >= 127 and hit.outputs[0].logprobs == expected.logprobs[8:]


def test_beams_copy_pages_that_end_within_a_group(saved, make_llm):
    (folder, model), prompt = saved, tiny.random_prompt(random.Random(0), 125)
    (output,) = make_llm(folder, **EXACT).beam_search([prompt], BeamSearchParams(3, 9, True))
    for beam in output.sequences:
        logprobs = tiny.reference_logprobs(model, beam.tokens)
        expected = sum(logprobs[i - 1, beam.tokens[i]] for i in range(-9, 0)).item()
        assert beam.cum_logprob == pytest.approx(expected, abs=1e-3)


def test_entries_come_back_from_disk(saved, tmp_path, make_llm):
    options = {"kv_offloading_dir": str(tmp_path)}
    with make_llm(saved[0], **options) as llm:
        expected, _ = ask(llm, [LONG])
    assert ask(make_llm(saved[0], **options), [LONG]) == (expected, [384])


@pytest.mark.parametrize(("shards", "stages"), [(4, 1), (1, 4), (2, 2)])
@pytest.mark.extended
def test_on_ranks(shards, stages, saved, make_llm):
    """Four shards split each group of heads, and four stages route by token id in the second."""
    assert_matches(make_llm(saved[0], **EXACT, **layout(shards, stages)), saved[1])


@pytest.mark.extended
def test_with_an_adapter(saved, tmp_path, make_llm):
    targets = ["q_a_proj", "q_b_proj", "kv_proj", "gate_proj", "o_b_proj", "weights_proj"]
    model, adapter = save_adapter(tmp_path, saved[1], target_modules=targets)
    llm = make_llm(saved[0], enable_lora=True, **EXACT, **layout(2))
    assert error_with(llm, model, adapter, SHORT) < 1e-3 < error_with(llm, model, None, SHORT)


@pytest.mark.gpu
@pytest.mark.extended
def test_on_a_gpu(tmp_path, make_llm):
    sizes = {"num_hidden_layers": 2, "compress_ratios": [4, 128], "num_hash_layers": 1}
    model = save(tmp_path, compress_rate_hca=16, index_topk=3, **sizes)
    with GPU_BACKENDS[0].selected() as gpu:
        small = {"max_num_seqs": 2, "num_gpu_blocks_override": 64, "max_num_batched_tokens": 18}
        llm = make_llm(tmp_path, device=gpu.device, dtype="float32", **small)
        assert_matches(llm, model, tiny.random_prompt(random.Random(0), 31), 3)


@pytest.mark.gpu
@pytest.mark.slow
def test_as_published_on_a_gpu_in_16_bits(tmp_path, make_llm, monkeypatch):
    """Every entry is selected, since rounding may change a choice. Inputs keep their 16 bits."""
    monkeypatch.setattr("octavo.ops.runtime.fallbacks._withdrawn", {"scaled_matmul"})
    sizes = {"num_hidden_layers": 2, "compress_ratios": [4, 128], "index_topk": 40}
    model = save(tmp_path, **sizes)
    publish(tmp_path, model, "fp4", **sizes)
    with GPU_BACKENDS[0].selected() as gpu:
        small = {"max_num_seqs": 2, "num_gpu_blocks_override": 64, "max_num_batched_tokens": 70}
        llm = make_llm(tmp_path, device=gpu.device, dtype="float16", **small)
        (output,) = tiny.generate(llm, SHORT, max_tokens=2, logprobs=0, prompt_logprobs=0)
    assert tiny.logprob_errors(output, model).mean() < 0.02


def test_a_page_of_lasting_entries_has_no_room_to_spare():
    """At the sizes of V4-Flash: 21 layers pool 4 tokens and have an indexer, and 20 pool 128."""
    model = deepseek_v4(DeepseekV4Config(compress_ratios=[0, 0, *[4, 128] * 20, 4]), None)
    groups = plan_groups(model)
    storage = KVStorage(model, groups, CacheOptions(), torch.bfloat16, torch.device("cpu"))
    assert groups.count(FullCache()) == 1 and storage.page_size == 128
    assert storage.page_bytes == 2 * (21 * 32 * (512 + 128) + 20 * 512)
    at_rest = sum(group.peak_pages(1 << 20, 1, 128) for group in groups[1:])
    assert at_rest * storage.page_bytes < 80 << 20


def test_an_fp8_page_holds_one_layers_inputs_in_16_bits(tmp_path):
    layers = {"compress_ratios": [0, 0, *[4, 128] * 20, 4], "dtype": "bfloat16"}
    DeepseekV4Config(architectures=["DeepseekV4ForCausalLM"], **layers).save_pretrained(tmp_path)
    options = EngineOptions.from_keywords(model=str(tmp_path), kv_cache_dtype="fp8")
    shard = ModelShard(options, ParallelState.of(options.parallel, 0))
    storage = KVStorage(shard.model, shard.groups, options.cache, shard.dtype, torch.device("cpu"))
    assert shard.groups.count(FullCache()) == 1 and storage.page_bytes == 128 * 4096


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block_size": 64}, "block_size=64 must be a multiple of 128"),
        ({"tensor_parallel_size": 3}, "4 attention heads in 2 groups evenly. It may be 1, 2, 4"),
        ({"hf_overrides": {"scoring_func": "softmax"}}, "scoring_func 'softmax'"),
        ({"hf_overrides": {"o_groups": 3}}, "o_groups 3"),
        ({"hf_overrides": {"index_topk": 0}}, "index_topk 0"),
        ({"hf_overrides": {"index_head_dim": 24}}, "an entry of 24 channels"),
    ],
)
def test_refusals(options, message, saved, make_llm):
    with pytest.raises(ValueError, match=message):
        make_llm(saved[0], **options)


@pytest.mark.extended
def test_a_table_of_other_experts_is_refused_and_a_dummy_one_runs(tmp_path, make_llm):
    save(tmp_path)
    change_tensor(tmp_path, "tid2eid", lambda table: table + 1)
    with pytest.raises(ValueError, match="tid2eid names an expert beyond the 6"):
        make_llm(tmp_path)
    assert scored(make_llm(tmp_path, load_format="dummy", quantization="int8"), SHORT)
