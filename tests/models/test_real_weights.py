import pytest
import torch
from transformers import AutoModelForCausalLM

from octavo import LLM
from tests import tiny

TEXT = (
    "The lighthouse keeper climbed 112 steps each evening.\n\n1. Trim the wick\n2. Wind the clock\n"
    "def tide(h):\n    return 2.5 * sin(h / 12.42)\nÀ bientôt, 世界! The fog came in at nine, and"
)


@pytest.mark.parametrize("name", [tiny.SMOL, "openai-community/gpt2"])
@pytest.mark.extended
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
