"""Llama, whose names are the defaults and whose design most later families vary."""

from octavo.models.architecture import Names, biases
from octavo.models.config.hf import HFConfig
from octavo.models.decoder import Decoder
from octavo.models.llama import like_llama

_EXAONE = Names(
    respelled={
        r"transformer\.wte\.": "model.embed_tokens.",
        r"transformer\.h\.": "model.layers.",
        r"transformer\.ln_f\.": "model.norm.",
        r"\.ln_1\.": ".input_layernorm.",
        r"\.ln_2\.": ".post_attention_layernorm.",
        r"\.attn\.attention\.": ".self_attn.",
        r"\.out_proj\.": ".o_proj.",
        r"\.c_fc_0\.": ".gate_proj.",
        r"\.c_fc_1\.": ".up_proj.",
        r"\.c_proj\.": ".down_proj.",
    }
)


def llama(config: HFConfig, max_length: int | None) -> Decoder:
    architecture = like_llama(config, max_length, **biases(config.attention_bias, config.mlp_bias))
    return Decoder(architecture, _EXAONE if config.model_type == "exaone" else Names())


# The other three are published with code of their own, and transformers runs them as Llamas.
ARCHITECTURES = {
    "LlamaForCausalLM": llama,
    "ExaoneForCausalLM": llama,
    "InternLM3ForCausalLM": llama,
    "IQuestCoderForCausalLM": llama,
}
