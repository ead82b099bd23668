"""The fallback for any other decoder: transformers' modules with our linear layers and attention.

A step's tokens go through the model as one row. That is right only if tokens meet nowhere but in
attention, and positions come from `position_ids`; loading checks both.
"""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils._pytree import tree_map
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AttentionInterface, AutoModelForCausalLM
from transformers.initialization import no_init_weights

from octavo.layers.attention import PagedAttention
from octavo.layers.base import Batch
from octavo.layers.rotary import RotarySpec, StepRotary
from octavo.models.config.hf import HFConfig, refuse_settings, rope_parameters_of, windows_of
from octavo.models.config.rope import resolve_length, rotary_of
from octavo.models.fallback.layers import RemainingTensors, respellings, swap_layers
from octavo.models.model import Model
from octavo.weights.loader import Loader
from octavo.weights.repository import LoadError

Attend = Callable[..., Tensor]
"""Attention, given `[tokens, heads, head_size]` queries, keys and values, and keywords."""

# A context variable, as not every family hands its keywords down to attention.
_attend: ContextVar[Attend] = ContextVar("attend")
_NO_INTERFACE = "it does not use transformers' attention interface"
_HARMLESS = {"dropout", "output_attentions", "output_router_logits", "position_ids", "use_cache"}


def _attention(module: Any, q: Tensor, k: Tensor, v: Tensor, *mask: Any, **options: Any) -> Any:
    query, key, value = (each[0].transpose(0, 1).contiguous() for each in (q, k, v))
    options = {"attention_mask": mask[0]} | options if mask else options
    return _attend.get()(query, key, value, module=module, **options)[None], None


AttentionInterface.register("octavo", _attention)


class _FallbackRotary(StepRotary):
    """A wrapper that calls a family's rotary module for each run of tokens of equal frequencies."""

    def __init__(self, spec: RotarySpec, module: Any) -> None:
        super().__init__(spec)
        self._frequencies: Tensor | None = None
        self._forward, module.forward = module.forward, partial(self._run, module)

    def write(self, positions: Tensor, frequencies: Tensor) -> None:
        self._frequencies = frequencies

    def _run(self, module: Any, x: Tensor, position_ids: Tensor) -> Any:
        if self._frequencies is None:  # The passes that probe the model.
            return self._forward(x, position_ids)
        distinct, counts = self._frequencies.unique_consecutive(dim=0, return_counts=True)
        runs = []
        for frequencies, ids in zip(distinct, position_ids.split(counts.tolist(), 1), strict=True):
            module.inv_freq = frequencies
            runs.append(self._forward(x, ids))
        return tree_map(lambda *parts: torch.cat(parts, dim=1), *runs)


class Fallback(Model):
    """A decoder as transformers defines it, run eagerly over our paged KV cache."""

    recordable = False

    def __init__(self, config: HFConfig, max_length: int | None) -> None:
        super().__init__()
        self._name = (config.architectures or [config.model_type])[0]
        with self._refusing():
            family = self._family_of(config)
            self._windows = windows_of(config)
            self.vocab_size = config.vocab_size
            with no_init_weights():  # The weights' memory is never touched, so never taken.
                self.hf = AutoModelForCausalLM.from_config(
                    deepcopy(config), attn_implementation="octavo", dtype=torch.float32
                ).eval()
            if any(isinstance(m, nn.Conv1d) for m in self.hf.modules()):
                raise LoadError("it keeps a recurrent state, which the KV cache cannot hold")
            if "create_sliding_window_causal_mask" not in family:
                self._windows = [0]  # The family has none, whatever its config was left with.
            self.max_length = resolve_length(config, max_length)
            self.base_prefix = f"{self.hf.base_model_prefix}."
            self._wrap_rotaries(config, max_length)
            self.respelled = respellings(self.hf)
            self._swap_layers(getattr(config, "tie_word_embeddings", False))
            self.remaining = RemainingTensors(self.hf)

            # One pass shows what each attention layer asks for, and what the head is handed.
            self.paged = nn.ModuleList()
            self._output = self._run(torch.zeros(2), torch.arange(2), self._discover)
            if not self.paged:
                raise LoadError(_NO_INTERFACE)
            if len({(layer.kv_heads, layer.head_size) for layer in self.paged}) > 1:
                raise LoadError("its layers differ in the shape of their keys")
            self.hidden_size = self._output[0].shape[-1]
            self.logits(self._output[0][0])

    def forward(self, batch: Batch) -> Tensor:
        layers: Iterator[Any] = iter(self.paged)

        def attend(query: Tensor, key: Tensor, value: Tensor, **_: Any) -> Tensor:
            return next(layers).attend(query, key, value, batch)

        return self._run(batch.token_ids, batch.positions, attend)[0][0]

    def logits(self, hidden: Tensor) -> Tensor:
        """Run the family's own head, scales and caps included, with its decoder bypassed."""
        decoder = self.hf.base_model.get_decoder()
        decoder.forward = lambda *_, **__: replace(self._output, last_hidden_state=hidden[None])
        try:
            ids = torch.zeros(1, len(hidden), dtype=torch.long, device=hidden.device)
            return self.hf(input_ids=ids, use_cache=False).logits[0].float()
        finally:
            del decoder.forward

    def drop_head(self) -> None:
        self.hf.set_output_embeddings(None)
        self.ignored_tensors = re.compile(
            "|".join([*self._ignored, rf"^{re.escape(self._head)}\."])
        )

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
        """Check that, with attention taken out, reversing the tokens only reverses the outputs."""

        def unmixed(query: Tensor, key: Tensor, value: Tensor, **_: Any) -> Tensor:
            return query + (key + value).repeat_interleave(query.shape[1] // key.shape[1], dim=1)

        positions = torch.arange(min(4, self.max_length, self.vocab_size), device=device)
        with self._refusing():
            one, other = (
                self._run(p, p, unmixed)[0][0].float() for p in (positions, positions.flip(0))
            )
            if (one - other.flip(0)).norm() > 0.01 * one.norm():
                raise LoadError("it mixes tokens outside attention, or ignores position_ids")

    def _family_of(self, config: HFConfig) -> dict[str, Any]:
        """The globals of the family's source file. Raises if the config rules the family out."""
        refuse_settings(config, "is_encoder_decoder", "add_cross_attention")
        if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            raise LoadError("it is not a decoder")
        if getattr(config, "auto_map", None) and not hasattr(transformers, self._name):
            raise LoadError("it is defined by code in its checkpoint, which is never run")
        if config.get_text_config() is not config:
            raise LoadError("its decoder is one part of a model that also takes images or sound")
        family = vars(inspect.getmodule(MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]))
        if "ALL_ATTENTION_FUNCTIONS" not in family:
            raise LoadError(_NO_INTERFACE)
        return family

    def _run(self, ids: Tensor, positions: Tensor, attend: Attend) -> Any:
        token = _attend.set(attend)
        try:
            with torch.no_grad():
                return self.hf.base_model.get_decoder()(
                    input_ids=ids[None].long(), position_ids=positions[None].long(), use_cache=False
                )
        finally:
            _attend.reset(token)

    def _discover(
        self, query: Tensor, key: Tensor, value: Tensor, module: Any, **options: Any
    ) -> Tensor:
        """Stand in for one call of attention, and make the paged layer that it asks for."""
        _, heads, size = query.shape
        if value.shape != key.shape:
            raise LoadError("its values differ in size from its keys")
        if not options.pop("is_causal", getattr(module, "is_causal", True)):
            raise LoadError("its attention is not causal")
        # Some families leave the window to a mask, and do not pass it.
        listed = self._windows[len(self.paged) % len(self._windows)]
        window = options.pop("sliding_window", listed) or 0
        self.paged.append(
            PagedAttention(
                heads,
                key.shape[1],
                size,
                scale=float(options.pop("scaling", None) or size**-0.5),
                window=window if window < self.max_length else 0,
                soft_cap=options.pop("softcap", None) or 0.0,
                name=next(name for name, each in self.hf.named_modules() if each is module),
            )
        )
        for name, given in options.items():
            if given is not None and given is not False and name not in _HARMLESS:
                raise LoadError(f"its attention takes {name}, which is not implemented")
        return query

    def _swap_layers(self, tied: bool) -> None:
        table, self._head = swap_layers(self.hf, tied)
        # What transformers drops: old masks, and layers that only predict further tokens.
        self._ignored = [r"\.inv_freq$"]
        for module in self.hf.modules():
            self._ignored += getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ()
        if tied:
            self.tied = f"{table}.weight", f"{self._head}.weight"
            self._ignored.append(rf"^{re.escape(self._head)}\.weight$")
        self.ignored_tensors = re.compile("|".join(self._ignored))

    def _wrap_rotaries(self, config: HFConfig, max_length: int | None) -> None:
        """Take over rope scalings that depend on length, or they would follow a step's longest."""
        self.rotaries = nn.ModuleList()
        for module in self.hf.modules():
            if not re.search("dynamic|longrope", str(getattr(module, "rope_type", ""))):
                continue
            if rope_parameters_of(config) is not config.rope_parameters:
                raise LoadError("its rope_scaling depends on both length and layer type")
            module.rope_type = "default"
            if (spec := rotary_of(config, max_length, partial=True)).by_length:
                self.rotaries.append(_FallbackRotary(spec, module))

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each family fails in its own way.
            reason = (
                error if isinstance(error, LoadError) else f"transformers raised {error!r:.300}"
            )
            raise LoadError(
                f"the architecture {self._name} cannot run through the transformers fallback: "
                f"{str(reason).rstrip('.')}. docs/reference/models.md lists Octavo's families."
            ) from None
