"""Gemma 4: dense, with experts beside each MLP, or small, with per-layer inputs and shared caches.

Its full layers have wider heads than its windowed ones, and may use their keys as values.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from octavo import ops
from octavo.layers.base import Batch
from octavo.models.architecture import WRAPPED_TEXT_MODEL, Architecture, Names, biases
from octavo.models.blocks.attention import Attention, QueryOnlyAttention
from octavo.models.blocks.branch import Mixer
from octavo.models.blocks.builder import BlockBuilder
from octavo.models.blocks.experts import STACKED_EXPERTS, MoESpec
from octavo.models.blocks.gemma4 import Gemma4Block
from octavo.models.blocks.mlp import MLP
from octavo.models.blocks.per_layer_inputs import PerLayerInputs
from octavo.models.blocks.transformer import MakeMixer, RunBlock, Stream
from octavo.models.config.hf import (
    FULL,
    SLIDING,
    HFConfig,
    activation_of,
    layer_type_configs,
    unsupported,
    windows_of,
)
from octavo.models.config.rope import rotary_of
from octavo.models.decoder import Decoder
from octavo.models.llama import like_llama
from octavo.models.vision.decoder import VisionLanguageModel
from octavo.models.vision.gemma4 import RESPELLED, encoder_of

NAMES = Names(
    mlp_norm="pre_feedforward_layernorm",
    router="router.proj",
    experts="experts",
    ignored=r"\.inv_freq$|^(model\.)?(audio_tower|embed_audio)\.",
    respelled=STACKED_EXPERTS | WRAPPED_TEXT_MODEL | RESPELLED,
)


class PerLayerDecoder(VisionLanguageModel):
    """A decoder whose stream has the blocks' per-layer inputs to the right of the residual."""

    def __init__(self, a: Architecture, names: Names, inputs: PerLayerInputs, **parts: Any) -> None:
        super().__init__(a, names, **parts)
        self.per_layer_inputs = inputs
        self.stream_width += inputs.width

    def embed(self, batch: Batch) -> Tensor:
        x = super().embed(batch)
        stream = torch.empty(len(x), self.stream_width, dtype=x.dtype, device=x.device)
        residual, inputs = self._split(stream)
        ops.copy(residual, x)
        ops.copy(inputs, self.per_layer_inputs(x, batch.token_ids))
        return stream

    def run_through(self, blocks: Iterable[RunBlock], stream: Tensor, batch: Batch) -> Stream:
        residual, inputs = self._split(stream)
        x = residual
        for block in blocks:
            x, _ = block(x, None, batch, inputs)
        ops.copy(residual, x)
        return stream, None

    def finish(self, stream: Tensor, branch: Tensor | None) -> Tensor:
        return super().finish(self._split(stream)[0], branch)

    def _split(self, stream: Tensor) -> list[Tensor]:
        return list(stream.tensor_split([self.hidden_size], dim=1))


def gemma4(config: HFConfig, max_length: int | None) -> Decoder:
    text = config.get_text_config()
    windows = windows_of(text)
    by_type = layer_type_configs(text, varying=("head_dim", "num_key_value_heads"))
    full, windowed = by_type[FULL], by_type.get(SLIDING)  # The last layer is always a full one.
    a = like_llama(
        full,
        max_length,
        tied_head=config.tie_word_embeddings,
        activation=activation_of(text.hidden_activation),
        window_rotary=windowed and rotary_of(windowed, max_length, SLIDING),
        windows=windows,
        attention_scale=1.0,
        head_norms=True,
        value_norm=True,
        query_only_layers=_query_only_layers(text),
        embedding_scale=text.hidden_size**0.5,
        logit_cap=text.final_logit_softcapping or 0.0,
        **biases(text.attention_bias, mlp=False),
    )
    sharing = range(a.layers - a.query_only_layers, a.layers)
    # Files may hold the keys' and values' weights of layers that compute none.
    unread = "".join(rf"|layers\.{i}\.self_attn\.[kv]_" for i in sharing)
    names = replace(NAMES, ignored=NAMES.ignored + unread)

    def mlp(builder: BlockBuilder) -> MLP:
        factor = 2 if text.use_double_wide_mlp and builder.layer in sharing else 1
        return MLP(builder.with_architecture(intermediate_size=factor * a.intermediate_size))

    moe = None
    if getattr(text, "enable_moe_block", False):
        moe = MoESpec(text.num_experts or 0, text.top_k_experts or 0, text.moe_intermediate_size)
    size = getattr(text, "hidden_size_per_layer_input", 0) or 0
    parts: dict[str, Any] = {
        "block": partial(Gemma4Block, moe=moe, input_size=size),
        "mixer": _mixer(text, by_type, sharing),
        "mlp": mlp,
        "tower": encoder_of(config),
        "both_ways": [layer for layer, kind in enumerate(text.layer_types) if kind == SLIDING],
    }
    if not size:
        return VisionLanguageModel(a, names, **parts)
    if (entries := text.vocab_size_per_layer_input) != a.vocab_size:
        raise unsupported("vocab_size_per_layer_input", entries, f"the vocabulary's {a.vocab_size}")
    placeholders = (
        getattr(config, f"{kind}_token_id", None) for kind in ("image", "audio", "video")
    )
    as_padding = {token: text.pad_token_id for token in placeholders if token is not None}
    return PerLayerDecoder(a, names, PerLayerInputs(a, names.base, size, as_padding), **parts)


def _query_only_layers(text: HFConfig) -> int:
    count, kinds = text.num_kv_shared_layers, text.layer_types
    if count < 0 or set(kinds[: max(len(kinds) - count, 0)]) != set(kinds):
        supported = "as many as leave a layer of each type to write the cache"
        raise unsupported("num_kv_shared_layers", count, supported)
    return count


def _mixer(text: HFConfig, by_type: dict[str, HFConfig], sharing: range) -> MakeMixer:
    """Makes each layer's attention. Those `sharing` read the cache of the last of their type."""
    latest: dict[str, Attention] = {}

    def make(builder: BlockBuilder) -> Mixer:
        kind = text.layer_types[builder.layer]
        builder = builder.with_architecture(
            head_size=by_type[kind].head_dim,
            kv_heads=by_type[kind].num_key_value_heads,
            keys_as_values=text.attention_k_eq_v and kind == FULL,
        )
        if builder.layer in sharing:
            return QueryOnlyAttention(builder, latest[kind])
        latest[kind] = Attention(builder)
        return latest[kind]

    return make


ARCHITECTURES = {
    "Gemma4ForCausalLM": gemma4,
    "Gemma4ForConditionalGeneration": gemma4,
    "Gemma4UnifiedForCausalLM": gemma4,
    "Gemma4UnifiedForConditionalGeneration": gemma4,
}
