"""From the architecture that config.json names to the function that builds it."""

from pkgutil import resolve_name

from octavo.core.options import ModelOptions
from octavo.models.config import HFConfig, unsupported
from octavo.models.model import Model

_FAMILIES = {
    "GPT2LMHeadModel": "octavo.models.gpt2:gpt2",
    "LlamaForCausalLM": "octavo.models.llama:llama",
}


def build_model(config: HFConfig, options: ModelOptions) -> Model:
    """The model that `config` describes, with no weights yet."""
    stored = getattr(config, "quantization_config", None) or {}
    if method := options.quantization or stored.get("quant_method"):
        raise unsupported("quantization", method, "float32, bfloat16 and float16 weights")
    names = config.architectures or [config.model_type]
    for name in names:
        if name in _FAMILIES:
            return resolve_name(_FAMILIES[name])(config, options.max_model_len)
    raise unsupported("the architecture", names[0], ", ".join(_FAMILIES))
