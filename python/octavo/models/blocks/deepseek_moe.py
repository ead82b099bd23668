"""DeepSeek-V3's mixture of experts, which other families have taken over with its settings' names.

Sigmoids score the experts, a bias chooses among them by groups, and shared experts see every token.
"""

from collections.abc import Container

from torch import nn

from octavo import ops
from octavo.models.architecture import Names
from octavo.models.blocks.builder import BlockBuilder
from octavo.models.blocks.experts import STACKED_EXPERTS, MoESpec, SigmoidRouting, SparseMLP
from octavo.models.blocks.mlp import MLP, ClampedMLP
from octavo.models.blocks.transformer import MakeMLP
from octavo.models.config.hf import HFConfig, require_settings, unsupported

_SHARED = "mlp.shared_experts"
# Published configs state these, and transformers does not read them.
_ONLY_VALUES = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


def deepseek_names(config: HFConfig) -> Names:
    """Llama's names, in a checkpoint whose layers past the last are a head that drafts."""
    first, count = config.num_hidden_layers, getattr(config, "num_nextn_predict_layers", 0) or 0
    return Names(ignored=ignoring_layers(first, count), respelled=STACKED_EXPERTS)


def ignoring_layers(first: int, count: int) -> str:
    """`Names.ignored` for a checkpoint that has so many more layers than its model."""
    layers = range(first, first + count)
    return Names.ignored + "".join(rf"|^(model\.)?layers\.{layer}\." for layer in layers)


def deepseek_mlp(config: HFConfig, clamp: ops.ClampedSwiGLU | None = None) -> MakeMLP:
    """A plain MLP in the blocks that the config calls dense, and experts in the others."""
    dense, size = _dense_layers(config), config.moe_intermediate_size
    shared_size = size * (config.n_shared_experts or 0)

    def mlp(builder: BlockBuilder) -> nn.Module:
        if builder.layer in dense:
            return _mlp(builder, clamp)
        shared = shared_experts(builder, shared_size, clamp) if shared_size else None
        return SparseMLP(builder, _moe(config, clamp), shared)

    return mlp


def shared_experts(builder: BlockBuilder, size: int, clamp: ops.ClampedSwiGLU | None) -> MLP:
    """The experts that every token passes through, as one MLP of intermediate size `size`."""
    up, down = (f"{_SHARED}.gate_proj", f"{_SHARED}.up_proj"), f"{_SHARED}.down_proj"
    builder = builder.with_architecture(intermediate_size=size).with_names(up=up, down=down)
    return _mlp(builder, clamp)


def _mlp(builder: BlockBuilder, clamp: ops.ClampedSwiGLU | None) -> MLP:
    return ClampedMLP(builder, clamp) if clamp else MLP(builder)


def _dense_layers(config: HFConfig) -> Container[int]:
    kinds = getattr(config, "mlp_layer_types", None)
    if kinds is None:
        return range(config.first_k_dense_replace or 0)
    for kind in set(kinds) - {"dense", "sparse"}:
        raise unsupported("mlp_layer_types", kind, "dense or sparse for each layer")
    return {layer for layer, kind in enumerate(kinds) if kind == "dense"}


def _moe(config: HFConfig, clamp: ops.ClampedSwiGLU | None) -> MoESpec:
    require_settings(config, _ONLY_VALUES)
    sigmoid = SigmoidRouting(
        bias="mlp.gate.e_score_correction_bias",
        groups=config.n_group or 1,
        top_groups=config.topk_group or 1,
        scale=config.routed_scaling_factor,
    )
    sizes = config.n_routed_experts, config.num_experts_per_tok, config.moe_intermediate_size
    return MoESpec(*sizes, renormalize=bool(config.norm_topk_prob), sigmoid=sigmoid, clamp=clamp)
