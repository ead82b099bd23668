"""From the architecture that config.json names to the function that builds it."""

from pkgutil import resolve_name

from octavo.core.options import ModelOptions
from octavo.models.config import HFConfig, unsupported
from octavo.models.model import Model
from octavo.weights.formats import find_quantization
from octavo.weights.repository import Repository

_FAMILIES = {
    "FalconForCausalLM": "octavo.models.falcon:falcon",
    "Gemma2ForCausalLM": "octavo.models.gemma:gemma2",
    "Gemma3ForCausalLM": "octavo.models.gemma:gemma3",
    "Gemma3ForConditionalGeneration": "octavo.models.gemma:gemma3",
    "GemmaForCausalLM": "octavo.models.gemma:gemma",
    "GPT2LMHeadModel": "octavo.models.gpt2:gpt2",
    "GPTBigCodeForCausalLM": "octavo.models.gpt2:gpt_bigcode",
    "GPTNeoXForCausalLM": "octavo.models.gpt_neox:gpt_neox",
    "GraniteForCausalLM": "octavo.models.granite:granite",
    "LlamaForCausalLM": "octavo.models.llama:llama",
    "MistralForCausalLM": "octavo.models.mistral:mistral",
    "OPTForCausalLM": "octavo.models.opt:opt",
    "Phi3ForCausalLM": "octavo.models.phi:phi3",
    "PhiForCausalLM": "octavo.models.phi:phi",
    "Qwen2ForCausalLM": "octavo.models.qwen:qwen2",
    "Qwen3ForCausalLM": "octavo.models.qwen:qwen3",
    "Starcoder2ForCausalLM": "octavo.models.starcoder2:starcoder2",
}


def build_model(config: HFConfig, options: ModelOptions) -> Model:
    """The model that `config` describes, with no weights yet."""
    names = config.architectures or [config.model_type]
    for name in names:
        if name in _FAMILIES:
            model = resolve_name(_FAMILIES[name])(config, options.max_model_len)
            model.quantization = find_quantization(config, Repository(options))
            return model
    raise unsupported("the architecture", names[0], ", ".join(_FAMILIES))
