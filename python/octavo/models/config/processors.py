"""The settings of a checkpoint's image or audio processor, and the processor that they give."""

from copy import deepcopy
from typing import Any

from octavo.weights.repository import LoadError, Repository


def processor_settings(repository: Repository, part: str) -> dict[str, Any]:
    """One `part` of processor_config.json, or else all of the older preprocessor_config.json."""
    combined = repository.read_json("processor_config.json") or {}
    values = combined.get(part) or repository.read_json("preprocessor_config.json")
    if not values:
        raise LoadError(f"{repository} has no preprocessor_config.json; save its processor too")
    return values


def image_processor_of(values: dict[str, Any], overrides: dict[str, Any]) -> Any:
    """transformers' image processor for Pillow, from a checkpoint's settings and the user's."""
    import transformers

    from octavo.models.config.pillow_processors import in_transformers_terms, stand_in

    values = in_transformers_terms(values)
    name = str(values.get("image_processor_type")).removesuffix("Fast").removesuffix("Pil") + "Pil"
    name = name.replace("Qwen2_5_VL", "Qwen2VL")  # A name that early fine-tunes were saved with.
    if (kind := getattr(transformers, name, None) or stand_in(name)) is None:
        raise LoadError(f"transformers has no {name}, which the model needs; upgrade it")
    known = {*dir(kind), *kind.valid_kwargs.__annotations__}
    if unknown := [key for key in overrides if key not in known]:
        raise LoadError(f"{name} has no setting {unknown[0]}; take it out of mm_processor_kwargs")
    if "size" in overrides:  # Qwen's older names for its bounds would win over it.
        values = {key: values[key] for key in values.keys() - {"min_pixels", "max_pixels"}}
    try:
        return kind.from_dict(deepcopy(values | overrides))  # Some change what they are given.
    except (TypeError, ValueError) as error:
        raise LoadError(f"{name} refuses its settings: {error}") from None
