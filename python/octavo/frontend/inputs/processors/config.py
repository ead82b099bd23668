"""Where transformers keeps the settings of an image or audio processor."""

from typing import Any

from octavo.weights.repository import LoadError, Repository


def processor_settings(repository: Repository, part: str) -> dict[str, Any]:
    """One `part` of processor_config.json, or else all of the older preprocessor_config.json."""
    combined = repository.read_json("processor_config.json") or {}
    values = combined.get(part) or repository.read_json("preprocessor_config.json")
    if not values:
        raise LoadError(f"{repository} has no preprocessor_config.json; save its processor too")
    return values
