"""A real checkpoint through the GPU kernels. `tools/gpu-check --model` names another."""

import os

import pytest

from octavo import LLM
from tests import tiny
from tests.ops.harness import GPU_BACKENDS

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def test_greedy_text_on_a_gpu_is_the_cpus():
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
