"""A recording of any length, as requests that run side by side, and their outputs as one text."""

from typing import Any

import numpy as np

from octavo.core.outputs import RequestOutput
from octavo.core.prompts import TokensPrompt
from octavo.core.sampling_params import RequestOutputKind, SamplingParams
from octavo.frontend.media.audio import Samples
from octavo.frontend.readers.speech import SpeechReader

Job = tuple[TokensPrompt, SamplingParams]

_SILENCE = 1e-3  # Of full scale. Whisper would make words up.
_UNSPACED = "ja", "km", "lo", "my", "th", "yue", "zh"


class Transcription:
    def __init__(
        self, reader: SpeechReader, file: bytes, language: str | None, context: str
    ) -> None:
        self._reader = reader
        self._context = context
        self._language = reader.language_token(language) if language else None
        windows, self.seconds = reader.windows(file)
        self.windows = [window for window in windows if np.abs(window).max() > _SILENCE]

    def detection(self) -> list[Job]:
        """What to run first, if the language is open. The first window's encoding is reused."""
        if self._language is not None or not self._reader.languages:
            return []
        params = self._params(
            temperature=0, max_tokens=1, allowed_token_ids=list(self._reader.languages.values())
        )
        return [(self._prompt(window, []), params) for window in self.windows[:1]]

    def jobs(self, detected: list[RequestOutput], **sampling: Any) -> list[Job]:
        for output in detected:
            (self._language,) = output.outputs[0].token_ids
        instruction = self._reader.instruction(self._language, self._context)
        never = dict.fromkeys(self._reader.suppressed, -100.0)
        params = self._params(max_tokens=None, min_tokens=1, logit_bias=never, **sampling)
        return [(self._prompt(window, instruction), params) for window in self.windows]

    def text(self, outputs: list[RequestOutput]) -> str:
        reader = self._reader
        pieces = (reader.tokenizer.decode(reader.words(o.outputs[0].token_ids)) for o in outputs)
        spaced = self._language not in [reader.languages.get(code, -1) for code in _UNSPACED]
        return (" " if spaced else "").join(filter(None, map(str.strip, pieces)))

    @staticmethod
    def _prompt(window: Samples, tokens: list[int]) -> TokensPrompt:
        return {"prompt_token_ids": tokens, "multi_modal_data": {"audio": window}}

    @staticmethod
    def _params(**given: Any) -> SamplingParams:
        return SamplingParams(detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY, **given)
