"""The fallback for any other decoder: transformers' modules with our linear layers and attention.

A step's tokens go through the model as one row. That is right only if tokens meet nowhere but in
attention, and positions come from `position_ids`; loading checks both.
"""

import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy, deepcopy
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
from transformers.initialization import no_init_weights

from octavo.layers.base import Batch
from octavo.layers.splice import Splice
from octavo.models.config.hf import FULL, SLIDING, HFConfig, refuse_settings
from octavo.models.config.rope import resolve_length
from octavo.models.fallback.attention import (
    IMPLEMENTATION,
    NO_INTERFACE,
    Attend,
    FallbackAttention,
    attending,
    causal,
)
from octavo.models.fallback.conversion import converted
from octavo.models.fallback.images import FallbackTower, ImagePositions, has_grids
from octavo.models.fallback.interception import keywords_of, output_of
from octavo.models.fallback.layers import RemainingTensors, Swap
from octavo.models.fallback.rotary import wrap_rotaries
from octavo.models.model import Model
from octavo.weights.checkpoint import Checkpoint, Files
from octavo.weights.loader import Loader
from octavo.weights.repository import LoadError, Repository

_PLAIN_LAYERS = FULL, SLIDING, "chunked_attention", "attention"
_FAMILIES = "docs/reference/models.md lists Octavo's families."
_WITH_IMAGES = "To run it on text alone, pass limit_mm_per_prompt={'image': 0}."


class Fallback(Model):
    """A decoder as transformers defines it, run eagerly over our paged KV cache."""

    recordable = False

    def __init__(self, config: HFConfig, max_length: int | None) -> None:
        super().__init__()
        self.tower: FallbackTower | None = None
        self.axes: ImagePositions | None = None
        self._name = (config.architectures or [config.model_type])[0]
        with self._refusing():
            kind = _class_of(config, self._name)
            self._build = partial(_build, kind, config)
            _check_settings(text := config.get_text_config())
            if "ALL_ATTENTION_FUNCTIONS" not in vars(inspect.getmodule(kind)) and text is config:
                raise LoadError(NO_INTERFACE)
            with no_init_weights():  # The weights' memory is never touched, so never taken.
                self.hf = self._build()
            decoder = self._decoder
            if "ALL_ATTENTION_FUNCTIONS" not in vars(inspect.getmodule(decoder)):
                raise LoadError(NO_INTERFACE)
            if any(isinstance(each, nn.Conv1d) for each in decoder.modules()):
                raise LoadError("it keeps a recurrent state, which the KV cache cannot hold")
            self.max_length = resolve_length(text, max_length)
            self.base_prefix = f"{self.hf.base_model_prefix}."
            self.rotaries = wrap_rotaries(decoder, text, max_length)
            if self.rotaries and has_grids(self.hf):
                raise LoadError("its rope_scaling depends on length, and its positions on images")
            swap = Swap(self.hf, decoder)
            self._name_tensors(swap)

            # One pass shows what each attention layer asks for, and what the head is handed.
            self.paged = nn.ModuleList()
            self._output = self._run(torch.zeros(2), torch.arange(2), self._discover, masks=True)
            if not self.paged:
                raise LoadError(NO_INTERFACE)
            self.hidden_size = self._output[0].shape[-1]
            rows, self.vocab_size = self.logits(torch.zeros(3, self.hidden_size)).shape
            if rows != 3:
                raise LoadError("its head does not follow from its decoder's last states")
            swap.finish()
            self.remaining = RemainingTensors(self.hf, decoder)
            whole = self.hf.config
            if whole.get_text_config() is not whole and getattr(whole, "image_token_id", None):
                self._add_tower()

    def forward(self, batch: Batch) -> Tensor:
        layers: Iterator[Any] = iter(self.paged)

        def attend(query: Tensor, key: Tensor, value: Tensor, **_: Any) -> Tensor:
            return next(layers).attend(query, key, value, batch)

        if self.tower is None:
            return self._run(batch.token_ids, batch.positions, attend)[0][0]

        def splice(_: Any, __: Any, given: dict[str, Any]) -> None:
            self.splice(given["inputs_embeds"][0])

        positions = batch.positions if self.axes is None else self.axes.ids
        with self._decoder.register_forward_pre_hook(splice, with_kwargs=True):
            return self._run(batch.token_ids, positions, attend)[0][0]

    def logits(self, hidden: Tensor) -> Tensor:
        """Run the family's own head, scales and caps included, with its decoder bypassed."""
        output = copy(self._output)
        output["last_hidden_state"] = hidden[None]
        self._decoder.forward = lambda *_, **__: output
        try:
            zeros = torch.zeros(len(hidden), device=hidden.device)
            return self._call(zeros, zeros).logits[0].float()
        finally:
            del self._decoder.forward

    def drop_head(self) -> None:
        self.hf.set_output_embeddings(None)
        self._ignore(rf"^{re.escape(self._head)}\.")

    def drop_tower(self) -> None:
        if self.tower is None:
            return
        self.tower = self.axes = None
        del self.splice
        text = (self._decoder, self.hf.get_output_embeddings())
        dropped = self.remaining.keep_only(filter(None, text))
        self._ignore(*(f"^{re.escape(name)}$" for name in dropped))

    def open_weights(
        self, repository: Repository, dtype: torch.dtype, device: torch.device, rank: int = 0
    ) -> Loader:
        if self.tower:
            with self._refusing(_WITH_IMAGES):
                self.tower.open(repository)
        return super().open_weights(repository, dtype, device, rank)

    def open_checkpoint(
        self, repository: Repository, dtype: torch.dtype, device: torch.device
    ) -> Checkpoint:
        checkpoint = super().open_checkpoint(repository, dtype, device)
        if isinstance(checkpoint, Files):
            with torch.device("meta"):
                skeleton = self._build()
            quantized = self.quantization.format is not None
            checkpoint.convert(partial(converted, skeleton=skeleton, quantized=quantized))
        return checkpoint

    def load(self, loader: Loader) -> None:
        for name in self.remaining.matrices:
            if self.quantization.scheme(name, "block", loader.device):
                raise LoadError(
                    f"the transformers fallback cannot quantise {name} of {self._name}, which is "
                    f"not a plain linear layer or gated MLP. Run it from 16-bit weights, without "
                    f"the quantization option."
                )
        super().load(loader)

    def check_loaded(self, device: torch.device) -> None:
        """Raise unless a few tokens show that the model can run as one row over a paged cache."""
        layers: Iterator[Any] = iter(self.paged)

        def unmixed(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
            if layer := next(layers, None):
                layer.check_against(device=device, **options)
            group, size = query.shape[1] // key.shape[1], value.shape[2]
            return query[..., :size] + (key[..., :size] + value).repeat_interleave(group, dim=1)

        def states(ids: Tensor, positions: Tensor | None, attend: Attend) -> Tensor:
            return self._run(ids, positions, attend)[0][0]

        def differ(one: Tensor, other: Tensor) -> bool:
            tolerance = 1e-3 if one.dtype == torch.float32 else 1e-2
            return bool((one.float() - other.float()).norm() > tolerance * one.float().norm())

        places = torch.arange(min(4, self.max_length), device=device)
        ids = (3 * places + 5) % self.vocab_size
        # Backwards, and with one token in place of another, as a mean over tokens has no order.
        rows = (places.flip(0) - 1).clamp(min=0)
        with self._refusing():
            if differ(states(ids, places, unmixed)[rows], states(ids[rows], rows, unmixed)):
                raise LoadError("it mixes tokens outside attention, or ignores position_ids")
            if differ(states(ids, places, causal), states(ids, None, causal)):
                raise LoadError("it numbers its positions in a way of its own")
        if self.tower:
            with self._refusing(_WITH_IMAGES):
                self.tower.check()

    def _add_tower(self) -> None:
        self.tower = FallbackTower(self.hf, self._decoder, self._decoder_inputs)
        self.splice = Splice()
        self.axes = ImagePositions() if self.tower.has_grids else None

    def _decoder_inputs(self, inputs: Mapping[str, Tensor]) -> dict[str, Any]:
        with torch.no_grad(), attending(causal, masks=True):
            return keywords_of(self._decoder, partial(self.hf, **inputs, use_cache=False))

    @property
    def _decoder(self) -> Any:
        """The stack of blocks: the innermost module that transformers calls the decoder."""
        decoder = self.hf.base_model
        while (inner := getattr(decoder, "get_decoder", lambda: None)()) not in (None, decoder):
            decoder = inner
        return decoder

    def _call(self, ids: Tensor, positions: Tensor | None) -> Any:
        given = None if positions is None else positions.unsqueeze(-2).long()
        with torch.no_grad():
            return self.hf(input_ids=ids[None].long(), position_ids=given, use_cache=False)

    def _run(
        self, ids: Tensor, positions: Tensor | None, attend: Attend, masks: bool = False
    ) -> Any:
        """The decoder's output. The model is entered at its top, as it may prepare the inputs."""
        with attending(attend, masks):
            return output_of(self._decoder, partial(self._call, ids, positions))

    def _discover(
        self, query: Tensor, key: Tensor, value: Tensor, module: Any, **options: Any
    ) -> Tensor:
        """Stand in for one call of attention, and make the paged layer that it asks for."""
        name = next(name for name, each in self.hf.named_modules() if each is module)
        self.paged.append(FallbackAttention(name, self.max_length, query, key, value, **options))
        return query[..., : value.shape[2]].contiguous()

    def _name_tensors(self, swap: Swap) -> None:
        self._head = swap.head
        # What transformers drops: old masks, and layers that only predict further tokens.
        self._ignore(r"\.position_ids$")
        for module in self.hf.modules():
            self._ignore(*getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ())
        if swap.tied:
            self.tied = f"{swap.table}.weight", f"{swap.head}.weight"
            self._ignore(rf"^{re.escape(swap.head)}\.weight$")

    def _ignore(self, *patterns: str) -> None:
        self.ignored_tensors = re.compile("|".join([self.ignored_tensors.pattern, *patterns]))

    @contextmanager
    def _refusing(self, cure: str = _FAMILIES) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each family fails in its own way.
            reason = f"transformers raised {error!r:.300}"
            if isinstance(error, LoadError):
                reason = str(error)
            elif error.args == (IMPLEMENTATION,):  # A table of the family's own lacks our name.
                reason = NO_INTERFACE
            elif isinstance(error, ImportError):
                reason = str(error).strip().partition(" but ")[0] + "; install it"
            elif "pixel_values" in str(error) and cure is _FAMILIES:
                reason = "it cannot run on text alone"
            raise LoadError(
                f"the architecture {self._name} cannot run through the transformers fallback: "
                f"{reason.rstrip('.')}. {cure}"
            ) from None


def _class_of(config: HFConfig, name: str) -> Any:
    """transformers' class for a checkpoint of the architecture `name`, with its usual head."""
    if config.is_encoder_decoder:
        raise LoadError("it has an encoder, to which its decoder attends")
    mappings = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING
    classes = [mapping[type(config)] for mapping in mappings if type(config) in mapping]
    if not classes or config.model_type.endswith("_assistant"):  # Those only draft for another.
        raise LoadError("it is not a decoder of text")
    named = [each for each in classes if _letters(each.__name__) == _letters(name)]
    if getattr(config, "auto_map", None) and not (named or hasattr(transformers, name)):
        raise LoadError("it is defined by code in its checkpoint, which is never run")
    if not (named or name.endswith(("ForCausalLM", "Model", config.model_type))):
        raise LoadError("it has another head than that of a language model")
    return (named or classes)[0]


def _letters(name: str) -> str:
    """A class's name without its style, which transformers changes as it adopts a family."""
    return name.replace("_", "").lower()


def _check_settings(text: HFConfig) -> None:
    """Refuse a decoder's settings whose effect no probe of a few tokens would show."""
    refuse_settings(
        text, "add_cross_attention", "cross_attention_layers", "attn_temperature_tuning"
    )
    for kind in getattr(text, "layer_types", None) or ():
        if kind not in _PLAIN_LAYERS:
            raise LoadError(f"it has layers of the type {kind!r}")


def _build(kind: Any, config: HFConfig) -> Any:
    """The model with random or no weights. Only its decoder takes our attention."""
    config = deepcopy(config)
    text = config.get_text_config()
    if kind.config_class is type(text):  # The decoder of a larger model, saved by itself.
        config = text
    config._attn_implementation = {"": IMPLEMENTATION}
    text._attn_implementation = IMPLEMENTATION
    return kind._from_config(config, dtype=torch.float32).eval()
