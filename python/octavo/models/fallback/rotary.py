"""Rotary scalings that depend on length, which transformers would take from a step's longest."""

import re
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from octavo.layers.rotary import RotarySpec, StepRotary
from octavo.models.config.hf import HFConfig, rope_parameters_of
from octavo.models.config.rope import rotary_of
from octavo.weights.repository import LoadError


def wrap_rotaries(decoder: nn.Module, config: HFConfig, max_length: int | None) -> nn.ModuleList:
    """Take over the decoder's rotary modules whose frequencies follow a sequence's length."""
    wrappers = nn.ModuleList()
    module: Any
    for module in decoder.modules():
        if not re.search("dynamic|longrope", str(getattr(module, "rope_type", ""))):
            continue
        if rope_parameters_of(config) is not config.rope_parameters:
            raise LoadError("its rope_scaling depends on both length and layer type")
        module.rope_type = "default"
        if (spec := rotary_of(config, max_length, partial=True)).by_length:
            wrappers.append(_FallbackRotary(spec, module))
    return wrappers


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
