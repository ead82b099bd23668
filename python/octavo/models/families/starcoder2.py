"""StarCoder2: LayerNorm and a plain MLP, with rotary positions and a sliding window."""

from octavo.layers.norm import layer_norm
from octavo.models.architecture import Architecture, Names, biases
from octavo.models.config.hf import HFConfig, activation_of, windows_of
from octavo.models.config.rope import rotary_of
from octavo.models.decoder import Decoder

NAMES = Names(up=("mlp.c_fc",), down="mlp.c_proj")


def starcoder2(config: HFConfig, max_length: int | None) -> Decoder:
    architecture = Architecture.of(
        config,
        max_length,
        norm=layer_norm(config.norm_epsilon),
        activation=activation_of(config.hidden_act),
        rotary=rotary_of(config, max_length),
        windows=windows_of(config),
        **biases(config.use_bias, config.use_bias),
    )
    return Decoder(architecture, NAMES)


ARCHITECTURES = {"Starcoder2ForCausalLM": starcoder2}
