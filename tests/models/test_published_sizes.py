"""The largest families at their published sizes, without weights, on 8 and 16 ranks.

What a rank should hold is derived from the config: its weights from the tensors of transformers'
model on the meta device, and its cache by formula.
"""

import json
import re
from collections import Counter
from collections.abc import Callable
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import pytest
import torch
import transformers

from octavo.core.cache_spec import FullCache
from octavo.core.options import EngineOptions
from octavo.layers.collectives import ParallelState
from octavo.layers.rotary import Rotary
from octavo.runner.memory.kv_storage import KVStorage
from octavo.runner.model_shard import ModelShard

CPU = torch.device("cpu")
GUIDE = Path(__file__).parents[2] / "docs/guide/large-models.md"
LAYOUTS = (1, 8), (1, 16), (8, 1), (8, 2)  # Shards, and replicas.

# Bytes for each weight. In memory, every row of a block or group has four bytes of scale.
FP8, INT4, MXFP4 = 1 + 4 / 128, 1 / 2 + 4 / 32, 17 / 32
ROUTED = r"\.experts\."
FLOAT32 = r"_hc\.|hc_head|tid2eid"
PROJECTIONS = r"layers\..*(?<!kv_b)_proj(_with_mqa)?(\.weight)?$"
BLOCK_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
INT4_EXPERTS = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32},
        }
    },
    "ignore": [
        *("lm_head", "re:.*self_attn.*", "re:.*shared_experts.*"),
        *(r"re:.*mlp\.(gate|up|down)_proj", "re:.*vision_tower.*", "re:.*mm_projector.*"),
    ],
}

WHOLE = r"vision|visual|mm_projector|indexer|compressor|\.ple\.(?!ple_embedding)"
BY_SHARD = (
    r"embed_tokens|lm_head|ngram_embedding|sinks|conv1d|A_log|dt_bias|in_proj_"
    r"|\.(q|k|v|o|b|q_b|kv_b|o_a|o_b|f_b|g_b|out|gate|up|down)_proj"
)


def latent(c, shards):
    return c.num_hidden_layers * (c.kv_lora_rank + c.qk_rope_head_dim)


def grouped_query(c, shards, layers=None):
    return (
        (layers or c.num_hidden_layers) * 2 * max(c.num_key_value_heads // shards, 1) * c.head_dim
    )


def sparse_latent(c, shards):
    return latent(c, shards) + c.indexer_types.count("full") * c.index_head_dim


def compressed(c, shards):
    """Only the pooled entries grow with a sequence."""
    kinds = Counter(c.layer_types)
    sparse, dense = kinds["compressed_sparse_attention"], kinds["heavily_compressed_attention"]
    return sparse * (c.head_dim + c.index_head_dim) / 4 + dense * c.head_dim / 128


def pooled_latent(c, shards):
    layers = c.layer_types.count("indexed_attention")
    return layers * (c.kv_lora_rank + c.index_head_dim / c.index_kpool)


def pooled_grouped_query(c, shards):
    layers = c.layer_types.count("indexed_attention")
    return grouped_query(c, shards, layers) + layers * c.indexer_head_dim / c.indexer_compress_ratio


class Family(NamedTuple):
    title: str
    """Its row in the guide."""
    cached: Callable[[Any, int], float]
    """How many numbers a rank caches for a token, given the text's config and the shards."""
    changes: dict = {}  # noqa: RUF012
    """Where the published config is not transformers' default."""
    published: dict = {}  # noqa: RUF012
    """What config.json says of the format."""
    formats: dict = {}  # noqa: RUF012
    """Bytes for each weight of the tensors that match a pattern. The first match counts."""


KIMI = {"num_attention_heads": 64, "num_key_value_heads": 64, "vocab_size": 163840}
KIMI |= {"n_routed_experts": 384, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
GLM = {"hidden_size": 5120, "num_hidden_layers": 92, "head_dim": 128, "intermediate_size": 12288}
GLM |= {"n_routed_experts": 160, "moe_intermediate_size": 1536, "first_k_dense_replace": 3}
KDA = [f"layers.{layer}.self_attn" for layer in range(45) if layer % 4 != 3]
FAMILIES = {
    "deepseek_v3": Family(
        "DeepSeek-V3, block FP8", latent, {}, {"quantization_config": BLOCK_FP8}, {PROJECTIONS: FP8}
    ),
    "deepseek_v4": Family(
        "DeepSeek-V4-Flash, FP4 experts",
        compressed,
        {"compress_ratios": [0, 0, *[4, 128] * 20, 4]},
        {"quantization_config": BLOCK_FP8 | {"scale_fmt": "ue8m0"}, "expert_dtype": "fp4"},
        {ROUTED: MXFP4, FLOAT32: 4, r"indexer\.q_b": FP8, "compressor": 2, PROJECTIONS: FP8},
    ),
    "kimi_k25": Family(
        "Kimi K2.5, int4 experts",
        latent,
        {"text_config": KIMI, "tie_word_embeddings": False},
        {"quantization_config": INT4_EXPERTS},
        {ROUTED: INT4},
    ),
    "glm4_moe": Family(
        "GLM-4.5, 16 bits", grouped_query, GLM | {"attention_bias": True, "use_qk_norm": True}
    ),
    "glm_moe_dsa": Family(
        "GLM-5, block FP8",
        sparse_latent,
        {},
        {"quantization_config": BLOCK_FP8},
        {"weights_proj": 2, rf"indexer\.w(q_b|k)|{PROJECTIONS}": FP8},
    ),
    "glm5_next": Family(
        "GLM-5.3-Flash, block FP8",
        pooled_latent,
        {"text_config": {"index_kpool": 4}, "vision_config": {"out_hidden_size": 4096}},
        {"quantization_config": BLOCK_FP8 | {"ignored_layers": [*KDA, "indexer", "visual"]}},
        {"|".join([*KDA, "indexer", "visual"]): 2, FLOAT32: 4, PROJECTIONS: FP8},
    ),
    "minimax_m2": Family(
        "MiniMax-M2, block FP8",
        grouped_query,
        {},
        {"quantization_config": BLOCK_FP8},
        {PROJECTIONS: FP8},
    ),
    "qwen4_moe": Family(
        "Qwen4 with one table of n-grams, 16 bits",
        pooled_grouped_query,
        {"text_config": {"ple_layer_ids": [2], "eos_token_id": 1}},
    ),
}


@pytest.fixture(scope="module")
def described(tmp_path_factory):
    """By family: a folder with its config, the text's config, and each tensor's size by name."""

    @cache
    def describe(name):
        family, folder = FAMILIES[name], tmp_path_factory.mktemp(name)
        config = transformers.AutoConfig.for_model(name, **deepcopy(family.changes))
        text, auto = config.get_text_config(), transformers.AutoModelForImageTextToText
        with torch.device("meta"):
            model = (transformers.AutoModelForCausalLM if text is config else auto).from_config(
                config
            )
        settings = {"architectures": [type(model).__name__], "dtype": "bfloat16"} | family.published
        (folder / "config.json").write_text(json.dumps(config.to_dict() | settings))
        (folder / "preprocessor_config.json").write_text("{}")  # Or a tower would be left out.
        return folder, text, {key: each.numel() for key, each in model.state_dict().items()}

    return describe


def build(folder, shards, replicas, rank):
    sizes = {"tensor_parallel_size": shards, "data_parallel_size": replicas}
    options = EngineOptions.from_keywords(model=str(folder), enable_expert_parallel=True, **sizes)
    return ModelShard(options, ParallelState.of(options.parallel, rank)), options


def rotary_tables(model):
    """Their numbers are held as weights are, but come from no checkpoint."""
    return sum(layer.weight_count for layer in model.layers() if isinstance(layer, Rotary))


def expected_bytes(family, text, tensors, shards, replicas):
    def ranks_sharing(name):
        if re.search(ROUTED, name):
            return shards * replicas
        if re.search(WHOLE, name) or not re.search(BY_SHARD, name):
            return 1
        return min(shards, text.num_key_value_heads) if re.search(r"\.[kv]_proj", name) else shards

    def width(name):
        return next((n for pattern, n in family.formats.items() if re.search(pattern, name)), 2)

    return sum(size * width(name) / ranks_sharing(name) for name, size in tensors.items())


def assert_ranks_hold_their_share(name, described, ranks_of):
    """Returns a rank's GiB of weights and KiB of cache for a token, in each layout."""
    family, (folder, text, tensors), figures = FAMILIES[name], described(name), []
    for shards, replicas in LAYOUTS:
        expected, found = expected_bytes(family, text, tensors, shards, replicas), []
        for rank in ranks_of(shards * replicas):
            shard, options = build(folder, shards, replicas, rank)
            weights = shard.model.weight_bytes(shard.dtype, CPU)
            stored = weights - 2 * rotary_tables(shard.model)
            storage = KVStorage(shard.model, shard.groups, options.cache, shard.dtype, CPU)
            cached = shard.groups.count(FullCache()) * storage.page_bytes / storage.page_size
            assert stored == pytest.approx(expected, rel=1e-4), (shards, replicas, rank)
            assert cached == 2 * family.cached(text, shards), (shards, replicas, rank)
            found.append((weights / 2**30, cached / 2**10))
        figures.append(found[0])
    return figures


@pytest.mark.extended
@pytest.mark.parametrize("name", FAMILIES)
def test_the_whole_model_and_the_last_rank_of_each_layout(name, described):
    folder, _, tensors = described(name)
    whole = build(folder, 1, 1, 0)[0].model
    count = sum(layer.weight_count for layer in whole.layers()) - rotary_tables(whole)
    assert count == pytest.approx(sum(tensors.values()), rel=1e-5)  # It leaves out biases.
    figures = assert_ranks_hold_their_share(name, described, lambda ranks: [ranks - 1])
    cells = [FAMILIES[name].title, f"{sum(tensors.values()) / 1e9:,.0f}B"]
    cells += [f"{weights:.1f} GiB, {cached:.1f} KiB" for weights, cached in figures]
    row = f"| {' | '.join(cells)} |"
    assert row in GUIDE.read_text().splitlines(), row


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_every_rank(name, described):
    assert_ranks_hold_their_share(name, described, range)
