"""Granite 4: Mamba-2 in most blocks, and in each a shared MLP, with or without experts."""

import math
from functools import partial

from torch import nn

from octavo.models.architecture import Names
from octavo.models.blocks.attention import Attention
from octavo.models.blocks.builder import BlockBuilder, by_layer_type
from octavo.models.blocks.experts import SparseMLP
from octavo.models.blocks.mamba import Mamba2, MambaSpec
from octavo.models.blocks.mlp import MLP
from octavo.models.config.hf import FULL, HFConfig
from octavo.models.config.rope import rotary_of
from octavo.models.decoder import Decoder
from octavo.models.families.granite import like_granite
from octavo.models.families.granite_moe import RESPELLED, moe_of

_NAMES = Names(
    up=("shared_mlp.input_linear",), down="shared_mlp.output_linear", respelled=RESPELLED
)


def granite_hybrid(config: HFConfig, max_length: int | None) -> Decoder:
    rotary = rotary_of(config, max_length) if config.position_embedding_type == "rope" else None
    a = like_granite(
        config, max_length, rotary=rotary, intermediate_size=config.shared_intermediate_size
    )
    spec = MambaSpec(
        module="mamba",
        heads=config.mamba_n_heads,
        groups=config.mamba_n_groups,
        head_size=config.mamba_d_head,
        state_size=config.mamba_d_state,
        kernel_size=config.mamba_d_conv,
        activation=a.activation,
        bias=config.mamba_proj_bias,
        conv_bias=config.mamba_conv_bias,
        step_limits=config.time_step_limit or (0.0, math.inf),
    )
    mixers = {FULL: Attention, "linear_attention": partial(Mamba2, spec=spec)}

    def mlp(builder: BlockBuilder) -> nn.Module:
        shared = MLP(builder)
        return SparseMLP(builder, moe_of(config), shared) if config.num_local_experts else shared

    return Decoder(a, _NAMES, mixer=by_layer_type(config.layer_types, mixers), mlp=mlp)


ARCHITECTURES = {"GraniteMoeHybridForCausalLM": granite_hybrid}
