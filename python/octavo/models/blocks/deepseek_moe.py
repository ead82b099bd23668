"""DeepSeek-V3's mixture of experts, which other families have taken over with its settings' names.

Sigmoids score the experts, a bias chooses among them by groups, and shared experts see every token.
"""

from collections.abc import Container
from typing import Any

from torch import nn

from octavo.models.architecture import Names
from octavo.models.blocks.builder import BlockBuilder
from octavo.models.blocks.experts import STACKED_EXPERTS, MoESpec, SigmoidRouting, SparseMLP
from octavo.models.blocks.mlp import MLP
from octavo.models.blocks.transformer import MakeMLP
from octavo.models.config.hf import HFConfig, require_settings, unsupported

# Published configs state these, and transformers does not read them.
_ONLY_VALUES = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


def deepseek_names(config: HFConfig) -> Names:
    """Llama's names, in a checkpoint whose layers past the last are a head that drafts."""
    first, count = config.num_hidden_layers, getattr(config, "num_nextn_predict_layers", 0) or 0
    heads = "".join(rf"|^(model\.)?layers\.{layer}\." for layer in range(first, first + count))
    return Names(ignored=Names.ignored + heads, respelled=STACKED_EXPERTS)


def deepseek_mlp(config: HFConfig, dense: Container[int] | None = None) -> MakeMLP:
    """A plain MLP in the `dense` blocks, by default those that the config names, else experts."""
    layers = dense_layers(config) if dense is None else dense

    def mlp(builder: BlockBuilder) -> nn.Module:
        return MLP(builder) if builder.layer in layers else deepseek_experts(builder, config)

    return mlp


def dense_layers(config: HFConfig) -> Container[int]:
    """The blocks that have no experts."""
    kinds = getattr(config, "mlp_layer_types", None)
    if kinds is None:
        return range(config.first_k_dense_replace or 0)
    for kind in set(kinds) - {"dense", "sparse"}:
        raise unsupported("mlp_layer_types", kind, "dense or sparse for each layer")
    return {layer for layer, kind in enumerate(kinds) if kind == "dense"}


def deepseek_experts(builder: BlockBuilder, config: HFConfig, **overrides: Any) -> SparseMLP:
    """One block's routed and shared experts. `overrides` replace fields of `deepseek_moe`."""
    size = config.moe_intermediate_size * (config.n_shared_experts or 0)
    shared = shared_experts(builder, size) if size else None
    return SparseMLP(builder, deepseek_moe(config, **overrides), shared)


def deepseek_moe(config: HFConfig, **overrides: Any) -> MoESpec:
    """The sizes and routing that the config states, but for `overrides`."""
    if "sigmoid" not in overrides:
        require_settings(config, _ONLY_VALUES)
        overrides["sigmoid"] = SigmoidRouting(
            bias="mlp.gate.e_score_correction_bias",
            groups=config.n_group or 1,
            top_groups=config.topk_group or 1,
            scale=config.routed_scaling_factor,
        )
    overrides.setdefault("renormalize", bool(config.norm_topk_prob))
    sizes = config.n_routed_experts, config.num_experts_per_tok, config.moe_intermediate_size
    return MoESpec(*sizes, **overrides)


def shared_experts(builder: BlockBuilder, size: int, module: str = "mlp.shared_experts") -> MLP:
    """The experts that every token passes through, as one MLP of intermediate size `size`."""
    up, down = (f"{module}.gate_proj", f"{module}.up_proj"), f"{module}.down_proj"
    return MLP(builder.with_architecture(intermediate_size=size).with_names(up=up, down=down))
