"""An indexer that selects groups of tokens, each by one pooled key."""

from torch import Tensor

from octavo import ops
from octavo.layers.base import Batch
from octavo.layers.pooling import PooledCache
from octavo.models.blocks.builder import BlockBuilder
from octavo.models.blocks.sparse_latent import INDEXER, Indexer
from octavo.models.config.hf import HFConfig, unsupported

POOLED_INDEXER_NAMES = {r"\.index_kpool_compress_gate$": r"\g<0>.weight"}
"""`Names.respelled` for the projection of the pooling's gates, which is a bare parameter."""


class PooledIndexer(Indexer):
    """An indexer whose key for every `index_kpool` tokens is a gated mean of theirs.

    A token attends to the best groups, and to the one that it leaves unfinished.
    """

    def __init__(self, builder: BlockBuilder, config: HFConfig) -> None:
        if not config.index_kpool_always_select_tail:  # The first tokens would attend to nothing.
            raise unsupported("index_kpool_always_select_tail", False, "true")
        ratio, width = config.index_kpool, config.index_head_dim
        super().__init__(builder, config, config.index_topk // ratio, expand=True, tail=True)
        name = f"{INDEXER}.index_kpool_compress"
        self.gates = builder.linear(f"{name}_gate", config.hidden_size, width, role="exact")
        bias = f"{builder.prefix}{name}_ape"
        self.keys = PooledCache(width, ratio, gated=True, position_bias=bias)

    def prepare(self, query: Tensor, x: Tensor, batch: Batch) -> ops.RowSource:
        self.keys(self.key_norm(self.key(x)), self.gates(x), batch)
        return self.keys.source(batch)
