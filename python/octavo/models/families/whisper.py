"""Whisper: two convolutions over a log-mel spectrum, then an encoder-decoder."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from octavo.layers.convolution import Convolution
from octavo.layers.embedding import Positions
from octavo.models.architecture import Architecture
from octavo.models.blocks.encoders import EncoderStack
from octavo.models.config.hf import HFConfig
from octavo.models.decoder import Decoder
from octavo.models.encoder_decoder import (
    DECODER_NAMES,
    CrossBlock,
    EncoderDecoder,
    SourceEncoder,
    encoder_and_decoder,
)
from octavo.models.info import AudioEncoderInfo

NAMES = replace(DECODER_NAMES, head="proj_out", unbiased=("k_proj",))


class WhisperEncoder(SourceEncoder):
    """The audio encoder. Its input has two frames a position, however short the recording."""

    def __init__(self, a: Architecture, bands: int, positions: int) -> None:
        super().__init__()
        base, width = "model.encoder.", a.hidden_size
        self.max_length = positions
        self.input_shape = bands, 2 * positions
        self.first = Convolution(base + "conv1", (bands, 3), width, activation="gelu")
        self.second = Convolution(base + "conv2", (width, 3), width, activation="gelu")
        self.positions = Positions(base + NAMES.positions, positions, width)
        self.stack = EncoderStack(a, replace(NAMES, base=base))

    def describe(self) -> AudioEncoderInfo:
        return AudioEncoderInfo(self.input_shape)

    def encode(self, data: bytes) -> Tensor:
        frames = self.as_activations(np.frombuffer(data, np.float32).reshape(self.input_shape).T)
        x = self.second(_windows(self.first(_windows(frames, stride=1)), stride=2))
        self.positions.add_to(x, torch.arange(len(x), dtype=torch.int32, device=x.device))
        return self.stack(x)

    def largest_input(self) -> bytes:
        return np.zeros(self.input_shape, np.float32).tobytes()


def _windows(frames: Tensor, stride: int) -> Tensor:
    """Each frame with its two neighbours."""
    return pad(frames, (0, 0, 1, 1)).unfold(0, 3, stride).flatten(1).contiguous()


def whisper(config: HFConfig, max_length: int | None) -> EncoderDecoder:
    encoder, decoder = encoder_and_decoder(config, config.max_target_positions, max_length)
    return EncoderDecoder(
        WhisperEncoder(encoder, config.num_mel_bins, config.max_source_positions),
        Decoder(decoder, NAMES, block=CrossBlock),
    )


ARCHITECTURES = {"WhisperForConditionalGeneration": whisper}
