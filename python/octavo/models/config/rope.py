"""A config's rotary settings: the frequencies that they give, and how far they reach."""

import math
from dataclasses import replace
from typing import Any

import torch

from octavo.layers.rotary import DynamicNtk, LongRope, RotarySpec
from octavo.models.config.hf import (
    FULL,
    HFConfig,
    head_size_of,
    rope_parameters_of,
    states_scaled_length,
    unsupported,
)
from octavo.models.config.recorded import derive
from octavo.weights.repository import LoadError

_SCALINGS = "default", "linear", "dynamic", "yarn", "llama3", "longrope", "proportional"


def resolve_length(config: HFConfig, asked: int | None, unused: int = 0) -> int:
    """The `max_model_len` to use: the one asked for, or else all the model's positions.

    `unused` counts the positions that no token can have, such as RoBERTa's first two.
    """
    reach = _reach(config) - unused
    if asked is not None and asked > reach:
        stretch = ", or stretch them with rope_scaling" if rope_parameters_of(config) else ""
        raise LoadError(
            f"max_model_len={asked} is beyond the {reach} positions that the model has; "
            f"lower it, leave it out{stretch}"
        )
    return asked or reach


def rotary_of(
    config: HFConfig, max_length: int | None, layer_type: str = FULL, *, partial: bool = False
) -> RotarySpec:
    """A layer type's rotary embedding. `partial`: the family can rotate only part of a head."""
    parameters = _checked(rope_parameters_of(config, layer_type))
    kind, fraction = parameters["rope_type"], parameters.get("partial_rotary_factor", 1.0)
    if fraction != 1 and not partial and kind != "proportional":
        raise unsupported("partial_rotary_factor", fraction, f"1.0, for {config.model_type}")
    if kind == "default":
        size = int(head_size_of(config) * fraction)
        exponents = torch.arange(0, size, 2, dtype=torch.float32) / size
        return RotarySpec(tuple((1 / parameters["rope_theta"] ** exponents).tolist()))
    longest = resolve_length(config, max_length)
    frequencies, amplitude = _scaled(config, layer_type, length=1)
    by_length: LongRope | DynamicNtk | None = None
    if kind == "dynamic" and longest > config.max_position_embeddings:
        by_length = DynamicNtk(config.max_position_embeddings, parameters["factor"])
    elif kind == "longrope" and longest > parameters["original_max_position_embeddings"]:
        long, _ = _scaled(config, layer_type, longest)
        by_length = LongRope(parameters["original_max_position_embeddings"], long)
    return RotarySpec(frequencies, amplitude, by_length)


def in_sections(rotary: RotarySpec, config: HFConfig, usual: tuple[int, ...]) -> RotarySpec:
    """Multimodal positions, in which a run of the frequencies follows each axis."""
    sections, pairs = _sections(rotary, config, usual), len(rotary.frequencies)
    if sum(sections) != pairs:
        raise unsupported("mrope_section", sections, f"three numbers whose sum is {pairs}")
    return replace(rotary, axes=tuple(axis for axis in range(3) for _ in range(sections[axis])))


def interleaved(rotary: RotarySpec, config: HFConfig, usual: tuple[int, ...]) -> RotarySpec:
    """Multimodal positions, in which the frequencies take the axes in turn, and the rest time."""
    sections, pairs = _sections(rotary, config, usual), range(len(rotary.frequencies))
    return replace(rotary, axes=tuple(i % 3 if i // 3 < sections[i % 3] else 0 for i in pairs))


def _sections(rotary: RotarySpec, config: HFConfig, usual: tuple[int, ...]) -> list[int]:
    parameters = rope_parameters_of(config)
    if rotary.by_length:
        raise unsupported("rope_type", parameters["rope_type"], "yarn, for a model with images")
    sections = list(parameters.get("mrope_section") or usual)
    if len(sections) != 3:
        raise unsupported("mrope_section", sections, "three numbers")
    return sections


def _scaled(config: HFConfig, layer_type: str, length: int) -> tuple[tuple[float, ...], float]:
    """transformers' frequencies and amplitude for a forward pass over `length` tokens."""
    # torch's powers differ in their last bit between instruction sets.
    question = f"rope({layer_type}, {length}, {torch.backends.cpu.get_cpu_capability()})"
    return derive(config, question, lambda config: _with_transformers(config, layer_type, length))


def _with_transformers(
    config: HFConfig, layer_type: str, length: int
) -> tuple[tuple[float, ...], float]:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    parameters = rope_parameters_of(config, layer_type)
    kind = parameters["rope_type"]
    nested = layer_type if layer_type in config.rope_parameters else None
    try:
        frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](
            config, seq_len=length, layer_type=nested
        )
    except (ArithmeticError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise LoadError(f"rope_scaling {parameters} is not valid for {kind}: {error!r}") from None
    return tuple(frequencies.tolist()), float(amplitude)


def _reach(config: HFConfig) -> int:
    """How many positions the model has, once its rotary scaling is applied."""
    stated = getattr(config, "max_position_embeddings", None)
    if not stated or stated < 0:
        raise LoadError(
            "config.json states no positive max_position_embeddings; give it in hf_overrides"
        )
    if not (parameters := rope_parameters_of(config)):
        return stated
    kind, factor = _checked(parameters)["rope_type"], parameters.get("factor") or 1
    original = parameters.get("original_max_position_embeddings", stated)
    if kind == "dynamic" or (kind == "linear" and not states_scaled_length(config)):
        return int(stated * factor)
    # Llama 3.2 has a factor of 32 and states 16 times its original length: believe the latter.
    if kind == "yarn" or (kind in ("llama3", "longrope") and stated <= original):
        return max(int(original * factor), stated)
    return stated


def _checked(parameters: dict[str, Any]) -> dict[str, Any]:
    """Refuse rotary settings that cannot be run, of which transformers only warns.

    `mrope_section` changes nothing for text, whose positions are the same on each of its axes.
    """
    if parameters.get("rope_type") not in _SCALINGS:
        raise unsupported("rope_type", parameters.get("rope_type"), ", ".join(_SCALINGS))
    for name in "short_mscale", "long_mscale":
        if name in parameters:
            raise unsupported(name, parameters[name], "rope_scaling without it")
    for name in "rope_theta", "factor":
        value = parameters.get(name)
        if value is not None and not (isinstance(value, int | float) and 1 <= value < math.inf):
            raise LoadError(f"{name}={value!r} of the rotary settings must be a number, 1 or more")
    return parameters
