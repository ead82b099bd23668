"""Random mixes of features: every answer is the one that its request gets alone, bit for bit."""

import random
from dataclasses import replace

import pytest
from transformers import AutoConfig

from octavo import SamplingParams, StructuredOutputsParams
from octavo.core.messages import Abort
from tests import tiny, tiny_hybrids, tiny_media
from tests.frontend.inputs.test_lora import save_adapter
from tests.models import test_experts, test_families

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

KINDS = "windows", "experts", "images", "hybrid"
REQUESTS = 10


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The folder of each kind of model, and the adapters that suit it."""
    found = {}
    for kind in KINDS:
        folder, tokenizer = tmp_path_factory.mktemp(kind), tiny_media.byte_tokenizer()
        size = {"vocab_size": len(tokenizer)}
        if kind == "images":
            base, processor = tiny_media.save_llava(folder)
            tokenizer = processor.tokenizer
        elif kind == "experts":
            base = test_experts.save(folder, "qwen2_moe", **size)
        elif kind == "hybrid":
            base = tiny_hybrids.save(folder, "qwen3_5_text", **size)
        else:
            config = AutoConfig.for_model("gemma2", **test_families.FAMILIES["gemma2"] | size)
            base = tiny.save_model(folder, config)
        tokenizer.save_pretrained(folder)
        targets = {"target_modules": r"(?!.*vision).*\.([qvo]_proj|in_proj_qkv)"}
        found[kind] = folder, [save_adapter(folder / str(i), base, i, **targets)[1] for i in (1, 2)]
    return found


def draw_request(rng, stem, images, adapters):
    text = stem[: rng.choice([0, 33, 70])] + "".join(rng.choices("abc ", k=rng.randint(1, 20)))
    pictures = [tiny_media.picture(rng.randrange(3)) for _ in range(rng.randint(0, 2) * images)]
    prompt = (
        tiny_media.with_images("<image>" * len(pictures) + text, *pictures) if pictures else text
    )
    drawing = [
        {"temperature": 0, "frequency_penalty": rng.choice([0, 0.5])},
        {"seed": rng.randrange(100), "top_k": 20, "n": rng.choice([1, 2])},
    ]
    shape = [{}, {"structured_outputs": StructuredOutputsParams(regex="(ab|ca ){3,9}")}]
    beams = {"use_beam_search": True, "n": 2}
    params = beams if rng.random() < 0.15 else rng.choice(drawing) | rng.choice(shape)
    params = SamplingParams(max_tokens=rng.randint(1, 30), logprobs=1, **params)
    return prompt, params, rng.choice([None, *adapters])


def abort_at_random(engine, rng):
    """Returns the ids of the requests that have been aborted so far."""
    step, aborted = engine.step, set()

    def abort_and_step():
        if len(aborted) < 3 and engine.scheduler.requests and rng.random() < 0.05:
            aborted.add(victim := rng.choice(list(engine.scheduler.requests)))
            engine.submit(Abort(victim))
        return step()

    engine.step = abort_and_step
    return aborted


@pytest.mark.parametrize("seed", range(24))
def test_a_random_mix(seed, models, make_llm, threaded_ranks):
    rng, kind = random.Random(seed), KINDS[seed % len(KINDS)]
    folder, adapters = models[kind]
    numerics = {
        "skip_tokenizer_init": False,
        "quantization": rng.choice([None, "int8", "int4", "fp8"]),
        "kv_cache_dtype": rng.choice(["auto", "fp8"]),
        "enable_lora": True,
        "max_model_len": 160,
    }
    ngram = {"method": "ngram", "prompt_lookup_min": 1, "disable_by_batch_size": 100}
    crowding = {
        "speculative_config": rng.choice([None, ngram]),
        "num_gpu_blocks_override": rng.choice([22, 200]),
        "max_num_batched_tokens": rng.choice([11, 64]),
        "max_num_seqs": rng.choice([3, 32]),
        "enable_prefix_caching": rng.random() < 0.75,
        "pipeline_parallel_size": rng.choice([1, 1, 2]),
    }
    if kind == "hybrid":
        crowding["num_state_slots"] = rng.choice([2, 7, None])
    stem = "".join(rng.choices("abc ", k=70))
    requests = [draw_request(rng, stem, kind == "images", adapters) for _ in range(REQUESTS)]

    crowded = make_llm(folder, **numerics, **crowding)
    crowded._engine.executor.steps_in_flight = rng.choice([1, 2])
    aborted = abort_at_random(crowded._engine, rng)
    prompts, params, chosen = zip(*requests, strict=True)
    outputs = crowded.generate(prompts, params, lora_request=chosen, use_tqdm=False)
    assert crowded._engine.stats().pages_held == 0

    plain = make_llm(folder, enable_prefix_caching=False, **numerics)
    for (prompt, params, adapter), output in zip(requests, outputs, strict=True):
        (alone,) = plain.generate(prompt, params, lora_request=adapter, use_tqdm=False)
        if output.request_id not in aborted:
            assert [
                replace(s, num_accepted_draft_tokens=0) for s in output.outputs
            ] == alone.outputs
            continue
        for cut, whole in zip(output.outputs, alone.outputs, strict=True):
            assert cut.logprobs == whole.logprobs[: len(cut.token_ids)]
