"""BERT and RoBERTa encoders, for embeddings: the original block, attending both ways."""

from dataclasses import replace

from torch import Tensor

from octavo.layers.base import Batch
from octavo.layers.embedding import Positions
from octavo.layers.norm import Norm, layer_norm
from octavo.models.architecture import Architecture, Names, biases
from octavo.models.blocks.transformer import PostNormBlock
from octavo.models.config.hf import HFConfig, activation_of, refuse_settings, unsupported
from octavo.models.config.rope import resolve_length
from octavo.models.decoder import Decoder
from octavo.weights.loader import Loader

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


class TypedPositions(Positions):
    """Every token is of the first type, so that type's embedding is added to the table, once."""

    def __init__(self, prefix: str, config: HFConfig, offset: int) -> None:
        positions = config.max_position_embeddings - offset
        super().__init__(prefix + "position_embeddings", positions, config.hidden_size, offset)
        self._types = f"{prefix}token_type_embeddings.weight", config.type_vocab_size

    @property
    def names(self) -> list[str]:
        return [self.name, self._types[0].removesuffix(".weight")]

    def load(self, loader: Loader) -> None:
        super().load(loader)
        self.table = self.table.float() + loader.matrix(*self._types, self.shape[1])[0]


class Encoder(Decoder):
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
        self.positions = TypedPositions(f"{base}embeddings.", config, offset)
        self.embedding_norm = Norm(f"{base}embeddings.LayerNorm", a.hidden_size, a.norm)

    def embed(self, batch: Batch) -> Tensor:
        return self.embedding_norm(super().embed(batch))


def bert(config: HFConfig, max_length: int | None) -> Encoder:
    return Encoder(config, max_length, "bert.", offset=0)


def roberta(config: HFConfig, max_length: int | None) -> Encoder:
    return Encoder(config, max_length, "roberta.", offset=config.pad_token_id + 1)


ARCHITECTURES = {
    "BertForMaskedLM": bert,
    "RobertaForMaskedLM": roberta,
    "XLMRobertaForMaskedLM": roberta,
}
