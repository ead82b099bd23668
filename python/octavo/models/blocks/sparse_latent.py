"""DeepSeek's sparse attention (DSA): latent attention to the tokens that an indexer selects."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from octavo import ops
from octavo.layers.base import Batch
from octavo.layers.norm import layer_norm
from octavo.layers.rotary import turning
from octavo.layers.rows import RowStore
from octavo.layers.sparse import ReusedSelection, SharedSelection, TopEntries
from octavo.models.architecture import Names
from octavo.models.blocks.builder import BlockBuilder
from octavo.models.blocks.latent import LatentAttention, LatentSpec
from octavo.models.blocks.transformer import MakeMixer
from octavo.models.config.hf import HFConfig, unsupported

INDEXER = "self_attn.indexer"


class Indexer(nn.Module):
    """The projections of a few cheap heads, whose one key for each token says what to attend to.

    A subclass caches the keys. Every rank has the whole indexer, and so makes the same choice.
    The usual scales of the scores are left out, since they do not change the order.
    """

    def __init__(
        self, builder: BlockBuilder, config: HFConfig, top_k: int, **options: bool
    ) -> None:
        super().__init__()
        hidden, heads, width = config.hidden_size, config.index_n_heads, config.index_head_dim
        self.best = TopEntries(heads, width, top_k, **options)
        self.query = builder.linear(f"{INDEXER}.wq_b", config.q_lora_rank, heads * width)
        self.key = builder.linear(f"{INDEXER}.wk", hidden, width)
        normed = builder.with_architecture(norm=layer_norm(1e-6))
        self.key_norm = normed.norm(f"{INDEXER}.k_norm", width)
        # Like a router it only chooses, and quantised checkpoints leave it as floats.
        self.weights = builder.linear(f"{INDEXER}.weights_proj", hidden, heads, role="exact")

    def forward(self, x: Tensor, query_latent: Tensor, batch: Batch) -> ops.Selection:
        query = self.query(query_latent).unflatten(1, (self.best.heads, -1))
        return self.best(query, self.weights(x), self.prepare(query, x, batch), batch)

    def prepare(self, query: Tensor, x: Tensor, batch: Batch) -> ops.RowSource:
        """Cache this step's keys, rotate `query` in place if need be, and return all the keys."""
        raise NotImplementedError


class TokenIndexer(Indexer):
    """An indexer that caches a key for every token, whose first channels are rotated."""

    def __init__(self, builder: BlockBuilder, config: HFConfig, interleaved: bool) -> None:
        super().__init__(builder, config, config.index_topk)
        if (width := self.best.width) < (turned := config.qk_rope_head_dim):
            raise unsupported("index_head_dim", width, f"at least qk_rope_head_dim, {turned}")
        self.rotary = builder.rotary
        self.interleaved = interleaved
        self.store = RowStore(1, width)

    def prepare(self, query: Tensor, x: Tensor, batch: Batch) -> ops.RowSource:
        norm, rotation = self.key_norm, turning(self.rotary, batch)
        ops.rotate_rows(query, query, interleaved=self.interleaved, **rotation)
        self.store.write(
            self.key(x).unsqueeze(1),
            batch,
            norm_size=norm.width,
            weight=norm.weight,
            bias=norm.bias,
            center=True,
            eps=norm.spec.eps,
            interleaved=self.interleaved,
            **rotation,
        )
        return self.store.source(batch)


class SparseLatentAttention(LatentAttention):
    """Latent attention to the tokens that its `indexer` selects, or else the last one did."""

    def __init__(
        self,
        builder: BlockBuilder,
        spec: LatentSpec,
        indexer: Indexer | None,
        shared: SharedSelection,
    ) -> None:
        if builder.window:
            raise unsupported("sliding_window", builder.window, "none, with an indexer")
        super().__init__(builder, spec)
        self.indexer = indexer or ReusedSelection(shared)
        self._shared = shared

    @property
    def input_format(self) -> ops.InputFormat | None:
        """An indexer's weights are projected from floats."""
        return None if isinstance(self.indexer, Indexer) else super().input_format

    def select(self, x: Any, query_latent: Any, batch: Batch) -> ops.Selection:
        self._shared.current = self.indexer(x, query_latent, batch)
        return self._shared.current


def sparse_latent_attention(
    config: HFConfig, spec: LatentSpec, indexer: Callable[[BlockBuilder], Indexer]
) -> MakeMixer:
    """A function that makes one model's mixers, in order, each with an `indexer` unless shared."""
    if not spec.query_rank:
        raise unsupported("q_lora_rank", spec.query_rank, "a positive number, with an indexer")
    reusing, shared, indexed = _shared_layers(config), SharedSelection(), set()

    def mixer(builder: BlockBuilder) -> SparseLatentAttention:
        if builder.layer not in reusing:
            indexed.add(builder.layer)
        elif not indexed:
            raise unsupported("indexer_types", "shared", "full, in the first layer with attention")
        own = indexer(builder) if builder.layer in indexed else None
        return SparseLatentAttention(builder, spec, own, shared)

    return mixer


def without_unused_indexers(names: Names, config: HFConfig) -> Names:
    """Names for a checkpoint that may also hold an indexer for each layer that shares another's."""
    layers = "|".join(map(str, sorted(_shared_layers(config))))
    unused = rf"|(^|\.)layers\.({layers})\.self_attn\.indexer\." if layers else ""
    return replace(names, ignored=names.ignored + unused)


def _shared_layers(config: HFConfig) -> set[int]:
    kinds, layers = getattr(config, "indexer_types", None), config.num_hidden_layers
    if kinds is None:
        return set()
    if len(kinds) < layers or not {"full", "shared"}.issuperset(kinds):
        raise unsupported("indexer_types", kinds, f"full or shared for each of {layers} layers")
    return {layer for layer in range(layers) if kinds[layer] == "shared"}
