"""From the architecture that config.json names to the function that builds it."""

from collections.abc import Callable
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name

from octavo.core.options import ModelOptions
from octavo.models.config.hf import ENTRY_POINTS, HFConfig, unsupported
from octavo.models.config.pooling import Pooling
from octavo.models.config.sentence_transformers import read_pooling
from octavo.models.model import Model
from octavo.weights.formats import find_quantization
from octavo.weights.repository import LoadError, Repository

Family = Callable[[HFConfig, int | None], Model]
"""Builds a model from its config and `max_model_len`, with no weights yet."""

_FAMILY_FOLDER = Path(__file__).with_name("families")
_FALLBACK = "octavo.models.fallback.model:Fallback"
_registered: dict[str, Family | str] = {}


class ModelRegistry:
    """Octavo's families, overridden by those of entry points, overridden by registered ones."""

    @staticmethod
    def register_model(architecture: str, family: Family | str) -> None:
        """`family` may be given as "module:name", which is imported when a model needs it."""
        if not (callable(family) or (isinstance(family, str) and ":" in family)):
            raise ValueError(f'family must be callable or "module:name", not {family!r}')
        _registered[architecture] = family

    @staticmethod
    def get_supported_archs() -> list[str]:
        return sorted(_built_in() | _plugins())


def build_model(config: HFConfig, options: ModelOptions) -> Model:
    """The model that `config` describes, with no weights yet."""
    model = _for_task(config, options)
    model.quantization = find_quantization(config, Repository(options))
    return model


def is_registered(config: HFConfig) -> bool:
    """Whether its family is one that only this process knows."""
    return any(name in _registered for name in config.architectures or ())


def _for_task(config: HFConfig, options: ModelOptions) -> Model:
    """With its head if it is to generate, and with a pooling instead if it is to embed."""
    kind = config.model_type
    names = config.architectures or [kind]
    family = _choose(config, names, options.model_impl)
    try:
        model = family(config, options.max_model_len)
    except AttributeError as error:
        if error.obj is not config:
            raise
        raise LoadError(
            f"{names[0]} needs the setting {error.name}, which a {kind} config lacks; make the "
            f"architectures and the model_type of config.json agree"
        ) from None
    pooling = None if options.runner == "generate" else read_pooling(Repository(options))
    headless = _is_headless(names[0]) and not model.max_source_length
    embeds = pooling or not model.causal or headless
    if options.runner == "generate" or (options.runner == "auto" and not embeds):
        if not model.causal:
            raise LoadError(f'{names[0]} attends both ways and cannot generate; use runner="auto"')
        return model

    pooling = pooling or Pooling(modes=("lasttoken" if model.causal else "cls",))
    if not options.max_model_len and 0 < (pooling.max_length or 0) < model.max_length:
        model = family(config, pooling.max_length)
    model.use_pooling(pooling)
    return model


def _built_in(names: list[str] | None = None) -> dict[str, Family | str]:
    """Octavo's families by architecture: all, or those of the files that mention one of `names`.

    Searching the files costs far less than importing them, so a start pays only for its own family.
    """
    families: dict[str, Family | str] = {}
    for path in sorted(_FAMILY_FOLDER.glob("[a-z]*.py")):
        source = path.read_text("utf-8")
        if names is None or any(f'"{name}"' in source for name in names):
            families |= import_module(f"octavo.models.families.{path.stem}").ARCHITECTURES
    return families


def _plugins() -> dict[str, Family | str]:
    """Other packages' families by architecture."""
    installed = {point.name: point.value for point in entry_points(group=ENTRY_POINTS)}
    return {**installed, **_registered}


def _choose(config: HFConfig, names: list[str], implementation: str) -> Family:
    candidates = [*names, *(each for name in names for each in _with_heads(name))]
    families = {} if implementation == "transformers" else _built_in(candidates) | _plugins()
    family = next((families[name] for name in candidates if name in families), None)
    if family is None:
        # The fallback builds a decoder with its usual head, whatever the checkpoint was made for.
        if implementation == "octavo" or not names[0].endswith(
            ("ForCausalLM", "Model", config.model_type)
        ):
            supported = ", ".join(ModelRegistry.get_supported_archs())
            raise unsupported("the architecture", names[0], supported)
        family = _FALLBACK
    try:
        return resolve_name(family) if isinstance(family, str) else family
    except (ImportError, AttributeError, ValueError) as error:
        raise LoadError(f"cannot import {family}, the family of {names[0]}: {error}") from None


def _is_headless(name: str) -> bool:
    return name.endswith("Model") and not name.endswith("HeadModel")


def _with_heads(name: str) -> list[str]:
    """The architectures that a checkpoint saved without its head may belong to."""
    stem = name.removesuffix("Model").removesuffix("Text")
    heads = "ForCausalLM", "LMHeadModel", "ForMaskedLM"
    return [stem + head for head in heads] if _is_headless(name) else []
