"""Two layers of an 8B dense model and of a 30B mixture, on a GPU, over a context of 32k."""

import random

import pytest
import torch
import transformers

from tests import tiny
from tests.ops.harness import EMULATED
from tools.gpu import shapes
from tools.gpu.bench import Bench


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [shapes.llama, shapes.qwen_moe])
def test_bfloat16_strays_no_further_than_in_transformers(shape, tmp_path, make_llm):
    bench = Bench(rehearsal=EMULATED)
    smaller = {"num_hidden_layers": 2, "vocab_size": bench.size(8192, 300)}
    length, generated = bench.size((32000, 256), (40, 12))
    with bench.device:
        config = transformers.AutoConfig.for_model(**shape(bench) | smaller)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.save_pretrained(tmp_path)

    small = {"max_num_seqs": 4, "num_gpu_blocks_override": 2100}
    small |= bench.size({}, {"max_num_batched_tokens": 28})
    prompt = tiny.random_prompt(random.Random(0), length, config.vocab_size)
    with bench.selected():
        llm = make_llm(tmp_path, device=bench.device.type, **small)
        (output,) = tiny.generate(
            llm, prompt, seed=0, logprobs=9, max_tokens=generated, ignore_eos=True
        )
    sample = output.outputs[0]
    best = [sorted(each, key=lambda token: each[token].rank)[:9] for each in sample.logprobs]
    ours = [[each[t].logprob for t in ids] for each, ids in zip(sample.logprobs, best, strict=True)]

    @torch.no_grad()
    def theirs(model):
        tokens = torch.tensor(
            [output.prompt_token_ids + sample.token_ids[:-1]], device=bench.device
        )
        # With no mask and fewer KV heads, float32 would take the kernel that stores every score.
        cache, pieces = transformers.DynamicCache(config=config), []
        for chunk in tokens.split(1024, dim=1):
            pieces.append(model(chunk, past_key_values=cache, logits_to_keep=generated).logits[0])
        scores = torch.cat(pieces)[-generated:].double().log_softmax(-1).cpu()
        return scores.gather(1, torch.tensor(best))

    rounded, exact = theirs(model), theirs(model.float())
    # The median, since rounding sends a few tokens to other experts.
    assert (torch.tensor(ours) - exact).abs().median() < 1.5 * (rounded - exact).abs().median()
