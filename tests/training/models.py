"""Pairs of small models with one config and different weights."""

import random
from functools import cache
from typing import Any, NamedTuple

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from tests import tiny, tiny_deepseek_v4, tiny_hybrids, tiny_latent, tiny_media
from tests.models.test_experts import FAMILIES as WITH_EXPERTS

WIDE = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
CONFIGS = {
    "llama": tiny.LLAMA | WIDE | {"tie_word_embeddings": True, "attention_bias": True},
    "qwen2_moe": WITH_EXPERTS["qwen2_moe"],
    "granitemoe": WITH_EXPERTS["granitemoe"],
    "gpt_oss": tiny.LLAMA | WIDE | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_5_text": tiny_hybrids.QWEN3_5,
    "deepseek_v3": tiny_latent.DEEPSEEK,
    "deepseek_v4": tiny_deepseek_v4.SIZES | {"rope_scaling": None, "compress_rate_hca": 16},
    "mistral": tiny.LLAMA | {"vocab_size": 259},  # As many as a tokenizer of bytes has.
    "olmo2": tiny.LLAMA,  # Through the fallback.
}
SMALL = {"max_model_len": 128, "num_gpu_blocks_override": 64, "max_num_seqs": 4}
PROMPTS = [tiny.random_prompt(random.Random(length), length) for length in (70, 3)]


class Pair(NamedTuple):
    old: Any
    """The folder of the weights that an engine starts with."""
    new: Any
    trained: Any
    """transformers' model of the new weights."""

    @property
    def stored(self):
        return load_file(self.new / "model.safetensors")


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    @cache
    def make(name):
        old, new = (tmp_path_factory.mktemp(name) for _ in range(2))
        model = tiny.save_model(old, AutoConfig.for_model(name, **CONFIGS[name]))
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(torch.randn_like(parameter) * 0.05)
        model.save_pretrained(new)
        return Pair(old, new, model)

    return make


@pytest.fixture(scope="session")
def talkers(pairs):
    """A pair with a tokenizer and a chat template."""
    pair, tokenizer = pairs("mistral"), tiny_media.byte_tokenizer()
    tokenizer.chat_template = "{{ messages[-1].content }}"
    for folder in pair.old, pair.new:
        tokenizer.save_pretrained(folder)
    return pair


def answers(llm):
    """Sampled tokens, with every logprob of them and of the prompts."""
    outputs = tiny.generate(llm, PROMPTS, seed=1, logprobs=2, prompt_logprobs=2, max_tokens=5)
    return [(each.prompt_logprobs, each.outputs[0].logprobs) for each in outputs]
