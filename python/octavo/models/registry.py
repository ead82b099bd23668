"""From the architecture that config.json names to the function that builds it."""

from collections.abc import Callable
from importlib.metadata import entry_points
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

_FAMILIES = {
    "BartForConditionalGeneration": "octavo.models.families.bart:bart",
    "BartModel": "octavo.models.families.bart:bart",
    "BertForMaskedLM": "octavo.models.families.bert:bert",
    "FalconForCausalLM": "octavo.models.families.falcon:falcon",
    "Gemma2ForCausalLM": "octavo.models.families.gemma:gemma2",
    "Gemma3ForCausalLM": "octavo.models.families.gemma:gemma3",
    "Gemma3ForConditionalGeneration": "octavo.models.families.gemma:gemma3",
    "GemmaForCausalLM": "octavo.models.families.gemma:gemma",
    "GPT2LMHeadModel": "octavo.models.families.gpt2:gpt2",
    "GPTBigCodeForCausalLM": "octavo.models.families.gpt2:gpt_bigcode",
    "GPTNeoXForCausalLM": "octavo.models.families.gpt_neox:gpt_neox",
    "GraniteForCausalLM": "octavo.models.families.granite:granite",
    "GraniteMoeForCausalLM": "octavo.models.families.granite_moe:granite_moe",
    "Idefics3ForConditionalGeneration": "octavo.models.families.idefics3:idefics3",
    "LlamaForCausalLM": "octavo.models.llama:llama",
    "LlavaForConditionalGeneration": "octavo.models.families.llava:llava",
    "MistralForCausalLM": "octavo.models.families.mistral:mistral",
    "MixtralForCausalLM": "octavo.models.families.mixtral:mixtral",
    "OPTForCausalLM": "octavo.models.families.opt:opt",
    "Phi3ForCausalLM": "octavo.models.families.phi:phi3",
    "PhiForCausalLM": "octavo.models.families.phi:phi",
    "Qwen2ForCausalLM": "octavo.models.families.qwen:qwen2",
    "Qwen2MoeForCausalLM": "octavo.models.families.qwen_moe:qwen2_moe",
    "Qwen3ForCausalLM": "octavo.models.families.qwen:qwen3",
    "Qwen3MoeForCausalLM": "octavo.models.families.qwen_moe:qwen3_moe",
    "RobertaForMaskedLM": "octavo.models.families.bert:roberta",
    "Starcoder2ForCausalLM": "octavo.models.families.starcoder2:starcoder2",
    "WhisperForConditionalGeneration": "octavo.models.families.whisper:whisper",
    "XLMRobertaForMaskedLM": "octavo.models.families.bert:roberta",
}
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
        return sorted(_families())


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
    model.pooling = pooling
    model.drop_head()
    return model


def _families() -> dict[str, Family | str]:
    installed = {point.name: point.value for point in entry_points(group=ENTRY_POINTS)}
    return {**_FAMILIES, **installed, **_registered}


def _choose(config: HFConfig, names: list[str], implementation: str) -> Family:
    families = {} if implementation == "transformers" else _families()
    spellings = [*names, *(each for name in names for each in _with_heads(name))]
    family = next((families[name] for name in spellings if name in families), None)
    if family is None:
        # The fallback builds a decoder with its usual head, whatever the checkpoint was made for.
        if implementation == "octavo" or not names[0].endswith(
            ("ForCausalLM", "Model", config.model_type)
        ):
            raise unsupported("the architecture", names[0], ", ".join(sorted(_families())))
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
