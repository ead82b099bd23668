"""Llama's design, as the starting point for the families that vary it."""

from typing import Any

from octavo.layers.norm import NormSpec
from octavo.models.architecture import Architecture
from octavo.models.config.hf import HFConfig, activation_of
from octavo.models.config.rope import rotary_of


def like_llama(config: HFConfig, max_length: int | None, **overrides: Any) -> Architecture:
    """An architecture with RMSNorm, rotary positions and a gated MLP, but for `overrides`."""
    if "rotary" not in overrides:
        overrides["rotary"] = rotary_of(config, max_length)
    if "activation" not in overrides:
        overrides["activation"] = activation_of(config.hidden_act)
    overrides.setdefault("norm", NormSpec(config.rms_norm_eps))
    return Architecture.of(config, max_length, gated=True, **overrides)
