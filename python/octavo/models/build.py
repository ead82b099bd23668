"""Building the model that a config describes, set up to generate, embed or classify."""

from octavo.core.options import ModelOptions
from octavo.models.classification import classifier_pooling
from octavo.models.config.hf import HFConfig
from octavo.models.config.pooling import Pooling
from octavo.models.config.recorded import original
from octavo.models.config.sentence_transformers import CrossEncoder, read_pooling
from octavo.models.model import Model
from octavo.models.registry import find_family, is_built_in, is_classifier, is_headless
from octavo.weights.formats import find_quantization
from octavo.weights.repository import LoadError, Repository
from octavo.weights.sharded import read_manifest

# A sharded checkpoint whose manifest does not say was saved by the fallback if it is one of these.
_SAVED_BY_FALLBACK = "DeepseekV3", "Glm4Moe", "KimiK25", "Kimi_K25", "MiniMaxM2"


def build_model(config: HFConfig, options: ModelOptions) -> Model:
    """The model that `config` describes, with no weights yet."""
    model = _for_task(config, options)
    model.quantization = find_quantization(config, Repository(options))
    return model


def _for_task(config: HFConfig, options: ModelOptions) -> Model:
    """The model with its head if it is to generate, or with a pooler if it is not."""
    kind = config.model_type
    names = config.architectures or [kind]
    family = find_family(config, names, _implementation(names[0], options))
    if not is_built_in(family):
        config = original(config)
    try:
        model = family(config, options.max_model_len)
    except AttributeError as error:
        if error.obj is not config:
            raise
        raise LoadError(
            f"{names[0]} needs the setting {error.name}, which a {kind} config lacks; make the "
            f"architectures and the model_type of config.json agree"
        ) from None
    repository, classifies = Repository(options), is_classifier(names[0])
    classifies |= options.runner == "pooling" and hasattr(config, "classifier_from_token")
    if classifies and options.runner == "generate":
        raise LoadError(f'{names[0]} classifies and cannot generate; use runner="auto"')
    pooling = None if options.runner == "generate" else read_pooling(repository)
    if isinstance(pooling, CrossEncoder) or (classifies and pooling is None):
        pooling = classifier_pooling(model, config, repository, pooling)
    headless = is_headless(names[0]) and not model.max_source_length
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


def _implementation(architecture: str, options: ModelOptions) -> str:
    """`model_impl`. What the fallback saved stays with it, even once the model has a family."""
    if options.model_impl != "auto" or options.load_format != "sharded_state":
        return options.model_impl
    fallback = read_manifest(Repository(options)).fallback
    if fallback is None:
        fallback = architecture.startswith(_SAVED_BY_FALLBACK)
    return "transformers" if fallback else "auto"
