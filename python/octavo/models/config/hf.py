"""Reading config.json, and the settings in it that many families share."""

import inspect
from collections.abc import Mapping
from copy import deepcopy
from functools import partial
from typing import Any

import torch

from octavo import ops
from octavo.core.system.imports import importing
from octavo.core.validation import did_you_mean
from octavo.models.config.derived import derived_entry, is_stock, may_be_customised
from octavo.models.config.plugins import entry_points
from octavo.models.config.recorded import Answers, Record, derive, of_layer_type
from octavo.weights.repository import LoadError, Repository

HFConfig = Any
"""A transformers config, with its family's defaults filled in, or a `RecordedConfig` of one."""

FULL, SLIDING = "full_attention", "sliding_attention"
"""The values of `layer_types` that Octavo implements."""

_KEPT_CONFIGS = 256
_ROPE_KEYS = "rope_parameters", "rope_scaling", "rope_theta"
# The rotary settings that hold whatever the scaling is.
_BESIDE_SCALING = {"rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved"}
# Octavo or transformers reads these from a config whose class does not declare them.
_UNDECLARED = {
    *("auto_map", "compression_config", "quantization_config", "is_causal", "head_dim"),
    *("num_key_value_heads", "layer_types", "sliding_window", "sliding_window_pattern", "mlp_bias"),
    *("max_position_embeddings", "original_max_position_embeddings", "partial_rotary_factor"),
    *("classifier_from_token", "is_original_qwen3_reranker", "method"),
    *("sbert_ce_default_activation_function", "sentence_transformers"),
}
# Types that are published with code of their own, and are one of transformers' under another name.
_ALIASES = {"kimi_k2": "deepseek_v3"}
_EXACT_ARCHITECTURES = [
    f"{family}ForSequenceClassification" for family in ("Bert", "Roberta", "XLMRoberta")
]

_ACTIVATIONS: dict[str, ops.Activation] = {
    "gelu": "gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
    "silu": "silu",
    "swish": "silu",
}


def read_config(repository: Repository) -> HFConfig:
    """A model's config.json as transformers reads it, with the options' overrides applied."""
    values = repository.read_json("config.json")
    if values is None and repository.has("adapter_config.json"):
        raise LoadError(
            f"{repository} is an adapter; load its base model with enable_lora, and name the "
            f"adapter in a LoRARequest or in --lora-modules"
        )
    if values is None:
        raise LoadError(
            f"found no config.json for {repository}. Name a folder that has one, or a model on the "
            f"Hugging Face Hub."
        )
    if "speculators_config" in values:
        raise LoadError(
            f"{repository} is a draft head; load the model that it was trained for, which its "
            f'config.json calls the verifier, with speculative_config={{"model": "{repository}"}}'
        )
    return config_of(repository, values)


def config_of(repository: Repository, values: dict[str, Any]) -> HFConfig:
    """Like `read_config`, with `values` in place of the file's."""
    options = repository.options
    inputs = deepcopy((values, options.hf_overrides or {}, options.rope_scaling))
    load = partial(_with_transformers, str(repository), *inputs)
    entry = derived_entry("configs", repr(inputs), Answers, _KEPT_CONFIGS)
    if entry is None:
        return load()
    record = Record(entry, load)
    if record.answers and not may_be_customised():  # So transformers has accepted these inputs.
        return record.part(())
    config = record.config
    parts = [getattr(config, name, None) for name in config.sub_configs]
    has_plugin = not entry_points().names.isdisjoint(config.architectures or ())
    if has_plugin or not all(is_stock(each) for each in (config, *parts) if each is not None):
        return config
    # A tokenizer's loader asks nothing, and only a record with an answer is kept.
    record.answer((), "model_type", lambda part: part.model_type)
    return record.part(())


def resolve_dtype(config: HFConfig, asked: str) -> torch.dtype:
    """The weights' dtype. "auto" is float16 for a model saved in it, and otherwise bfloat16.

    An encoder that classifies stays in float32. It is small, and 16 bits move its logits by 0.01.
    """
    if asked != "auto":
        return getattr(torch, asked)
    names = config.architectures or [""]
    if names[0] in _EXACT_ARCHITECTURES and config.dtype in (None, torch.float32):
        return torch.float32
    return torch.float16 if config.dtype == torch.float16 else torch.bfloat16


def activation_of(name: str) -> ops.Activation:
    """The kernels' name for the activation that a config names."""
    if name not in _ACTIVATIONS:
        raise unsupported("the activation", name, ", ".join(_ACTIVATIONS))
    return _ACTIVATIONS[name]


def head_size_of(config: HFConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def rope_parameters_of(config: HFConfig, layer_type: str = FULL) -> dict[str, Any]:
    """The rotary settings of one layer type. Empty if the model has no rotary positions."""
    parameters = getattr(config, "rope_parameters", None) or {}
    # DeepSeek-V4 has no full attention. Its layers that see the whole sequence are "compress".
    return parameters.get(layer_type, parameters.get("compress", parameters)) or {}


def states_scaled_length(config: HFConfig) -> bool:
    """Whether `max_position_embeddings` already includes the factor of a linear rotary scaling.

    That is so in configs that have rotary settings for each layer type.
    """
    return FULL in config.rope_parameters


def windows_of(config: HFConfig) -> list[int]:
    """Each layer's sliding window, or 0. Without `layer_types`, all layers are alike."""
    window = getattr(config, "sliding_window", None) or 0
    if window < 0:
        raise unsupported("sliding_window", window, "a positive number, or null")
    kinds = getattr(config, "layer_types", None) or [SLIDING] * config.num_hidden_layers
    for kind in kinds:
        if kind not in (FULL, SLIDING):
            raise unsupported("layer_types", kind, f"{FULL}, {SLIDING}")
    return [window if kind == SLIDING else 0 for kind in kinds]


def layer_type_configs(config: HFConfig, varying: tuple[str, ...]) -> dict[str, HFConfig]:
    """The config of each type of layer. Only `varying` settings may differ, and only by type."""

    def by_layer(config: HFConfig) -> dict[str, list[Any]]:
        layers = list(config.per_layer_config)
        names = sorted(config.per_layer_attributes or ())
        names += ["skip"] * any(getattr(layer, "skip", None) for layer in layers)
        return {name: [getattr(layer, name) for layer in layers] for name in names}

    kinds = config.layer_types
    for name, values in derive(config, "settings by layer", by_layer).items():
        if name not in varying or len(set(zip(kinds, values, strict=True))) > len(set(kinds)):
            supported = f"{' and '.join(varying)}, the same for all layers of a type"
            raise unsupported("per_layer_config with", name, supported)
    return {kind: of_layer_type(config, kind) for kind in kinds}


def refuse_settings(config: HFConfig, *names: str) -> None:
    """Raise if the config turns on one of these, which would change the mathematics."""
    for name in names:
        if value := getattr(config, name, None):
            raise unsupported(name, value, f"{config.model_type} models without it")


def require_settings(config: HFConfig, only: Mapping[str, object]) -> None:
    """Raise if the config states one of these with another value than the one implemented."""
    for name, implemented in only.items():
        if (value := getattr(config, name, implemented)) != implemented:
            raise unsupported(name, value, f"{implemented}, for this model")


def unsupported(setting: str, value: object, supported: str) -> LoadError:
    """The error for a setting whose value Octavo does not implement."""
    return LoadError(f"{setting} {value!r} is not implemented. Octavo supports: {supported}.")


def _with_transformers(
    model: str, values: dict[str, Any], given: dict[str, Any], rope_scaling: dict[str, Any] | None
) -> HFConfig:
    overrides = dict(given)
    rope = {key: overrides.pop(key) for key in _ROPE_KEYS if key in overrides}
    if rope_scaling is not None:
        rope["rope_scaling"] = rope_scaling
    with importing():  # A family's config class is imported when it is first used.
        from transformers import CONFIG_MAPPING, AutoConfig

        try:
            merged = _merged(values, overrides)
            if (kind := merged.get("model_type")) in _ALIASES and kind not in CONFIG_MAPPING:
                merged["model_type"] = _ALIASES[kind]
            merged["architectures"] = _architectures(merged)
            for point in entry_points():
                if point.name in (merged["architectures"] or ()):
                    point.load()  # Its module may register a config class.
            config = AutoConfig.for_model(**merged)
            _check_overrides(config, values, overrides)
            if rope:
                _override_rope(config.get_text_config(), rope)
            return config
        except LoadError:
            raise
        except Exception as error:  # Each family validates in its own way.
            kind = values.get("model_type")
            unknown = f"model_type {kind!r} is unknown; upgrade it"
            cause = error if kind in CONFIG_MAPPING else unknown
            raise LoadError(f"transformers refuses the config.json of {model}: {cause}") from None


def _architectures(values: dict[str, Any]) -> list[str] | None:
    """The architectures named, less the prefix that FSDP adds, or else the model type's usual."""
    if named := values.get("architectures"):
        return [name.removeprefix("FSDP") for name in named]
    from transformers.models.auto import modeling_auto  # This import is slow.

    for task in "IMAGE_TEXT_TO_TEXT", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM":
        names = getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES")
        if name := names.get(values.get("model_type")):
            return [name]
    return None


def _check_overrides(config: HFConfig, stored: dict[str, Any], overrides: dict[str, Any]) -> None:
    """Refuse unknown keys, which transformers would keep as attributes that nothing reads."""
    from transformers import PreTrainedConfig

    kind = type(config)
    known = {*stored, *dir(kind), *inspect.signature(kind).parameters, *_UNDECLARED}
    for key, value in overrides.items():
        if key in vars(config) and key not in known:
            parts = " or ".join(sorted(kind.sub_configs))
            inside = f", or move it into {parts}" if parts else ""
            cure = did_you_mean(key, known) or f"leave it out{inside}"
            raise LoadError(f"hf_overrides: a {config.model_type} config has no {key}; {cure}")
        if isinstance(value, dict) and isinstance(part := vars(config).get(key), PreTrainedConfig):
            _check_overrides(part, stored.get(key) or {}, value)


def _override_rope(config: HFConfig, overrides: dict[str, Any]) -> None:
    """Change rotary settings after transformers has converted the file's to its own form.

    Merged into the file instead, a `rope_scaling` would drop the theta in `rope_parameters`.
    """
    if not rope_parameters_of(config):
        raise LoadError(f"{config.model_type} has no rotary positions; drop {', '.join(overrides)}")
    stretch = _linear_factor(config)
    for key, change in overrides.items():
        if key == "rope_theta":
            change = {key: change}
        change = change or {"rope_type": "default"}
        by_layer_type = change if change.keys() & {FULL, SLIDING} else {FULL: change}
        for layer_type, new in by_layer_type.items():
            parameters = rope_parameters_of(config, layer_type)
            kind = new.get("rope_type", new.get("type", parameters["rope_type"]))
            if kind == "default" and "factor" in new:
                raise LoadError(f'{key} has a factor, so it needs a "rope_type", such as "yarn"')
            if kind != parameters["rope_type"]:
                for stale in parameters.keys() - _BESIDE_SCALING:
                    del parameters[stale]
            parameters.update(new, rope_type=kind)
    if states_scaled_length(config):
        length = config.max_position_embeddings / stretch * _linear_factor(config)
        config.max_position_embeddings = int(length)
    config.standardize_rope_params()
    config.validate_rope()


def _linear_factor(config: HFConfig) -> float:
    parameters = rope_parameters_of(config)
    return (parameters["rope_type"] == "linear" and parameters.get("factor")) or 1


def _merged(values: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    merged = values | overrides
    for key in values.keys() & overrides.keys():
        if isinstance(values[key], dict) and isinstance(overrides[key], dict):
            merged[key] = _merged(values[key], overrides[key])
    return merged
