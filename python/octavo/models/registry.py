"""Finding the family that builds the architecture named in config.json."""

import re
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

from octavo.models.config.hf import HFConfig, unsupported
from octavo.models.config.plugins import entry_points
from octavo.models.model import Model
from octavo.weights.repository import LoadError

Family = Callable[[HFConfig, int | None], Model]
"""A function that builds a model from its config and `max_model_len`, with no weights yet."""

_FAMILY_FOLDER = Path(__file__).with_name("families")
_FALLBACK = "octavo.models.fallback.model:Fallback"
_CLASSIFIER = "ForSequenceClassification"
# transformers runs these types with the classes of another, whose family cannot read their tensors.
_OWN_TENSOR_NAMES = "param2moe", "sarvam_moe"

_registered: dict[str, Family | str] = {}


class ModelRegistry:
    """The known families. A registered one overrides an entry point's, and both override ours."""

    @staticmethod
    def register_model(architecture: str, family: Family | str) -> None:
        """Add a family: a function, or "module:name", which is imported when a model needs it."""
        if not (callable(family) or (isinstance(family, str) and ":" in family)):
            raise ValueError(f'family must be callable or "module:name", not {family!r}')
        _registered[architecture] = family

    @staticmethod
    def get_supported_archs() -> list[str]:
        return sorted(_built_in() | _plugins())


def find_family(config: HFConfig, names: list[str], implementation: str) -> Family:
    """The family of the first of the architectures `names` that has one, or else the fallback."""
    candidates = [*names, *(each for name in names for each in _with_heads(name))]
    built_in = {} if config.model_type in _OWN_TENSOR_NAMES else _built_in(candidates)
    families = {} if implementation == "transformers" else built_in | _plugins()
    family = next((families[name] for name in candidates if name in families), None)
    if family is None:
        if implementation == "octavo":
            supported = ", ".join(ModelRegistry.get_supported_archs())
            raise unsupported("the architecture", names[0], supported)
        family = _FALLBACK
    try:
        return resolve_name(family) if isinstance(family, str) else family
    except (ImportError, AttributeError, ValueError) as error:
        raise LoadError(f"cannot import {family}, the family of {names[0]}: {error}") from None


def is_built_in(family: Family) -> bool:
    """Whether a family is one of Octavo's own, which need no more of a config than its values."""
    return getattr(family, "__module__", "").startswith("octavo.models.families.")


def is_fallback(model: Model) -> bool:
    """Whether transformers' modules run a model. Asking does not import them."""
    return f"{type(model).__module__}:{type(model).__name__}" == _FALLBACK


def is_headless(name: str) -> bool:
    """Whether an architecture is that of a checkpoint saved without its head."""
    return name.endswith("Model") and not name.endswith("HeadModel")


def is_classifier(name: str) -> bool:
    """Whether an architecture gives a logit for each of its labels."""
    return name.endswith(_CLASSIFIER)


def is_registered(config: HFConfig) -> bool:
    """Whether the config's family came from `register_model`, so only this process knows it."""
    return any(name in _registered for name in config.architectures or ())


def _built_in(names: list[str] | None = None) -> dict[str, Family | str]:
    """Octavo's families by architecture: all, or those of the files that mention one of `names`.

    Searching the files costs far less than importing them, so a start pays only for its own family.
    """
    families: dict[str, Family | str] = {}
    for path in sorted(_FAMILY_FOLDER.glob("[a-z]*.py")):
        source = path.read_text("utf-8")
        if names is None or any(re.search(rf"\b{re.escape(name)}\b", source) for name in names):
            module = import_module(f"octavo.models.families.{path.stem}")
            families |= getattr(module, "ARCHITECTURES", {})
    return families


def _plugins() -> dict[str, Family | str]:
    """Other packages' families by architecture."""
    installed = {point.name: point.value for point in entry_points()}
    return {**installed, **_registered}


def _with_heads(name: str) -> list[str]:
    """The architectures that a checkpoint with no head, or with a classifier's, may belong to."""
    stem = name.removesuffix(_CLASSIFIER).removesuffix("Model").removesuffix("Text")
    heads = "ForCausalLM", "LMHeadModel", "ForMaskedLM"
    return [stem + head for head in heads] if is_headless(name) or is_classifier(name) else []
