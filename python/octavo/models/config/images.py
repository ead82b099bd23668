"""Whether a model that has a vision tower runs it."""

from octavo.core.options import EngineOptions
from octavo.models.config.hf import HFConfig
from octavo.weights.repository import Repository
from octavo.weights.sharded import read_manifest

# A sharded checkpoint whose manifest does not say has no tower if it is of one of these types.
_SAVED_WITHOUT_TOWER = "gemma3", "qwen3_5", "qwen3_5_moe"


def why_text_only(config: HFConfig, options: EngineOptions) -> str | None:
    """Why the tower is left out, as an error for a prompt with images. None if it is loaded."""
    repository = Repository(options.model)
    if options.media.max_images == 0:
        return "limit_mm_per_prompt allows no images; raise it, or send only text"
    combined = repository.read_json("processor_config.json") or {}
    if not (combined.get("image_processor") or repository.has("preprocessor_config.json")):
        return f"{repository} has no preprocessor_config.json; save its processor too"
    if options.model.load_format == "sharded_state":
        text_only = read_manifest(repository).text_only
        if text_only or (text_only is None and config.model_type in _SAVED_WITHOUT_TOWER):
            return f"{repository} was saved without its vision tower; save it again with one"
    return None
