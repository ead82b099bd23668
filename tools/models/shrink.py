"""A small config of any of transformers' model types, made by shrinking its defaults."""

import re
from typing import Any

from transformers import CONFIG_MAPPING

VOCABULARY = 320
FIRST_SPECIAL_TOKEN = 240
"""Token ids that a config names are renumbered from here on."""

_WIDTH = 64
_LIMITS = {
    # The first pattern that matches a setting's whole name gives its largest value.
    r".*vocab_size(_per_layer_input)?": VOCABULARY,
    r"mamba_(d_head|head_?dim)|linear_.*head_dim|.*state_size|mamba_d_state": 32,
    r".*head_(dim|size)": 512,
    r"rotary_dim": 16,
    r".*(key_value|kv|key)_heads|num_query_groups": 2,
    r"(n_)?mamba_(n_|num_)?heads": 4,
    # With fewer heads, several tokens often score zero, and transformers has no rule for ties.
    r"index_n_heads": 32,
    r".*heads?": 4,
    r"n_groups?|num_expert_group|o_groups": 2,
    r"topk_group|num_kv_shared_layers|first_k_dense_replace|num_dense_layers": 1,
    r"num_experts_per_tok(en)?|moe_(top)?_?k|top_k_experts": 2,
    r"(num|n|moe_num)_(local_|routed_)?experts|zero_expert_num": 8,
    r".*(intermediate|ffn|_ff|mlp|inner|expert).*_(size|dim)(_mlp)?": 96,
    r"ffn_dim|d_?ff|dim_ff|d_inner": 96,
    r".*_rank|hidden_size_per_layer_input": 32,
    r".*(hidden|embed(ding)?s?|emb|proj|project(ion|or)|output|adapter).*_(size|dim)": _WIDTH,
    r"d_model|n_embd|lru_width": _WIDTH,
    # Every length that changes the mathematics must be passed by a short prompt.
    r"sliding_window(_size)?|attention_(chunk|window)_size|floor_scale|log_scaling_n_floor": 11,
    r"index_topk|indexer_budget|keep_window_size|local_attention": 12,
    r"max_position_embeddings|n_positions|max_seq_len|model_max_length": 4096,
    r"codebook_size|num_embeddings|ngram_vocab_size_base|encoder_hash_byte_group_vocab": 128,
}
_DEPTHS = r"(num_|n_)?(hidden_|decoder_|encoder_)?layers?|depth|num_blocks"
_LAYERS = 4


def small_config(model_type: str, **overrides: Any) -> Any:
    """A config of a few million parameters that keeps each kind of layer and every feature."""
    kind = CONFIG_MAPPING[model_type]
    values = _shrunk(kind().to_dict(), {})
    return kind.from_dict(_merged(values, overrides))


def _merged(values: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    nested = {
        name: _merged(values[name], value)
        for name, value in overrides.items()
        if isinstance(value, dict) and isinstance(values.get(name), dict)
    }
    return values | overrides | nested


def _shrunk(values: dict[str, Any], tokens: dict[int, int]) -> dict[str, Any]:
    small = {name: _setting(str(name), value, tokens) for name, value in values.items()}
    heads, width = values.get("num_attention_heads"), values.get("hidden_size")
    if type(heads) is int and values.get("num_key_value_heads") == heads:
        small["num_key_value_heads"] = small["num_attention_heads"]
    # Heads keep their size, on which families' rotary sections depend.
    if type(heads) is int and width and "vocab_size" in values and not values.get("head_dim"):
        wider = min(width // heads, 128) * small["num_attention_heads"]
        small |= {n: wider for n, v in values.items() if v == width and small[n] == _WIDTH}
    for name, depth in values.items():
        if type(depth) is int and depth > _LAYERS and re.fullmatch(_DEPTHS, str(name)):
            small |= _fewer_layers(small, name)
    return small


def _setting(name: str, value: Any, tokens: dict[int, int]) -> Any:
    if isinstance(value, dict):
        return _shrunk(value, tokens)
    if type(value) is int and re.search(r"token_(id|index)$|_id$", name):
        special = value >= FIRST_SPECIAL_TOKEN
        return tokens.setdefault(value, FIRST_SPECIAL_TOKEN + len(tokens)) if special else value
    limit = next((n for pattern, n in _LIMITS.items() if re.fullmatch(pattern, name)), None)
    if isinstance(value, list) and (limit or name.endswith("token_id")):
        return [_setting(name, each, tokens) for each in value]
    return min(value, limit) if limit and type(value) is int else value


def _fewer_layers(values: dict[str, Any], depth: str) -> dict[str, Any]:
    """The settings that change when only the first layer of each kind and a few others are kept."""
    count = values[depth]
    by_layer = {n: v for n, v in values.items() if isinstance(v, list) and len(v) == count}
    kinds = [repr([each[i] for each in by_layer.values()]) for i in range(count)]
    firsts = sorted({kinds.index(kind) for kind in kinds})[:_LAYERS]
    kept = sorted({*firsts, *range(min(2, count)), count - 1})
    changed: dict[str, Any] = {n: [each[i] for i in kept] for n, each in by_layer.items()}
    for name, value in values.items():
        are_numbers = isinstance(value, list) and all(type(n) is int and n >= 0 for n in value)
        if are_numbers and name not in by_layer and re.search("layer|ind|idx", name):
            changed[name] = sorted({min(each, len(kept) - 1) for each in value})
    if own := values.get("per_layer_config"):
        own = {int(layer): settings for layer, settings in own.items()}
        changed["per_layer_config"] = {i: own[old] for i, old in enumerate(kept) if old in own}
    return changed | {depth: len(kept)}
