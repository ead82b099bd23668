import os

import pytest
import torch
from transformers import AutoModelForCausalLM

from octavo import LLM
from tests import tiny
from tests.ops.harness import GPU_BACKENDS

TEXT = (
    "The lighthouse keeper climbed 112 steps each evening.\n\n1. Trim the wick\n2. Wind the clock\n"
    "def tide(h):\n    return 2.5 * sin(h / 12.42)\nÀ bientôt, 世界! The fog came in at nine, and"
)


@pytest.mark.parametrize("name", [tiny.SMOL, "openai-community/gpt2"])
def test_logprobs_against_transformers(name):
    exact = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with LLM(name, dtype="float32", max_num_batched_tokens=50) as llm:
        tiny.assert_matches_transformers(llm, exact, TEXT)

    with LLM(name) as llm:
        (output,) = tiny.generate(llm, TEXT, max_tokens=0, prompt_logprobs=0, logprobs=0)
        ids = output.prompt_token_ids
        assert ids == llm.get_tokenizer()(TEXT).input_ids
    narrow = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    theirs = tiny.reference_logprobs(narrow, ids) - tiny.reference_logprobs(exact, ids)
    their_error = theirs[range(len(ids) - 1), ids[1:]].abs().mean()
    assert tiny.logprob_errors(output, exact).mean() <= their_error


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_greedy_text_on_a_gpu_is_the_cpus():
    """On the emulator this takes minutes. `tools/gpu-check --model` names another checkpoint."""
    name = os.environ.get("OCTAVO_TEST_MODEL", tiny.SMOL)
    small = {"max_model_len": 256, "max_num_seqs": 2, "max_num_batched_tokens": 16}

    def continued(**options):
        with LLM(name, num_gpu_blocks_override=32, **small, **options) as llm:
            prompt = "The capital of France is Paris, and the capital of Italy is"
            (output,) = tiny.generate(llm, prompt, temperature=0, max_tokens=16, logprobs=2)
        print(options, repr(output.outputs[0].text))
        return output.outputs[0]

    exact = continued(device="cpu", dtype="float32")
    with GPU_BACKENDS[0].selected() as gpu:
        assert continued(device=gpu.device, dtype="float32").text == exact.text
        rounded = continued(device=gpu.device, dtype="bfloat16")
    # In 16 bits the texts may part, but only where the CPU's two best tokens all but tie.
    for ours, token, best in zip(rounded.token_ids, exact.token_ids, exact.logprobs, strict=False):
        if ours != token:
            assert ours in best and best[token].logprob - best[ours].logprob < 0.25
            break
