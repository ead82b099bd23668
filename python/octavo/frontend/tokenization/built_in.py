"""Chat templates for the models whose makers publish their format as a program instead."""

from pathlib import Path

from octavo.core.options import ModelOptions
from octavo.frontend.tokenization.loading import known_config
from octavo.weights.repository import Repository

_FOLDER = Path(__file__).with_name("templates")
_FAMILIES = "deepseek_v32", "deepseek_v4"


def built_in_template(model: ModelOptions, mode: str, has_own: bool) -> str | None:
    """The template that `tokenizer_mode` names, or with `auto` that of a model which has none."""
    family: str | None = mode
    if mode == "auto" and not has_own:
        config = known_config(Repository(model))
        family = None if config is None else config.model_type
    return (_FOLDER / f"{family}.jinja").read_text("utf-8") if family in _FAMILIES else None
