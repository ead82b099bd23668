"""A recording of any length as requests that run side by side, one for each window."""

from dataclasses import dataclass, replace
from typing import Any

from msgspec import structs

from octavo.core.outputs import CompletionOutput, RequestOutput
from octavo.core.prompts import TokensPrompt
from octavo.core.rules import Rules
from octavo.core.sampling_params import RequestOutputKind, SamplingParams
from octavo.core.validation import InvalidValue
from octavo.frontend.inputs.defaults import GenerationDefaults
from octavo.frontend.inputs.media.audio import Samples, audible, is_silent
from octavo.frontend.inputs.processors.speech import SpeechProcessor
from octavo.frontend.outputs.transcripts import (
    Reading,
    Span,
    Transcript,
    compression_ratio,
    timed_spans,
)

Job = tuple[TokensPrompt, SamplingParams]

_UNSPACED = "ja", "km", "lo", "my", "th", "yue", "zh"
_SHORTEST_REST = 0.1  # In seconds. No word fits in less.
# Text is a loop if it has so many tokens, is cut off by the limit, and compresses so well.
_LOOP_TOKENS, _LOOP_RATIO = 128, 2.4
_RETRY_TEMPERATURES = 0.2, 0.4, 0.6, 0.8, 1.0


@dataclass(frozen=True)
class Window:
    """A piece of the recording that fits one prompt."""

    start: float
    """In seconds."""
    samples: Samples
    retries: int = 0
    """How often its text has come out as a loop."""


class Transcription:
    """The transcription of one file.

    Run `detection`, and give its outputs to `begin`. Then, while `windows` are left, run `jobs`
    and give their outputs to `take`. That fills `transcript`.
    """

    def __init__(
        self,
        processor: SpeechProcessor,
        file: bytes,
        language: str | None,
        context: str,
        *,
        translate: bool = False,
        timed: bool = False,
    ) -> None:
        self._processor = processor
        self._context, self._translate, self._timed = context, translate, timed
        self._languages = processor.prompt.languages
        if translate and not self._languages:
            raise InvalidValue("this model knows only English; serve a multilingual one", "model")
        self._language = (
            processor.prompt.language_token(language) if language else processor.prompt.language
        )
        self.windows: list[Window] = []
        start = 0
        for samples in processor.windows(file):
            self._add(start / processor.rate, samples)
            start += len(samples)
        self.seconds = start / processor.rate

    @property
    def language(self) -> str:
        """The code of the transcript's language. English stands in if there was only silence."""
        if self._translate or self._processor.prompt.translates:
            return "en"
        return next((code for code, t in self._languages.items() if t == self._language), "en")

    def detection(self) -> list[Job]:
        """The request that detects the language, if unknown. `jobs` reuses its encoder pass."""
        if self._language is not None or not self._languages:
            return []
        return [self._choice(each, list(self._languages.values())) for each in self.windows[:1]]

    def begin(
        self, detected: list[RequestOutput], defaults: GenerationDefaults, **given: Any
    ) -> None:
        """Settle the language and the sampling. `given` are keywords of `SamplingParams`."""
        for output in detected:
            (self._language,) = output.outputs[0].token_ids
        processor = self._processor
        self._instruction = processor.instruction(
            self._language, self._context, translate=self._translate, timed=self._timed
        )
        if "max_tokens" not in defaults.lengths:
            given.setdefault("max_tokens", None)
        if self._timed:
            if given.setdefault("use_beam_search", False):
                raise InvalidValue("beams have no timestamps; ask for json", "use_beam_search")
            given["logprobs"] = 0
        keywords = defaults.fill_in(given | {"detokenize": False})
        if self._timed:
            rules = keywords.get("rules") or Rules()
            keywords["rules"] = structs.replace(rules, timestamps=processor.timestamps)
        keywords.setdefault("output_kind", RequestOutputKind.FINAL_ONLY)
        self._params = SamplingParams(**keywords)
        self.transcript = Transcript(processor.text, "" if self.language in _UNSPACED else " ")

    def jobs(self) -> list[Job]:
        """A request for each of `windows`."""
        return [(_prompt(w, self._instruction), self._params_for(w)) for w in self.windows]

    def silence_jobs(self) -> list[Job]:
        """For each of `windows`, a request whose one logprob is that of its holding no speech."""
        return [self._choice(each, [self._processor.no_speech]) for each in self.windows]

    def take(self, outputs: list[RequestOutput], silences: list[RequestOutput]) -> None:
        """Take in the outputs of `jobs`, and any of `silence_jobs`. Some windows may be left."""
        windows, self.windows, rate = self.windows, [], self._processor.rate
        for i, (window, output) in enumerate(zip(windows, outputs, strict=True)):
            (sample,) = output.outputs
            if self._should_retry(window, sample):
                self.windows.append(replace(window, retries=window.retries + 1))
                continue
            seconds = len(window.samples) / rate
            spans: list[Span] = []
            resume = None
            if self._timed:
                spans, resume = timed_spans(sample.token_ids, self._processor.timestamps, seconds)
            silence = silences[i].outputs[0].cumulative_logprob if silences else None
            temperature = self._params_for(window).temperature
            self.transcript.add(Reading(window.start, sample, temperature, spans, silence))
            if resume and seconds - resume >= _SHORTEST_REST:
                self._add(window.start + resume, window.samples[round(resume * rate) :])

    def _add(self, start: float, samples: Samples) -> None:
        if not is_silent(samples, self._processor.rate):  # Whisper would make words up for it.
            self.windows.append(Window(start, audible(samples)))

    def _should_retry(self, window: Window, sample: CompletionOutput) -> bool:
        params = self._params
        return (
            not (params.temperature or params.use_beam_search or params.ignore_eos)
            and window.retries < len(_RETRY_TEMPERATURES)
            and sample.finish_reason == "length"
            and len(sample.token_ids) >= _LOOP_TOKENS
            and compression_ratio(self._processor.text(sample.token_ids)) > _LOOP_RATIO
        )

    def _params_for(self, window: Window) -> SamplingParams:
        if not window.retries:
            return self._params
        temperature = _RETRY_TEMPERATURES[window.retries - 1]
        return replace(self._params, temperature=temperature, seed=self._params.seed or 0)

    def _choice(self, window: Window, tokens: list[int]) -> Job:
        """The request for the likeliest of some tokens after the start token, with its logprob."""
        params = SamplingParams(
            temperature=0,
            max_tokens=1,
            logprobs=0,
            allowed_token_ids=tokens,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        return _prompt(window, list(self._processor.start_tokens)), params


def _prompt(window: Window, tokens: list[int]) -> TokensPrompt:
    return {"prompt_token_ids": tokens, "multi_modal_data": {"audio": window.samples}}
