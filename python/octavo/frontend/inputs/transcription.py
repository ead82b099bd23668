"""A recording of any length, as requests that run side by side, and their outputs as one text."""

from typing import Any

from octavo.core.outputs import RequestOutput
from octavo.core.prompts import TokensPrompt
from octavo.core.sampling_params import RequestOutputKind, SamplingParams
from octavo.frontend.inputs.defaults import GenerationDefaults
from octavo.frontend.inputs.media.audio import Samples, audible, is_silent
from octavo.frontend.inputs.processors.speech import SpeechProcessor

Job = tuple[TokensPrompt, SamplingParams]

_UNSPACED = "ja", "km", "lo", "my", "th", "yue", "zh"


class Transcription:
    """The transcription of one file: run `detection`, then `jobs`, then join with `text`."""

    def __init__(
        self, processor: SpeechProcessor, file: bytes, language: str | None, context: str
    ) -> None:
        self._processor = processor
        self._context = context
        self._languages = processor.prompt.languages
        self._language = (
            processor.prompt.language_token(language) if language else processor.prompt.language
        )
        windows, self.seconds = processor.windows(file)
        # Whisper would make words up for silence.
        self.windows = [audible(each) for each in windows if not is_silent(each, processor.rate)]

    def detection(self) -> list[Job]:
        """The request that detects the language, if unknown. `jobs` reuses its encoder pass."""
        if self._language is not None or not self._languages:
            return []
        params = self._params(
            temperature=0, max_tokens=1, allowed_token_ids=list(self._languages.values())
        )
        start = list(self._processor.start_tokens)
        return [(self._prompt(window, start), params) for window in self.windows[:1]]

    def jobs(
        self, detected: list[RequestOutput], defaults: GenerationDefaults, **sampling: Any
    ) -> list[Job]:
        """A request for each window. In `sampling`, None stands for the model's default."""
        for output in detected:
            (self._language,) = output.outputs[0].token_ids
        instruction = self._processor.instruction(self._language, self._context)
        given = {name: value for name, value in sampling.items() if value is not None}
        unbounded = {} if "max_tokens" in defaults.lengths else {"max_tokens": None}
        params = self._params(**defaults.fill_in(given | unbounded))
        return [(self._prompt(window, instruction), params) for window in self.windows]

    def text(self, outputs: list[RequestOutput]) -> str:
        """The windows' texts, joined with spaces if the language has them."""
        processor = self._processor
        pieces = (
            processor.tokenizer.decode(processor.words(o.outputs[0].token_ids)) for o in outputs
        )
        unspaced = [self._languages.get(code, -1) for code in _UNSPACED]
        spaced = processor.prompt.translates or self._language not in unspaced
        return (" " if spaced else "").join(filter(None, map(str.strip, pieces)))

    @staticmethod
    def _prompt(window: Samples, tokens: list[int]) -> TokensPrompt:
        return {"prompt_token_ids": tokens, "multi_modal_data": {"audio": window}}

    @staticmethod
    def _params(**given: Any) -> SamplingParams:
        return SamplingParams(detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY, **given)
