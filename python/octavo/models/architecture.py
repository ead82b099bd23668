"""How a family describes itself: its sizes and settings, and the names in its checkpoints."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from octavo import ops
from octavo.layers.norm import NormSpec
from octavo.layers.rotary import RotarySpec
from octavo.models.config.hf import HFConfig, head_size_of, refuse_settings, unsupported
from octavo.models.config.rope import resolve_length

WRAPPED_TEXT_MODEL = {r"^(model\.)?language_model\.": "model."}
"""`Names.respelled` for a decoder that a checkpoint holds beside a vision tower."""


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A transformer's sizes and settings, in the same terms for every family."""

    vocab_size: int
    max_length: int
    layers: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_size: int
    tied_head: bool
    """Whether the head shares the token embedding's weight."""
    norm: NormSpec
    embedding_norm: NormSpec | None = None
    """A norm of the token embeddings, which has no weight."""
    final_norm: NormSpec | None = None
    """The norm after the last block, if it differs from `norm`."""
    activation: ops.Activation
    gated: bool = False
    """Whether the MLP has a gate projection, as in SwiGLU."""

    rotary: RotarySpec | None = None
    window_rotary: RotarySpec | None = None
    """The rotary embedding of sliding-window layers, if it differs from `rotary`."""
    learned_positions: int = 0
    """How many learned position embeddings there are."""
    position_offset: int = 0
    """The row of position 0 in the table of learned positions."""
    alibi_slopes: tuple[float, ...] = ()
    causal: bool = True
    windows: Sequence[int] = ()
    """Each layer's sliding window; 0 for full attention."""
    attention_scale: float | None = None
    """The factor on attention scores; by default 1 / sqrt(head_size)."""
    attention_cap: float = 0.0
    """The soft cap on attention scores; 0 for none. `logit_cap` is the same for logits."""
    attention_sinks: bool = False
    """Whether each head has a learned score that joins its softmax, with no value."""
    head_norms: bool = False
    """Whether each query and key head has an RMSNorm (QK-norm)."""
    value_norm: bool = False
    """Whether each value head has an RMSNorm without a weight."""
    keys_as_values: bool = False
    """Whether the key projection, before its norm and rotary, also gives the values."""
    query_only_layers: int = 0
    """How many of the last layers cache nothing, and read the keys and values of earlier ones."""

    qkv_bias: bool = False
    attention_out_bias: bool = False
    mlp_bias: bool = False
    head_bias: bool = False
    embedding_scale: float = 1.0
    logit_divisor: float = 1.0
    logit_cap: float = 0.0

    def __post_init__(self) -> None:
        if not self.causal and any(self.windows):
            raise unsupported("is_causal", False, "true, where there is a sliding_window")

    @staticmethod
    def of(config: HFConfig, max_length: int | None, **overrides: Any) -> "Architecture":
        """Read the sizes that every config names alike. `overrides` add or replace fields."""
        refuse_settings(config, "add_cross_attention", "is_heterogeneous")
        if getattr(config, "use_bidirectional_attention", None) != "vision":
            refuse_settings(config, "use_bidirectional_attention")
        for name in "vocab_size", "hidden_size", "num_hidden_layers":
            if (size := getattr(config, name)) < 1:
                raise unsupported(name, size, "a positive number")
        heads = config.num_attention_heads
        common = {
            "vocab_size": config.vocab_size,
            "max_length": resolve_length(config, max_length),
            "layers": config.num_hidden_layers,
            "hidden_size": config.hidden_size,
            "intermediate_size": getattr(config, "intermediate_size", None),
            "heads": heads,
            "kv_heads": getattr(config, "num_key_value_heads", None) or heads,
            "head_size": head_size_of(config),
            "causal": getattr(config, "is_causal", True),
            "tied_head": getattr(config, "tie_word_embeddings", False),
        }
        return Architecture(**common | overrides)


def biases(attention: bool, mlp: bool) -> dict[str, bool]:
    """The bias fields of a family whose attention projections all have a bias, or all lack one."""
    return {"qkv_bias": attention, "attention_out_bias": attention, "mlp_bias": mlp}


@dataclass(frozen=True, kw_only=True)
class Names:
    """The names of a checkpoint's modules. The defaults are Llama's.

    A name is relative to `base`, and one inside a block to `base`, `block` and the block's number.
    """

    base: str = "model."
    embedding: str = "embed_tokens"
    positions: str = "embed_positions"
    block: str = "layers"
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    head_norms: tuple[str, str] = ("self_attn.q_norm", "self_attn.k_norm")
    attention_out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    """The norm of the MLP; empty in a parallel block whose branches share one norm."""
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    router: str = "mlp.gate"
    experts: str = "mlp.experts"
    final_norm: str = "norm"
    """The norm after the last block; empty if there is none."""
    head: str = "lm_head"
    """The language-model head: the one name that is not relative to `base`."""

    interleaved_qkv: bool = False
    """Whether the fused projection holds each KV head's queries, key and value in turn."""
    unbiased: tuple[str, ...] = ()
    """Suffixes of the modules that have no bias, though those fused with them do."""
    transposed: bool = False
    """Whether the blocks' matrices are stored `[in, out]`."""
    ignored: str = r"\.inv_freq$"
    """A pattern for tensors that checkpoints may hold and the model does not read."""
    respelled: Mapping[str, str] = field(default_factory=dict)
    """Patterns for other names that checkpoints use, each with its replacement."""
