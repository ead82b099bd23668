"""Whisper's prompts: a recording for the encoder, and for the decoder what to make of it."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from transformers import WhisperFeatureExtractor

from octavo.core.messages import EncoderInput
from octavo.core.options import EngineOptions
from octavo.core.prompts import Prompt
from octavo.core.rules import Timestamps
from octavo.core.validation import InvalidValue, Side
from octavo.frontend.generation_config import blaming
from octavo.frontend.inputs.media.audio import Samples, decode_audio, resampled, split_at_pauses
from octavo.frontend.inputs.processors.encoder_decoder import EncoderDecoderProcessor
from octavo.frontend.inputs.processors.text import MAX_CHARACTERS_PER_TOKEN, ProcessedPrompt
from octavo.frontend.inputs.processors.whisper_prompt import WhisperPrompt
from octavo.frontend.inputs.prompt_fields import attached, digest_of
from octavo.frontend.tokenization.tokenizer import Tokenizer
from octavo.models.config.processors import processor_settings
from octavo.models.info import AudioEncoderInfo, ModelInfo
from octavo.weights.repository import LoadError, Repository


class SpeechProcessor(EncoderDecoderProcessor):
    """The processor for Whisper, where the text of a plain prompt goes to the decoder."""

    modality = "audio"

    def __init__(
        self, model: ModelInfo, options: EngineOptions, tokenizer: Tokenizer | None
    ) -> None:
        super().__init__(model, options, tokenizer)
        assert isinstance(model.encoder, AudioEncoderInfo)
        if (options.media.limit_mm_per_prompt or {}).get("audio") == 0:
            raise LoadError("each prompt of this model has a recording; drop limit_mm_per_prompt")
        settings = processor_settings(Repository(options.model), "feature_extractor")
        self._extractor = extractor = WhisperFeatureExtractor.from_dict(settings)
        if (extractor.feature_size, extractor.nb_max_frames) != model.encoder.spectrum_shape:
            raise LoadError("preprocessor_config.json and config.json are of different models")
        self._max_seconds = options.media.max_audio_seconds
        self.rate: int = extractor.sampling_rate
        with blaming(Repository(options.model)):
            self.prompt = WhisperPrompt(self._settings)

    def process(
        self, prompt: Prompt, keep: int | None = None, side: Side | None = None
    ) -> ProcessedPrompt:
        first, second = self._split(prompt)
        if len(recordings := attached(first, "audio")) != 1:
            raise InvalidValue(
                'this model needs one recording, as multi_modal_data={"audio": (samples, rate)} '
                "or at /v1/audio/transcriptions",
                "prompt",
            )
        if second is not None and (first.get("prompt") or first.get("prompt_token_ids")):
            raise InvalidValue("this encoder reads no text; move it to decoder_prompt", "prompt")
        if keep is not None:
            raise InvalidValue("a recording cannot be truncated", "truncate_prompt_tokens")
        salt = {"cache_salt": first.get("cache_salt")}
        content = self._process_decoder({**(second or first), **salt})
        spectrum = self._extractor(self._window(recordings[0]), sampling_rate=self.rate)
        data = np.asarray(spectrum["input_features"], np.float32).tobytes()
        return content._replace(source=EncoderInput(digest_of(data), self._max_source_length, data))

    def windows(self, file: bytes) -> Iterator[Samples]:
        """A recording of any length as pieces that fit a prompt."""
        samples = decode_audio(file, self.rate, self._max_seconds)
        return split_at_pauses(samples, self._extractor.n_samples, self.rate)

    def instruction(
        self, language: int | None, context: str, *, translate: bool = False, timed: bool = False
    ) -> list[int]:
        """The decoder's prompt for a transcript. `context` is taken as the text before it."""
        earlier: list[int] = []
        if context.strip():
            room = self._max_length // 2 - 1
            tail = context[-room * MAX_CHARACTERS_PER_TOKEN :].strip()
            words = self.words(self.tokenizer.encode(" " + tail, add_special_tokens=False))
            mark = self.prompt.start_of_previous or self._token("<|startofprev|>")
            earlier = [mark, *words[-room:]]
        task = []
        if language is not None and translate:
            task = [language, self.prompt.translation or self._token("<|translate|>")]
        elif language is not None:
            task = [language, self.prompt.task or self._token("<|transcribe|>")]
        return [*earlier, self._start, *task, *([] if timed else [self._no_timestamps])]

    @cached_property
    def timestamps(self) -> Timestamps:
        return Timestamps(
            first=self._no_timestamps + 1,
            end_of_text=self._token("<|endoftext|>"),
            latest_start=self.prompt.latest_start,
        )

    @property
    def no_speech(self) -> int:
        """The token that follows the start token if nobody speaks. Its name differs by model."""
        return self._no_timestamps - 1

    def text(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(self.words(tokens))

    def words(self, tokens: list[int]) -> list[int]:
        """The tokens of text. The ids of special tokens and timestamps follow the end token's."""
        return [token for token in tokens if token < self.timestamps.end_of_text]

    @property
    def _no_timestamps(self) -> int:
        return self.prompt.no_timestamps or self._token("<|notimestamps|>")

    def _start_tokens_for(self, tokens: list[int]) -> list[int]:
        """The start tokens. An empty prompt gets the saved language and task, if there are any."""
        if tokens:
            return [] if self._start in tokens else [self._start]
        if self.prompt.language is not None:
            return self.instruction(self.prompt.language, "")
        if self.prompt.translates:
            raise InvalidValue(
                "this model is saved with task='translate', which must follow a language; write "
                "both in the prompt, or use /v1/audio/transcriptions",
                "prompt",
            )
        return [self._start]

    def _token(self, name: str) -> int:
        return self.tokenizer.hf.convert_tokens_to_ids(name)

    def _window(self, given: Any) -> Samples:
        seconds = self._extractor.n_samples / self.rate
        if isinstance(given, bytes):
            samples = decode_audio(given, self.rate, self._max_seconds)
        else:
            pair = given if isinstance(given, tuple) and len(given) == 2 else (given, self.rate)
            samples = resampled(pair[0], pair[1], self.rate, self._max_seconds)
        if len(samples) > self._extractor.n_samples:
            raise InvalidValue(
                f"the recording lasts {len(samples) / self.rate:.2f} s, and a prompt takes "
                f"{seconds:g} s; split it, or send it to /v1/audio/transcriptions",
                "prompt",
            )
        return samples
