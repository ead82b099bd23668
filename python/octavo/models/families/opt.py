"""OPT: GPT-2's design. The 350M model has its norms after the branches, and narrow embeddings."""

from dataclasses import replace

from torch import Tensor

from octavo.layers.base import Batch
from octavo.layers.linear import Linear
from octavo.layers.norm import NormSpec
from octavo.models.architecture import Architecture, Names, biases
from octavo.models.blocks.transformer import Block, PostNormBlock
from octavo.models.config.hf import HFConfig, activation_of
from octavo.models.decoder import Decoder

NAMES = Names(
    base="model.decoder.",
    attention_norm="self_attn_layer_norm",
    attention_out="self_attn.out_proj",
    mlp_norm="final_layer_norm",
    up=("fc1",),
    down="fc2",
    final_norm="final_layer_norm",
    ignored=r"\.version$",
    respelled={r"^decoder\.": "model.decoder."},
)


class ProjectedDecoder(Decoder):
    """A decoder whose embeddings differ in `width` from its blocks, with a projection each way."""

    last_stage_modules = *Decoder.last_stage_modules, "project_out"

    def __init__(self, a: Architecture, names: Names, block: type[Block], width: int) -> None:
        super().__init__(a, names, block=block, embedding_width=width)
        self.project_in = Linear(width, {names.base + "project_in": a.hidden_size})
        self.project_out = Linear(a.hidden_size, {names.base + "project_out": width})

    def embed(self, batch: Batch) -> Tensor:
        return self.add_positions(self.project_in(self.embedding.lookup(batch.token_ids)), batch)

    def finish(self, residual: Tensor, branch: Tensor | None) -> Tensor:
        return self.project_out(super().finish(residual, branch))


def opt(config: HFConfig, max_length: int | None) -> Decoder:
    affine = config.layer_norm_elementwise_affine
    architecture = Architecture.of(
        config,
        max_length,
        intermediate_size=config.ffn_dim,
        norm=NormSpec(1e-5, center=True, weight=affine, bias=affine),
        activation=activation_of(config.activation_function),
        learned_positions=config.max_position_embeddings,
        position_offset=2,
        **biases(config.enable_bias, config.enable_bias),
    )
    block = Block if config.do_layer_norm_before else PostNormBlock
    has_final_norm = config.do_layer_norm_before and not config._remove_final_layer_norm
    names = NAMES if has_final_norm else replace(NAMES, final_norm="")
    if config.word_embed_proj_dim != config.hidden_size:
        return ProjectedDecoder(architecture, names, block, config.word_embed_proj_dim)
    return Decoder(architecture, names, block=block)


ARCHITECTURES = {"OPTForCausalLM": opt}
