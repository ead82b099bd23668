"""Gemma 4's assistant: a narrow decoder that has only queries, and reads its target's cache."""

import re

import torch
from torch import Tensor, nn

from octavo import ops
from octavo.layers.attention import PagedAttention
from octavo.layers.base import Batch, Layer
from octavo.layers.collectives import ParallelState
from octavo.layers.embedding import Embedding
from octavo.layers.linear import Linear
from octavo.layers.norm import Norm
from octavo.models.architecture import Names, biases
from octavo.models.blocks.attention import Attention
from octavo.models.blocks.branch import Mixer, group_size
from octavo.models.blocks.builder import BlockBuilder, block_builders
from octavo.models.blocks.gemma4 import Gemma4Block
from octavo.models.blocks.heads import HeadSplit, span
from octavo.models.blocks.mlp import MLP
from octavo.models.config.hf import (
    FULL,
    SLIDING,
    HFConfig,
    activation_of,
    layer_type_configs,
    windows_of,
)
from octavo.models.config.rope import rotary_of
from octavo.models.decoder import Decoder
from octavo.models.draft_heads.base import DraftHead, side_by_side
from octavo.models.draft_heads.taps import FinalStates
from octavo.models.llama import like_llama
from octavo.ops.rowwise import new_rows
from octavo.weights.formats import Quantization
from octavo.weights.loader import Loader
from octavo.weights.repository import LoadError
from octavo.weights.shard_spec import ShardSpec

MODEL_TYPES = "gemma4_assistant", "gemma4_unified_assistant"

_NAMES = Names(mlp_norm="pre_feedforward_layernorm")
_ROWS_AT_ONCE = 16  # Each gathers thousands of the output head's rows.


class AssistantAttention(Mixer):
    """Attention of a token that is not cached itself, to what `source` has cached before it."""

    def __init__(self, builder: BlockBuilder, source: PagedAttention) -> None:
        super().__init__()
        a, names = builder.architecture, builder.names
        width = a.heads * a.head_size
        self.query = builder.linear(names.qkv[0], a.hidden_size, width, bias=a.qkv_bias)
        self.norm = builder.norm(names.head_norms[0], a.head_size)
        self.out = builder.linear(names.attention_out, width, a.hidden_size, bias=a.qkv_bias)
        assert builder.rotary
        self.rotary = builder.rotary
        self._source = (source,)  # In a tuple, so that it does not become a child of this module.
        self._split = HeadSplit(a.heads, a.kv_heads, a.head_size, "attention heads", "KV heads")

    def forward(self, x: ops.Rows, batch: Batch) -> Tensor:
        (source,) = self._source
        query = self.query(x).unflatten(1, (-1, source.head_size))
        source.backend.write(  # With no cache, the op treats a key as it does a query.
            None,
            query,
            None,
            norm_weights=(self.norm.weight,) * 2,
            eps=self.norm.spec.eps,
            positions=self.rotary.rows(batch),
            cos_sin=self.rotary.cos_sin,
        )
        # The token's own place counts towards its window. Pages behind that may have been freed.
        window = max(source.window - 1, 1) if source.window else 0
        cached = source.cache, batch, source.group
        return self.out(source.backend.attend(query, *cached, scale=1.0, window=window).flatten(1))

    def shard_obstacle(self, shards: int, quantization: Quantization) -> str | None:
        return self._split.obstacle(shards, group_size(quantization, *self.out.parts))

    def keep_shard(self, parallel: ParallelState, quantization: Quantization) -> None:
        held = span(self._split.held(parallel)[0], self._split.head_size)
        self.query.shard, self.out.shard = ShardSpec(rows=(held,)), ShardSpec(columns=held)


class Clusters(Layer):
    """Logits for the tokens of the likeliest few clusters alone, which spares most of the head."""

    name = "masked_embedding"

    def __init__(self, config: HFConfig, vocab_size: int, width: int) -> None:
        super().__init__()
        self.vocab_size, self.top_k = vocab_size, config.centroid_intermediate_top_k
        self.count = config.num_centroids
        self.centroids = Linear(width, {f"{self.name}.centroids": self.count}, role="exact")

    @property
    def weight_count(self) -> int:
        return self.vocab_size

    def load(self, loader: Loader) -> None:
        order = torch.arange(self.vocab_size)
        if not loader.checkpoint.is_dummy:
            order = loader.checkpoint.read(f"{self.name}.token_ordering", self.vocab_size).long()
        if order.min() < 0 or order.max() >= self.vocab_size:
            raise LoadError("token_ordering of the assistant is damaged; download it again")
        self.members = order.to(loader.device, copy=True).view(self.count, -1)

    def forward(self, hidden: Tensor, head: Embedding) -> Tensor:
        chosen = self.members[self.centroids(hidden).topk(self.top_k).indices].flatten(1)
        logits = hidden.new_full((len(hidden), self.vocab_size), -torch.inf, dtype=torch.float32)
        for first in range(0, len(hidden), _ROWS_AT_ONCE):
            x, ids, out = (t[first : first + _ROWS_AT_ONCE] for t in (hidden, chosen, logits))
            weights = head.lookup(ids.flatten().int()).unflatten(0, ids.shape)
            out.scatter_(1, ids, (weights @ x.unsqueeze(2)).squeeze(2).float())
        return logits


class Gemma4Assistant(DraftHead):
    """An assistant. Its state is one of the target's width, and its own final one beside that."""

    has_cache = borrows_head = False

    def __init__(self, target: Decoder, config: HFConfig) -> None:
        text = config.get_text_config()
        super().__init__(target, FinalStates(target), target.hidden_size + text.hidden_size)
        by_type = layer_type_configs(text, varying=("head_dim", "num_key_value_heads"))
        full, windowed, length = by_type[FULL], by_type.get(SLIDING), target.max_length
        if (config.backbone_hidden_size, text.vocab_size) != (self.hidden_size, self.vocab_size):
            raise _mismatch("width or vocabulary")
        self.architecture = a = like_llama(
            full,
            length,
            activation=activation_of(text.hidden_activation),
            window_rotary=windowed and rotary_of(windowed, length, SLIDING),
            windows=windows_of(text),
            **biases(text.attention_bias, mlp=False),
        )

        def mixer(builder: BlockBuilder) -> AssistantAttention:
            kind = text.layer_types[builder.layer]
            size, kv_heads = by_type[kind].head_dim, by_type[kind].num_key_value_heads
            sized = builder.with_architecture(head_size=size, kv_heads=kv_heads)
            return AssistantAttention(sized, _source(target, kind, size, kv_heads))

        self.base_prefix = _NAMES.base
        self.projection = Linear(2 * self.hidden_size, {"pre_projection": a.hidden_size})
        self.blocks = nn.ModuleList(Gemma4Block(b, mixer, MLP) for b in block_builders(a, _NAMES))
        self.norm = Norm("model.norm", a.hidden_size, a.norm)
        self.widening = Linear(a.hidden_size, {"post_projection": self.hidden_size})
        self.head = Embedding("lm_head", a.vocab_size, a.hidden_size)
        self.stand_in = "lm_head.weight", "model.embed_tokens.weight"
        self.ignored_tensors = re.compile(r"\.inv_freq$|^model\.embed_tokens\.")
        is_clustered = config.use_ordered_embeddings
        self.clusters = Clusters(config, a.vocab_size, a.hidden_size) if is_clustered else None

    def forward(self, batch: Batch) -> Tensor:
        """With no cache to fill, a position's state is just the target's."""
        tapped = self.taps.values[: len(batch.token_ids)]
        state = new_rows(tapped, self.state_width)
        ops.copy(state[:, : self.hidden_size], tapped)
        return state

    def advance(self, state: Tensor, embeddings: Tensor, batch: Batch) -> Tensor:
        x = self.projection(side_by_side(embeddings, state[:, : self.hidden_size]))
        for block in self.blocks:
            x, _ = block(x, None, batch)
        hidden = self.norm(x)
        return side_by_side(self.widening(hidden), hidden)

    def logits(self, state: Tensor) -> Tensor:
        hidden = state[:, self.hidden_size :].contiguous()
        return self.clusters(hidden, self.head) if self.clusters else self.head(hidden).float()


def _source(target: Decoder, kind: str, head_size: int, kv_heads: int) -> PagedAttention:
    """The last of the target's layers of this type that has a cache of its own."""
    for layer, window in reversed(list(enumerate(target.architecture.windows))):
        block = target.blocks[layer]
        if not isinstance(block, Gemma4Block) or bool(window) != (kind == SLIDING):
            continue
        if isinstance(mixer := block.mixer, Attention):
            if (mixer._split.head_size, mixer._split.groups) != (head_size, kv_heads):
                raise _mismatch("KV heads")
            return mixer.paged
    raise _mismatch("layers")


def _mismatch(what: str) -> LoadError:
    return LoadError(
        f"it is the assistant of a Gemma 4 with other {what}; choose the one that is published "
        f"for this model"
    )
