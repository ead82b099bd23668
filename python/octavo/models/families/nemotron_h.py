"""Nemotron-H and Nemotron 3: a block is one of Mamba-2, attention, an MLP and experts.

Attention has no positions, and no MLP has a gate.
"""

from functools import partial
from typing import Any

from torch import Tensor, nn

from octavo.layers.base import Batch
from octavo.layers.norm import NormSpec
from octavo.models.architecture import Architecture, Names
from octavo.models.blocks.attention import Attention
from octavo.models.blocks.branch import Branch, Mixer
from octavo.models.blocks.builder import BlockBuilder, by_layer_type
from octavo.models.blocks.experts import (
    STACKED_EXPERTS,
    LatentSparseMLP,
    MoESpec,
    SigmoidRouting,
    SparseMLP,
)
from octavo.models.blocks.mamba import Mamba2, MambaSpec
from octavo.models.blocks.mlp import MLP
from octavo.models.blocks.transformer import MakeMixer, MakeMLP, Stream
from octavo.models.config.hf import FULL, HFConfig, activation_of, unsupported
from octavo.models.decoder import Decoder
from octavo.models.draft_heads.mtp import MtpHead, MtpNames

_NAMES = Names(
    embedding="embeddings",
    attention_norm="norm",
    qkv=("mixer.q_proj", "mixer.k_proj", "mixer.v_proj"),
    attention_out="mixer.o_proj",
    up=("mixer.up_proj",),
    down="mixer.down_proj",
    router="mixer.gate",
    experts="mixer.experts",
    final_norm="norm_f",
    ignored=r"^mtp\.",
    respelled=STACKED_EXPERTS | {r"^backbone\.": "model."},
)


class SingleBranchBlock(nn.Module):
    """A block with one norm and one branch, which `mixer` makes, whether or not it mixes tokens."""

    def __init__(self, builder: BlockBuilder, mixer: MakeMixer, mlp: MakeMLP) -> None:
        super().__init__()
        self.norm = builder.norm(builder.names.attention_norm)
        self.branch: Branch = mixer(builder)

    def forward(self, residual: Tensor, branch: Tensor | None, batch: Batch) -> Stream:
        x = self.norm(residual, branch, self.branch.input_format)
        return residual, self.branch(x, batch) if isinstance(self.branch, Mixer) else self.branch(x)


def nemotron_h(config: HFConfig, max_length: int | None) -> Decoder:
    a = Architecture.of(
        config,
        max_length,
        norm=NormSpec(config.layer_norm_epsilon),
        activation=activation_of(config.mlp_hidden_act),
        mlp_bias=config.mlp_bias,
        tied_head=False,  # Whatever the config says, as in transformers.
    )
    spec = MambaSpec(
        module="mixer",
        heads=config.mamba_num_heads,
        groups=config.n_groups,
        head_size=config.mamba_head_dim,
        state_size=config.ssm_state_size,
        kernel_size=config.conv_kernel,
        activation=activation_of(config.mamba_hidden_act),
        bias=config.use_bias,
        conv_bias=config.use_conv_bias,
        step_limits=config.time_step_limit,
    )
    branches = {
        "linear_attention": partial(Mamba2, spec=spec),
        FULL: Attention,
        "mlp": MLP,
        "moe": partial(_experts, config=config),
    }
    branch = by_layer_type(config.layer_types, branches)
    model = Decoder(a, _NAMES, block=SingleBranchBlock, mixer=branch)
    if config.num_nextn_predict_layers:
        model.own_head = partial(_head, config.mtp_layers_block_type, branches)
    return model


def _head(kinds: list[str], branches: dict[str, Any], target: Decoder) -> MtpHead:
    if not kinds or "linear_attention" in kinds:
        raise unsupported("mtp_layers_block_type", kinds, f"{FULL}, mlp, moe")
    names = MtpNames(
        prefix="mtp.layers.",
        embedding_norm="0.enorm",
        hidden_norm="0.hnorm",
        projection="0.eh_proj",
        final_norm=f"{len(kinds) - 1}.final_layernorm",
    )
    block = partial(SingleBranchBlock, mixer=by_layer_type(kinds, branches), mlp=MLP)
    return MtpHead(target, [block] * len(kinds), names)


def _experts(builder: BlockBuilder, config: HFConfig) -> SparseMLP:
    routing = SigmoidRouting(
        bias="mixer.gate.e_score_correction_bias",
        groups=config.n_group,
        top_groups=config.topk_group,
        scale=config.routed_scaling_factor,
    )
    sizes = config.n_routed_experts, config.num_experts_per_tok, config.moe_intermediate_size
    moe = MoESpec(*sizes, renormalize=config.norm_topk_prob, sigmoid=routing)
    module = "mixer.shared_experts"
    sized = builder.with_architecture(intermediate_size=config.moe_shared_expert_intermediate_size)
    shared = MLP(sized.with_names(up=(f"{module}.up_proj",), down=f"{module}.down_proj"))
    if config.moe_latent_size is None:
        return SparseMLP(builder, moe, shared)
    projections = "mixer.fc1_latent_proj", "mixer.fc2_latent_proj"
    return LatentSparseMLP(builder, moe, shared, projections, config.moe_latent_size)


ARCHITECTURES = {"NemotronHForCausalLM": nemotron_h}
