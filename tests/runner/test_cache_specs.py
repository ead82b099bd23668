"""Layers that cache different shapes, in a Gemma 2 whose layers are given their own head sizes."""

import random
from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig

from octavo import BeamSearchParams
from octavo.core.cache_spec import FullCache, WindowCache
from octavo.layers.rotary import RotarySpec, make_rotary
from octavo.models.blocks.attention import Attention
from tests import tiny
from tests.ops.harness import CPU_BACKENDS, GPU_BACKENDS

WINDOW = 9
PROMPT = {"prompt_token_ids": [5, 6, 7, 8, 9]}
KINDS = {
    "one group": ["full_attention"] * 4,
    "shared pages": ["sliding_attention"] * 2 + ["full_attention"] * 2,
}
HEADS = [(2, 32), (2, 32), (1, 16), (1, 48)]
"""Each layer's KV heads, and their size. The last two together cache as much as the first."""


def frequencies(head_size):
    return 1e4 ** (-torch.arange(0, head_size, 2) / head_size)


def save_reference(folder, kinds):
    settings = {"num_hidden_layers": 4, "layer_types": kinds, "sliding_window": WINDOW}
    config = AutoConfig.for_model("gemma2", **tiny.LLAMA | settings, query_pre_attn_scalar=32)
    model = tiny.save_model(folder, config)
    for index, (layer, (kv_heads, size)) in enumerate(zip(model.model.layers, HEADS, strict=True)):
        own = deepcopy(model.config)
        own.num_key_value_heads, own.head_dim = kv_heads, size
        layer.self_attn = type(layer.self_attn)(own, index).eval()

        def turn(_, args, kwargs, size=size):
            angles = (kwargs["position_ids"][..., None] * frequencies(size)).repeat(1, 1, 2)
            return args, kwargs | {"position_embeddings": (angles.cos(), angles.sin())}

        layer.self_attn.register_forward_pre_hook(turn, with_kwargs=True)
    model.save_pretrained(folder)
    return model


@pytest.fixture
def mixed_heads(monkeypatch):
    plain = Attention.__init__

    def mixed(self, builder):
        kv_heads, size = HEADS[builder.layer]
        own = replace(builder.architecture, kv_heads=kv_heads, head_size=size)
        rotary = make_rotary(RotarySpec(tuple(frequencies(size).tolist())), own.max_length)
        plain(self, replace(builder, architecture=own, rotary=rotary))

    monkeypatch.setattr(Attention, "__init__", mixed)


@pytest.mark.parametrize("backend", [CPU_BACKENDS[0], GPU_BACKENDS[0]], ids=str)
@pytest.mark.parametrize("kinds", KINDS)
def test_mixed_head_sizes_match_transformers(tmp_path, make_llm, mixed_heads, kinds, backend):
    model, rng = save_reference(tmp_path, KINDS[kinds]), random.Random(0)
    small = {"max_num_batched_tokens": 16, "max_num_seqs": 2, "dtype": "float32"}
    with backend.selected():
        # Four pages' worth of all layers: few, so that pages pass from one group to another.
        memory = 4 * 16 * 2 * sum(heads * size for heads, size in HEADS) * 4
        llm = make_llm(tmp_path, device=backend.device, kv_cache_memory_bytes=memory, **small)
        for length in 50, 37:
            tiny.assert_matches_transformers(llm, model, tiny.random_prompt(rng, length), 3)
        beams = llm.beam_search(
            [PROMPT], BeamSearchParams(beam_width=2, max_tokens=3, ignore_eos=True)
        )[0].sequences
    for beam in beams:  # Each was computed from a copy of its parent's page.
        logprobs = tiny.reference_logprobs(model, beam.tokens)
        expected = sum(logprobs[i - 1, beam.tokens[i]] for i in range(-3, 0)).item()
        assert beam.cum_logprob == pytest.approx(expected, abs=2e-3)
    limits = llm._engine.limits
    groups = (FullCache(),) if kinds == "one group" else (WindowCache(WINDOW),) * 2 + (FullCache(),)
    assert (limits.groups, limits.pages) == (groups, 4 * len(groups))  # No memory is unused.
