"""BERT and RoBERTa encoders, to embed or classify: the original block, attending both ways."""

from dataclasses import replace

from torch import Tensor

from octavo.layers.base import Batch
from octavo.layers.norm import Norm, layer_norm
from octavo.layers.token_types import TypedPositions
from octavo.models.architecture import Architecture, Names, biases
from octavo.models.blocks.transformer import PostNormBlock
from octavo.models.config.hf import HFConfig, activation_of, refuse_settings, unsupported
from octavo.models.config.pooling import DenseSpec
from octavo.models.config.rope import resolve_length
from octavo.models.decoder import Decoder

NAMES = Names(
    base="bert.",
    embedding="embeddings.word_embeddings",
    block="encoder.layer",
    qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
    attention_out="attention.output.dense",
    attention_norm="attention.output.LayerNorm",
    up=("intermediate.dense",),
    down="output.dense",
    mlp_norm="output.LayerNorm",
    final_norm="",
    ignored=r"(^|\.)(pooler|cls|lm_head)\.|_ids$",
    respelled={r"\.gamma$": ".weight", r"\.beta$": ".bias"},
)
_CLASSIFIERS = {
    "bert.": ("bert.pooler.dense", "classifier"),
    "roberta.": ("classifier.dense", "classifier.out_proj"),
}


class Encoder(Decoder):
    """A BERT-like model. Its positions start at row `offset` of their table."""

    def __init__(self, config: HFConfig, max_length: int | None, base: str, offset: int) -> None:
        refuse_settings(config, "is_decoder")
        if (kind := getattr(config, "position_embedding_type", "absolute")) != "absolute":
            raise unsupported("position_embedding_type", kind, "absolute")
        a = Architecture.of(
            config,
            resolve_length(config, max_length, offset),
            causal=False,
            norm=layer_norm(config.layer_norm_eps),
            activation=activation_of(config.hidden_act),
            **biases(attention=True, mlp=True),
        )
        super().__init__(a, replace(NAMES, base=base), block=PostNormBlock)
        self.positions = TypedPositions(
            f"{base}embeddings.position_embeddings",
            f"{base}embeddings.token_type_embeddings",
            config.max_position_embeddings - offset,
            config.type_vocab_size,
            a.hidden_size,
            offset,
        )
        self.embedding_norm = Norm(f"{base}embeddings.LayerNorm", a.hidden_size, a.norm)

    def embed(self, batch: Batch) -> Tensor:
        return self.embedding_norm(super().embed(batch))

    def classifier_head(self, labels: int) -> tuple[DenseSpec, ...]:
        inner, outer = _CLASSIFIERS[self.base_prefix]
        return (
            DenseSpec(name=inner, outputs=self.hidden_size, activation="tanh"),
            DenseSpec(name=outer, outputs=labels),
        )


def bert(config: HFConfig, max_length: int | None) -> Encoder:
    return Encoder(config, max_length, "bert.", offset=0)


def roberta(config: HFConfig, max_length: int | None) -> Encoder:
    return Encoder(config, max_length, "roberta.", offset=config.pad_token_id + 1)


ARCHITECTURES = {
    "BertForMaskedLM": bert,
    "RobertaForMaskedLM": roberta,
    "XLMRobertaForMaskedLM": roberta,
}
