"""Blocks with branches that Octavo does not define, under parallelism and LoRA."""

import random

import pytest
from torch import nn
from transformers import AutoModelForCausalLM

from octavo.layers.attention import PagedAttention
from octavo.models.architecture import Names
from octavo.models.blocks.attention import Attention
from octavo.models.blocks.branch import Mixer
from octavo.models.blocks.mlp import MLP
from octavo.models.decoder import Decoder
from octavo.models.families.llama import ARCHITECTURES
from octavo.models.llama import like_llama
from octavo.weights.shard_spec import ShardSpec
from tests import tiny
from tests.frontend.inputs.test_lora import error_with, save_adapter
from tests.models.test_families import CHUNKED

pytestmark = [
    pytest.mark.usefixtures("threaded_ranks"),
    pytest.mark.filterwarnings("ignore:::peft"),
]


class Unfused(Mixer):
    """Llama's attention, with a layer for each of query, key and value."""

    def __init__(self, builder):
        super().__init__()
        a = builder.architecture
        self.projections = nn.ModuleList(
            builder.linear(name, a.hidden_size, heads * a.head_size)
            for name, heads in zip(
                builder.names.qkv, (a.heads, a.kv_heads, a.kv_heads), strict=True
            )
        )
        self.core = PagedAttention(
            a.heads, a.kv_heads, a.head_size, scale=a.head_size**-0.5, rotary=builder.rotary
        )
        self.output = builder.linear("self_attn.o_proj", a.heads * a.head_size, a.hidden_size)

    def forward(self, x, batch):
        qkv = (layer(x).unflatten(1, (-1, self.core.head_size)) for layer in self.projections)
        return self.output(self.core.attend(*qkv, batch).flatten(1))


class ShardedUnfused(Unfused):
    def shard_obstacle(self, shards, quantization):
        return "too few KV heads" if self.core.kv_heads % shards else None

    def keep_shard(self, parallel, quantization):
        for layer in self.projections:
            layer.shard = ShardSpec(rows=(parallel.local_range(*layer.parts.values()),))
        self.output.shard = ShardSpec(columns=parallel.local_range(self.output.in_features))
        self.core.keep_heads(
            parallel.local_range(self.core.heads), parallel.local_range(self.core.kv_heads)
        )


def whole_mlp(builder):
    return nn.Sequential(MLP(builder))


@pytest.fixture
def llama_with(monkeypatch):
    """Gives Llama's second block another mixer, and each block an MLP that is no `Branch`."""

    def patch(second):
        def family(config, max_length):
            def mixer(builder):
                return (Attention, second)[builder.layer](builder)

            return Decoder(like_llama(config, max_length), Names(), mixer=mixer, mlp=whole_mlp)

        monkeypatch.setitem(ARCHITECTURES, "LlamaForCausalLM", family)

    return patch


@pytest.mark.parametrize("stages", [1, 2])
def test_a_mixer_shards_itself_and_takes_adapters(
    stages, llama_with, tiny_llama, tmp_path, make_llm
):
    llama_with(ShardedUnfused)
    base = AutoModelForCausalLM.from_pretrained(tiny_llama)
    llm = make_llm(
        tensor_parallel_size=2, pipeline_parallel_size=stages, enable_lora=True, **CHUNKED
    )
    tiny.assert_matches_transformers(llm, base, tiny.random_prompt(random.Random(0), 40), 3)
    assert error_with(llm, *save_adapter(tmp_path, base)) < 2e-3


def test_a_mixer_that_states_no_sharding_is_not_split(llama_with, make_llm):
    llama_with(Unfused)
    with pytest.raises(ValueError, match=r"Unfused layers cannot be split\. It may be 1 for"):
        make_llm(tensor_parallel_size=2)
