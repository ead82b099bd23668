"""EAGLE-3: a head that is trained apart, on the residual stream at several of a model's blocks."""

import re
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import torch
from torch import Tensor, nn

from octavo import ops
from octavo.layers.base import Batch, Layer
from octavo.layers.embedding import Embedding
from octavo.layers.linear import Linear
from octavo.layers.norm import Norm
from octavo.models.architecture import Architecture, Names, biases
from octavo.models.blocks.attention import Attention
from octavo.models.blocks.builder import BlockBuilder, block_builders
from octavo.models.blocks.mlp import MLP
from octavo.models.blocks.transformer import Block, Stream
from octavo.models.config.hf import (
    HFConfig,
    config_of,
    refuse_settings,
    rope_parameters_of,
    unsupported,
    windows_of,
)
from octavo.models.config.rope import in_sections, interleaved, rotary_of
from octavo.models.decoder import Decoder
from octavo.models.draft_heads.base import DraftHead, side_by_side
from octavo.models.draft_heads.taps import BlockInputs
from octavo.models.llama import like_llama
from octavo.weights.checkpoint import Checkpoint
from octavo.weights.formats import find_quantization
from octavo.weights.loader import Loader
from octavo.weights.repository import LoadError, Repository

_QWEN3 = "Eagle3Qwen3ForCausalLM"
_BESIDE_THE_LAYER = {
    *("draft_vocab_size", "target_hidden_size", "eagle_aux_hidden_state_layer_ids"),
    *("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output", "quantization_config"),
}


def is_eagle3(values: dict[str, Any]) -> bool:
    """Whether a config.json is an EAGLE-3 head's. The first published ones claim to be Llamas."""
    names = [values.get("speculators_model_type"), *(values.get("architectures") or ())]
    by_size = "draft_vocab_size" in values and "speculators_model_type" not in values
    return by_size or any("eagle3" in str(name).lower() for name in names)


def is_earlier_eagle(name: str, values: dict[str, Any]) -> bool:
    """Whether it is a head of EAGLE-1 or 2. Most claim to be a whole model of one block."""
    names = [name, *(values.get("architectures") or ())]
    is_named = any(re.search("eagle(?!3)", str(each).lower()) for each in names)
    return is_named and values.get("num_hidden_layers") == 1


class _Stated(msgspec.Struct):
    """The types of the settings that a Llama's config does not check."""

    transformer_layer_config: dict[str, Any] | None = None
    eagle_config: "_Stated | None" = None
    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    draft_vocab_size: int | None = None
    logit_scale: float | None = None


@dataclass(frozen=True, kw_only=True)
class Eagle3Spec:
    """What an EAGLE-3 head has beyond the settings of its Llama blocks."""

    layers: tuple[int, ...]
    """The target's blocks whose inputs it reads."""
    draft_vocab_size: int
    norm_before_fc: bool
    """Whether those inputs are normalised together before they are projected to one."""
    fc_norm: bool
    """Whether each of them is, by itself."""
    norm_before_residual: bool
    """Whether the residual stream starts from the normed state."""
    norm_output: bool
    """Whether the next draft starts from the state after the final norm."""
    logit_scale: float


class DraftVocabulary(Layer):
    """The tokens that a head can draft. Its token `i` is the target's `i + d2t[i]`."""

    name = "d2t"

    def __init__(self, size: int, whole: int) -> None:
        super().__init__()
        self.size, self.whole = size, whole

    @property
    def weight_count(self) -> int:
        return self.size

    def load(self, loader: Loader) -> None:
        ids = torch.arange(self.size)
        if not loader.checkpoint.is_dummy:
            ids += loader.checkpoint.read(self.name, self.size).long()
        if ids.min() < 0 or ids.max() >= self.whole:
            raise LoadError(
                f"d2t of the EAGLE-3 head names tokens beyond the model's {self.whole}; choose a "
                f"head that was trained for this model"
            )
        self.ids = ids.to(loader.device)

    def forward(self, logits: Tensor) -> Tensor:
        whole = logits.new_full((len(logits), self.whole), -torch.inf)
        return whole.scatter_(1, self.ids.expand_as(logits), logits)


class Eagle3Block(Block):
    """A Llama block whose attention reads the token's embedding beside the state."""

    def __init__(self, builder: BlockBuilder, norm_before_residual: bool) -> None:
        super().__init__(builder, Attention, MLP)
        assert isinstance(self.mixer, Attention)
        self.mixer.qkv.in_features *= 2
        self.hidden_norm = builder.norm("hidden_norm")
        self.norm_before_residual = norm_before_residual

    def begin(self, state: Tensor, embeddings: Tensor, batch: Batch) -> Stream:
        normed = self.hidden_norm(state)
        branch = self.mixer(side_by_side(self.mixer_norm(embeddings), normed), batch)
        residual = normed if self.norm_before_residual else state
        return residual, self.feed_forward(residual, branch)


class Eagle3Head(DraftHead):
    """An EAGLE-3 head. Every rank holds all of it, but for an embedding that it borrows."""

    sharded = borrows_head = False

    def __init__(self, target: Decoder, a: Architecture, spec: Eagle3Spec) -> None:
        super().__init__(target, BlockInputs(target, spec.layers), state_width=a.hidden_size)
        self.architecture, self.spec = a, spec
        self.respelled = {r"^model\.": "", r"^midlayer\.": "layers.0."}
        self.ignored_tensors = re.compile(r"^(t2d|d2t|verifier_.*)$|\.inv_freq$")
        width, size = self.taps.width, target.architecture.hidden_size
        self.input_norm = Norm("input_norm", width, a.norm) if spec.norm_before_fc else None
        parts = range(len(spec.layers) if spec.fc_norm else 0)
        self.part_norms = nn.ModuleList(Norm(f"fc_norm.{i}", size, a.norm) for i in parts)
        self.fc = Linear(width, {"fc": a.hidden_size})
        first, *others = block_builders(a, Names(base=""))
        self.first = Eagle3Block(first, spec.norm_before_residual)
        self.blocks = nn.ModuleList(Block(builder, Attention, MLP) for builder in others)
        self.norm = Norm("norm", a.hidden_size, a.norm)
        self.head = Linear(a.hidden_size, {"lm_head": spec.draft_vocab_size}, role="head")
        is_reduced = spec.draft_vocab_size != self.vocab_size
        self.vocabulary = (
            DraftVocabulary(spec.draft_vocab_size, self.vocab_size) if is_reduced else None
        )
        self.embedding: Embedding | None = None

    def open_checkpoint(
        self, repository: Repository, dtype: torch.dtype, device: torch.device
    ) -> Checkpoint:
        """Only the files tell whether the head has an embedding of its own."""
        checkpoint, a = super().open_checkpoint(repository, dtype, device), self.architecture
        if checkpoint.has("embed_tokens.weight") or a.hidden_size != self.hidden_size:
            self.embedding = Embedding("embed_tokens", a.vocab_size, a.hidden_size)
        else:  # It was trained on the table's own rows. This norm undoes the target's scale.
            eps = a.norm.eps * self.borrowed.embedding.scale**2
            self.first.mixer_norm.spec = replace(a.norm, eps=eps)
        return checkpoint

    def embed(self, ids: Tensor) -> Tensor:
        return self.embedding.lookup(ids) if self.embedding else super().embed(ids)

    def first_state(self, tapped: Tensor) -> Tensor:
        if self.input_norm:
            tapped = self.input_norm(tapped)
        if norms := self.part_norms:
            parts = zip(norms, tapped.chunk(len(norms), dim=1), strict=True)
            tapped = side_by_side(*(norm(part) for norm, part in parts))
        return self.fc(tapped)

    def advance(self, state: Tensor, embeddings: Tensor, batch: Batch) -> Tensor:
        residual, branch = self.first.begin(state, embeddings, batch)
        for block in self.blocks:
            residual, branch = block(residual, branch, batch)
        if self.spec.norm_output:
            return self.norm(residual, branch)
        assert branch is not None
        ops.copy(residual, branch, accumulate=True)
        return residual

    def logits(self, state: Tensor) -> Tensor:
        logits = self.head(state if self.spec.norm_output else self.norm(state)).float()
        if self.spec.logit_scale != 1:
            logits.mul_(self.spec.logit_scale)
        return self.vocabulary(logits) if self.vocabulary else logits


def eagle3(target: Decoder, repository: Repository, values: dict[str, Any]) -> Eagle3Head:
    """The head that a config.json describes, in the original format or that of speculators."""
    try:
        msgspec.convert(values, _Stated)
    except msgspec.ValidationError as error:
        raise LoadError(f"its config.json is not valid: {error}") from None
    config = config_of(repository, _as_llama(values))
    refuse_settings(config, "parallel_drafting")
    a = like_llama(
        config,
        None,
        rotary=None,
        windows=windows_of(config) if getattr(config, "layer_types", None) else (),
        head_norms=config.architectures == [_QWEN3],
        **biases(config.attention_bias, config.mlp_bias),
    )
    # It must follow the target, however short the texts were that it was trained on.
    a = replace(a, max_length=target.max_length, rotary=_rotary(config))
    size = target.architecture.hidden_size
    stated = getattr(config, "target_hidden_size", None) or a.hidden_size
    if stated != size or a.vocab_size != target.vocab_size:
        raise LoadError(
            f"it is an EAGLE-3 head for a model of width {stated} with {a.vocab_size} tokens, and "
            f"this one has {size} and {target.vocab_size}; choose a head that was trained for it"
        )
    head = Eagle3Head(target, a, _spec(config, len(target.blocks)))
    head.quantization = find_quantization(config, repository)
    return head


def _as_llama(values: dict[str, Any]) -> dict[str, Any]:
    """The config of a Llama with the head's own settings added."""
    if layer := values.get("transformer_layer_config"):
        own = {key: values[key] for key in _BESIDE_THE_LAYER & values.keys()}
        kind = [_QWEN3] if layer.get("model_type") == "qwen3" else None
        values = {"norm_before_residual": True} | layer | own | {"architectures": kind}
    if "kv_lora_rank" in values:
        raise unsupported("an EAGLE-3 head with", "kv_lora_rank", "heads with Llama's attention")
    names = values.get("architectures") or ["Eagle3LlamaForCausalLM"]
    return values | {"model_type": "llama", "architectures": names}


def _rotary(config: HFConfig) -> Any:
    rotary, parameters = rotary_of(config, None, partial=True), rope_parameters_of(config)
    if "mrope_section" not in parameters:
        return rotary
    arranged = interleaved if parameters.get("mrope_interleaved") else in_sections
    return arranged(rotary, config, ())


def _spec(config: HFConfig, blocks: int) -> Eagle3Spec:
    nested = getattr(config, "eagle_config", None) or {}

    def setting(name: str) -> Any:
        return nested.get(name, getattr(config, name, None))

    if setting("use_aux_hidden_state") is False:
        raise unsupported("use_aux_hidden_state", False, "true")
    layers = setting("eagle_aux_hidden_state_layer_ids") or (2, blocks // 2, blocks - 3)
    if not all(0 <= layer <= blocks for layer in layers):
        raise LoadError(
            f"it reads the blocks {list(layers)}, and the model has {blocks}; choose a head that "
            f"was trained for this model, or mend its eagle_aux_hidden_state_layer_ids"
        )
    flags = "norm_before_fc", "fc_norm", "norm_before_residual", "norm_output"
    return Eagle3Spec(
        layers=tuple(sorted(layers)),  # In the order that a forward pass reaches them.
        draft_vocab_size=setting("draft_vocab_size") or config.vocab_size,
        logit_scale=setting("logit_scale") or 1.0,
        **{name: bool(setting(name)) for name in flags},
    )
