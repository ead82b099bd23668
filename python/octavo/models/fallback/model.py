"""The fallback for any other decoder: transformers' modules with our linear layers and attention.

A step's tokens go through the model as one row. That is right only if tokens meet nowhere but in
attention, and positions come from `position_ids`; loading checks both.
"""

import inspect
import re
from collections.abc import Iterator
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
from octavo.models.fallback.interception import output_of
from octavo.models.fallback.layers import RemainingTensors, Swap
from octavo.models.fallback.rotary import wrap_rotaries
from octavo.models.model import Model
from octavo.weights.checkpoint import Checkpoint, Files
from octavo.weights.loader import Loader
from octavo.weights.repository import LoadError, Repository

_PLAIN_LAYERS = FULL, SLIDING, "chunked_attention", "attention"


class Fallback(Model):
    """A decoder as transformers defines it, run eagerly over our paged KV cache."""

    recordable = False

    def __init__(self, config: HFConfig, max_length: int | None) -> None:
        super().__init__()
        self._name = (config.architectures or [config.model_type])[0]
        with self._refusing():
            kind = _class_of(config, self._name)
            self._build = partial(_build, kind, config)
            text = config.get_text_config()
            _check_settings(text)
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

    def forward(self, batch: Batch) -> Tensor:
        layers: Iterator[Any] = iter(self.paged)

        def attend(query: Tensor, key: Tensor, value: Tensor, **_: Any) -> Tensor:
            return next(layers).attend(query, key, value, batch)

        return self._run(batch.token_ids, batch.positions, attend)[0][0]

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
        self.ignored_tensors = re.compile(
            "|".join([*self._ignored, rf"^{re.escape(self._head)}\."])
        )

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

        def differ(one: Any, other: Any, order: Tensor) -> bool:
            one, other = one[0][0].float(), other[0][0].float()
            return bool((one - other[order]).norm() > 0.01 * one.norm())

        ids = torch.arange(min(4, self.max_length, self.vocab_size), device=device)
        back = ids.flip(0)
        with self._refusing():
            if differ(self._run(ids, ids, unmixed), self._run(back, back, unmixed), back):
                raise LoadError("it mixes tokens outside attention, or ignores position_ids")
            if differ(self._run(ids, ids, causal), self._run(ids, None, causal), ids):
                raise LoadError("it numbers its positions in a way of its own")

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
        self._ignored = [r"\.inv_freq$", r"\.position_ids$"]
        for module in self.hf.modules():
            self._ignored += getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ()
        if swap.tied:
            self.tied = f"{swap.table}.weight", f"{swap.head}.weight"
            self._ignored.append(rf"^{re.escape(swap.head)}\.weight$")
        self.ignored_tensors = re.compile("|".join(self._ignored))

    @contextmanager
    def _refusing(self) -> Iterator[None]:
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
            elif "pixel_values" in str(error):
                reason = "it cannot run on text alone"
            raise LoadError(
                f"the architecture {self._name} cannot run through the transformers fallback: "
                f"{reason.rstrip('.')}. docs/reference/models.md lists Octavo's families."
            ) from None


def _class_of(config: HFConfig, name: str) -> Any:
    """transformers' class for a checkpoint of the architecture `name`, with its usual head."""
    if config.is_encoder_decoder:
        raise LoadError("it has an encoder, to which its decoder attends")
    mappings = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING
    classes = [mapping[type(config)] for mapping in mappings if type(config) in mapping]
    if not classes or config.model_type.endswith("_assistant"):  # Those only draft for another.
        raise LoadError("it is not a decoder of text")
    if getattr(config, "auto_map", None) and not hasattr(transformers, name):
        raise LoadError("it is defined by code in its checkpoint, which is never run")
    named = [each for each in classes if each.__name__ == name]
    if not (named or name.endswith(("ForCausalLM", "Model", config.model_type))):
        raise LoadError("it has another head than that of a language model")
    return (named or classes)[0]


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
