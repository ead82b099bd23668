"""Reading config.json, and the settings in it that many families share."""

from typing import Any

import torch
from transformers import AutoConfig

from octavo import ops
from octavo.layers.rotary import RotarySpec
from octavo.weights.repository import LoadError, Repository

HFConfig = Any
"""A transformers config, with its family's defaults filled in."""

_ACTIVATIONS: dict[str, ops.Activation] = {
    "gelu": "gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


def read_config(repository: Repository) -> HFConfig:
    values = repository.read_json("config.json")
    if values is None:
        raise LoadError(
            f"found no config.json for {repository}. Name a folder that has one, or a model on the "
            f"Hugging Face Hub; the first use of a Hub model needs the network."
        )
    values = _merged(values, repository.options.hf_overrides or {})
    try:
        return AutoConfig.for_model(**values)
    except Exception as error:  # Each family validates in its own way.
        raise LoadError(
            f"transformers cannot read the config.json of {repository} (model_type "
            f"{values.get('model_type')!r}); it may be too old for it. It said: {error!s:.200}"
        ) from None


def resolve_dtype(config: HFConfig, asked: str) -> torch.dtype:
    if asked != "auto":
        return getattr(torch, asked)
    return torch.float16 if config.dtype == torch.float16 else torch.bfloat16


def activation_of(name: str) -> ops.Activation:
    if name not in _ACTIVATIONS:
        raise unsupported("the activation", name, ", ".join(_ACTIVATIONS))
    return _ACTIVATIONS[name]


def rotary_of(config: HFConfig, head_size: int) -> RotarySpec:
    parameters = config.rope_parameters
    if (kind := parameters.get("rope_type", "default")) != "default":
        raise unsupported("rope_type", kind, "default")
    return RotarySpec(head_size, float(parameters["rope_theta"]))


def unsupported(setting: str, value: object, supported: str) -> LoadError:
    return LoadError(f"{setting} {value!r} is not implemented. Octavo supports: {supported}.")


def _merged(values: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    merged = values | overrides
    for key in values.keys() & overrides.keys():
        if isinstance(values[key], dict) and isinstance(overrides[key], dict):
            merged[key] = _merged(values[key], overrides[key])
    return merged
