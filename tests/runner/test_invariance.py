"""With `batch_invariant=True`, a GPU's tokens and logprobs are bit-identical however they run."""

import random
from functools import partial

import pytest
import transformers

from octavo import SamplingParams
from octavo.ops.runtime import fallbacks, invariance
from octavo.ops.runtime.native import _C
from tests import tiny, tiny_hybrids
from tests.models import test_experts, test_sigmoid_experts
from tests.models.test_pooled_entries import FAMILIES as POOLING
from tests.ops.harness import EMULATED, GPU_BACKENDS
from tests.runner.test_same_answer import alone, answers
from tests.tiny_latent import INDEXER, save_deepseek

pytestmark = pytest.mark.gpu

# On a real GPU, sizes at which libraries do change their algorithm and kernels do split their sums.
WIDE = {"hidden_size": 2048, "intermediate_size": 4096, "num_attention_heads": 16, "head_dim": 128}
LLAMA = tiny.LLAMA | ({"num_hidden_layers": 1} if EMULATED else WIDE)
LLAMA |= {"max_position_embeddings": 4096}
CONTEXT, CHUNK = (18, 13) if EMULATED else (3000, 701)
SMALL = {"max_num_seqs": 4, "num_gpu_blocks_override": 8 + CONTEXT // 4}


@pytest.fixture
def on_gpu(make_llm):
    with GPU_BACKENDS[0].selected() as gpu:
        settings = SMALL | {"device": gpu.device, "batch_invariant": True}
        yield lambda *model, **options: make_llm(*model, **settings | options)


def workload(shared):
    rng = random.Random(0)
    stem = tiny.random_prompt(rng, shared)["prompt_token_ids"]
    tails = (tiny.random_prompt(rng, n)["prompt_token_ids"] for n in (2, 9, 5))
    prompts = [
        {"prompt_token_ids": stem[:kept] + tail}
        for kept, tail in zip((shared, 0, shared), tails, strict=True)
    ]
    scored = {
        "max_tokens": 2 if EMULATED else 40,
        "logprobs": 2,
        "prompt_logprobs": 1,
        "ignore_eos": True,
    }
    return prompts, [SamplingParams(seed=i, temperature=i % 2, **scored) for i in range(3)]


def runs(on_gpu, folder, shared, **options):
    """The answers alone; and then in a batch, in small chunks, and after prefix hits."""
    prompts, params = workload(shared)
    whole = {"enable_prefix_caching": False, "max_num_batched_tokens": shared + 22}
    yield alone(on_gpu(folder, **whole, **options), prompts, params)
    llm = on_gpu(folder, max_num_batched_tokens=min(CHUNK, shared // 2 + 4), **options)
    for _ in range(2):
        outputs = llm.generate(prompts, params, use_tqdm=False)
        yield answers(outputs)
    assert outputs[0].num_cached_tokens


def llama(folder):
    tiny.save_model(folder, transformers.LlamaConfig(**LLAMA))


def test_alone_batched_chunked_and_cached(on_gpu, tmp_path):
    llama(tmp_path)
    expected, *others = runs(on_gpu, tmp_path, CONTEXT + 6)
    assert others == [expected] * 2
    assert not invariance.required()


@pytest.mark.extended
def test_without_the_option_the_bits_differ(on_gpu, tmp_path):
    llama(tmp_path)
    expected, *others = runs(on_gpu, tmp_path, CONTEXT + 6, batch_invariant=False)
    assert others != [expected] * 2


CASES = {
    "float32": (llama, {"dtype": "float32"}),
    "int4": (llama, {"quantization": "int4"}),
    "fp8": (llama, {"quantization": "fp8", "kv_cache_dtype": "fp8"}),
    "drafts": (llama, {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}),
    "experts": (lambda folder: test_experts.save(folder, "qwen2_moe"), {}),
    "delta rule": (lambda folder: tiny_hybrids.save(folder, "qwen3_5_text"), {}),
    "mamba": (lambda folder: tiny_hybrids.save(folder, "nemotron_h"), {}),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.extended
def test_other_kernels(on_gpu, tmp_path, case):
    save, options = CASES[case]
    save(tmp_path)
    expected, *others = runs(on_gpu, tmp_path, CONTEXT if save is llama else 36, **options)
    assert others == [expected] * 2


TWO_LAYERS = {"num_hidden_layers": 2}
OVER_ROWS = POOLING | {
    "deepseek_v3": partial(save_deepseek, **TWO_LAYERS),
    "glm_moe_dsa": partial(save_deepseek, model_type="glm_moe_dsa", **TWO_LAYERS | INDEXER),
}
GROUPED_QUERY = {
    name: partial(test_sigmoid_experts.save, name=name, **TWO_LAYERS)
    for name in ("glm4_moe", "minimax_m2")
}


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=[pytest.mark.extended] * EMULATED) for name in OVER_ROWS]
    + [pytest.param(name, marks=[pytest.mark.slow] * EMULATED) for name in GROUPED_QUERY],
)
def test_the_largest_families(on_gpu, tmp_path, family):
    (OVER_ROWS | GROUPED_QUERY)[family](tmp_path)
    expected, *others = runs(on_gpu, tmp_path, 36, num_gpu_blocks_override=200)
    assert others == [expected] * 2


@pytest.mark.parametrize(
    ("option", "cause"),
    [({"model_impl": "transformers"}, "own families"), ({"attention_backend": "torch"}, "torch")],
    ids=str,
)
def test_what_would_leave_a_sum_to_torch_is_refused(on_gpu, option, cause):
    with pytest.raises(ValueError, match=f"batch_invariant needs .*{cause}"):
        on_gpu(**option)


def test_so_is_torch_in_the_place_of_a_wrong_kernel(on_gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("OCTAVO_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(_C, "norm", lambda out, *_: out.zero_())
    with pytest.raises(ValueError, match="plain torch stands in"):
        on_gpu()
    fallbacks.restore()
