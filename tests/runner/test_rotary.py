"""LongRoPE and dynamic NTK, whose frequencies follow each sequence's own length."""

import random
from copy import deepcopy

import pytest
import torch
from transformers import AutoConfig

from octavo import SamplingParams
from tests import tiny
from tests.ops.harness import GPU_BACKENDS

LIMIT = 32
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.1] * 4,
    "long_factor": [1.5 + i for i in range(8)],
    "original_max_position_embeddings": LIMIT,
}
DYNAMIC = {"rope_type": "dynamic", "factor": 3.0}
SHAPE = tiny.LLAMA | {"hidden_size": 96, "pad_token_id": 0}
MODELS = {
    "longrope": ("phi3", LONGROPE, 96),
    "dynamic": ("llama", DYNAMIC, LIMIT),
    "dynamic in the fallback": ("cohere", DYNAMIC, LIMIT),
}
STEM = tiny.random_prompt(random.Random(0), 60)["prompt_token_ids"]
# They stay short, cross the limit, start at it, and start beyond it. All share their first page.
PROMPTS = [{"prompt_token_ids": STEM[:length]} for length in (18, 27, LIMIT, LIMIT + 1, 50)]
GREEDY = {"temperature": 0, "logprobs": 3, "prompt_logprobs": 3, "ignore_eos": True}


@pytest.fixture(scope="module")
def saved(request, tmp_path_factory):
    family, rope, positions = MODELS[request.param]
    settings = SHAPE | {"rope_parameters": dict(rope), "max_position_embeddings": positions}
    if family == "phi3":
        settings["original_max_position_embeddings"] = LIMIT
    folder = tmp_path_factory.mktemp(family)
    return folder, tiny.save_model(folder, AutoConfig.for_model(family, **settings))


native = pytest.mark.parametrize("saved", ["longrope", "dynamic"], indirect=True)


def errors(output, model):
    """How far each logprob of a greedy output is from that of transformers' `generate`."""
    model, ids = deepcopy(model), output.prompt_token_ids  # It remembers its longest pass.
    sample = output.outputs[0]
    expected = tiny.reference_logprobs(model, ids)[:-1]
    generated = model.generate(
        torch.tensor([ids]),
        attention_mask=torch.ones(1, len(ids), dtype=torch.long),
        do_sample=False,
        max_new_tokens=len(sample.token_ids),
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    expected = torch.cat([expected, torch.cat(generated.logits).log_softmax(-1)])
    positions = zip(expected, output.prompt_logprobs[1:] + sample.logprobs, strict=True)
    return [abs(e.logprob - row[token]) for row, each in positions for token, e in each.items()]


def assert_generates_as_transformers(llm, model, prompts, max_tokens):
    for output in tiny.generate(llm, prompts, max_tokens=max_tokens, **GREEDY):
        assert max(errors(output, model)) < 2e-3


@pytest.mark.parametrize(
    ("saved", "model_impl"),
    [*((name, "auto") for name in MODELS), ("longrope", "transformers")],
    indirect=["saved"],
)
def test_each_sequence_of_a_batch_has_its_own_frequencies(saved, model_impl, make_llm):
    folder, model = saved
    llm = make_llm(folder, dtype="float32", max_num_batched_tokens=23, model_impl=model_impl)
    assert_generates_as_transformers(llm, model, PROMPTS, 12)
    assert_generates_as_transformers(llm, model, PROMPTS[::-1], 12)  # Now from the cache.


@native
@pytest.mark.gpu
def test_each_sequence_has_its_own_frequencies_in_a_gpus_graphs(saved, make_llm):
    small = {"max_num_batched_tokens": 28, "max_num_seqs": 4, "num_gpu_blocks_override": 64}
    with GPU_BACKENDS[0].selected() as gpu:
        llm = make_llm(saved[0], device=gpu.device, dtype="float32", **small)
        assert_generates_as_transformers(llm, saved[1], [PROMPTS[1], PROMPTS[3]], 8)


@native
def test_the_answer_is_the_same_however_it_is_computed(saved, make_llm, threaded_ranks):
    folder, _ = saved
    params = SamplingParams(max_tokens=40, **GREEDY)

    def answers(llm, prompts):
        outputs = llm.generate(prompts, params, use_tqdm=False)
        return [(each.prompt_logprobs, each.outputs[0].logprobs) for each in outputs]

    plain = make_llm(folder, enable_prefix_caching=False, enforce_eager=True)
    expected = [answers(plain, prompt)[0] for prompt in PROMPTS]
    crowded = make_llm(folder, num_gpu_blocks_override=7, max_num_batched_tokens=11)
    drafting = make_llm(folder, speculative_config={"model": str(folder)})
    for llm in crowded, drafting, make_llm(folder, pipeline_parallel_size=2):
        assert answers(llm, PROMPTS) == expected
    assert crowded._engine.stats().preemptions
    stats = drafting._engine.stats()
    assert stats.accepted_drafts == stats.draft_tokens > 0  # The draft model follows too.
