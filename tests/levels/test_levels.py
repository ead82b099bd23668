"""Whole models on the levels that this machine lacks, and how a machine's level is found."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, MixtralConfig

from octavo.cli.doctor import kernels
from octavo.cli.doctor.findings import Problem
from tests import levels, tiny
from tests.ops.harness import BFLOAT_LEVELS

pytestmark = pytest.mark.extended
every_level = pytest.mark.parametrize("level", levels.LEVELS, ids=str)
bfloat_levels = pytest.mark.parametrize(
    "level", [each for each in levels.LEVELS if each.level in BFLOAT_LEVELS], ids=str
)
# A call copies each of its tensors whole, so the cache must be small.
SMALL = {"enforce_eager": True, "num_gpu_blocks_override": 40, "max_num_seqs": 4}
SCORING = {"temperature": 0, "logprobs": 3, "prompt_logprobs": 3, "ignore_eos": True}


@pytest.fixture(scope="module", params=[LlamaConfig, MixtralConfig])
def bfloat_model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bfloat")
    tiny.save_model(folder, request.param(**tiny.LLAMA)).bfloat16().save_pretrained(folder)
    return folder


def mean_errors(llm, folder, prompt):
    """How far Octavo's logprobs, and transformers' in bfloat16, are from those in float32."""
    exact, rounded = (
        tiny.reference_logprobs(AutoModelForCausalLM.from_pretrained(folder, dtype=dtype), prompt)
        for dtype in (torch.float32, torch.bfloat16)
    )
    (output,) = tiny.generate(llm, {"prompt_token_ids": prompt}, max_tokens=1, **SCORING)
    entries = [
        (position, token, entry.logprob)
        for position, row in enumerate(output.prompt_logprobs[1:])
        for token, entry in row.items()
    ]
    positions, tokens, ours = map(torch.tensor, zip(*entries, strict=True))
    exact, rounded = exact[positions, tokens], rounded[positions, tokens]
    return (ours - exact).abs().mean(), (rounded - exact).abs().mean()


@bfloat_levels
def test_a_bfloat16_model_is_no_further_from_float32_than_in_transformers(
    level, bfloat_model, make_llm
):
    prompt = tiny.random_prompt(random.Random(0), 300)["prompt_token_ids"]
    with level.selected():
        ours, theirs = mean_errors(make_llm(bfloat_model, **SMALL), bfloat_model, prompt)
    assert ours <= theirs


@bfloat_levels
@pytest.mark.slow
def test_so_is_a_real_one(level, make_llm):
    llm = make_llm(tiny.SMOL, skip_tokenizer_init=False, **SMALL)
    prompt = llm.get_tokenizer().encode((levels.SOURCE / "driver.cpp").read_text())[:64]
    with level.selected():
        ours, theirs = mean_errors(llm, tiny.SMOL, prompt)
    print(f"{level}: {ours:.4f}, and transformers {theirs:.4f}")
    assert ours <= theirs


@bfloat_levels
def test_float32_rounds_no_input_of_bfloat16_weights(level, bfloat_model, make_llm):
    prompt = tiny.random_prompt(random.Random(0), 40)["prompt_token_ids"]
    with level.selected():
        llm = make_llm(bfloat_model, dtype="float32", **SMALL)
        assert mean_errors(llm, bfloat_model, prompt)[0] < 1e-5


@every_level
@pytest.mark.parametrize("quantization", [None, "int8"])
def test_an_answer_is_the_same_in_any_batch(level, quantization, make_llm):
    rng = random.Random(0)
    prompts = [tiny.random_prompt(rng, length) for length in (290, 1, 17, 40)]
    options = SMALL | {"enable_prefix_caching": False, "quantization": quantization}
    answers = []
    with level.selected():
        for batching in {"max_num_seqs": 1}, {"max_num_batched_tokens": 75}:
            llm = make_llm(**options | batching)
            outputs = tiny.generate(llm, prompts, max_tokens=3, **SCORING)
            answers.append([(each.prompt_logprobs, each.outputs) for each in outputs])
    assert answers[0] == answers[1]


@every_level
def test_the_doctor_finds_its_kernels_right(level):
    with level.selected():
        findings = list(kernels.check(torch.device("cpu")))
    assert findings and not [each for each in findings if isinstance(each, Problem)]


@pytest.mark.skipif(not levels.ARM.is_available(), reason="needs a cross compiler and qemu")
@pytest.mark.parametrize(
    ("core", "best"),
    [("cortex-a72", "portable"), ("neoverse-n1", "neon_dot"), ("max", "neon_bf16")],
)
def test_an_arm_core_gets_the_best_level_that_it_has(core, best):
    with levels.Driver(*levels.ARM.emulator, "-cpu", core, levels.ARM.build()) as driver:
        assert driver.levels[-1] == best
