"""What Whisper wrote for a recording's windows, as one text, as timed segments, or as a stream."""

import math
import zlib
from bisect import insort
from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct

from octavo.core.outputs import CompletionOutput
from octavo.core.rules import Timestamps

_SECONDS_PER_TIMESTAMP = 0.02
_FRAMES_PER_SECOND = 100


class Span(NamedTuple):
    """Some tokens, and their time in seconds from the start of their window."""

    start: float
    end: float
    tokens: list[int]


class Reading(NamedTuple):
    """What Whisper made of one window."""

    start: float
    sample: CompletionOutput
    temperature: float
    spans: list[Span]
    """Empty without timestamps."""
    no_speech_logprob: float | None


class Segment(Struct):
    """A timed piece of a transcript, with OpenAI's fields. The last four are its window's."""

    id: int
    seek: int
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float | None


def timed_spans(
    tokens: list[int], rule: Timestamps, seconds: float
) -> tuple[list[Span], float | None]:
    """A window's segments, and the time from which the window must be read again, if any.

    Whisper leaves a segment open where it takes the window to end in the middle of it. The token
    limit may also cut it short.
    """

    def time_of(token: int) -> float:
        return min((token - rule.first) * _SECONDS_PER_TIMESTAMP, seconds)

    has_ended = rule.end_of_text in tokens
    tokens = [token for token in tokens if token != rule.end_of_text]
    marks = [i for i, token in enumerate(tokens) if token >= rule.first]
    spans = [
        Span(time_of(tokens[opening]), time_of(tokens[closing]), tokens[opening : closing + 1])
        for opening, closing in zip(marks[::2], marks[1::2], strict=False)
    ]
    if not spans:
        return [Span(time_of(tokens[0]) if marks else 0.0, seconds, tokens)], None
    return spans, None if has_ended and len(marks) % 2 == 0 else spans[-1].end


def compression_ratio(text: str) -> float:
    """How well a text compresses. One that repeats itself does so far better than speech."""
    return len(data := text.encode()) / len(zlib.compress(data))


class Transcript:
    """The readings of a recording's windows. `decode` gives the text of some tokens."""

    def __init__(self, decode: Callable[[list[int]], str], separator: str) -> None:
        self.decode = decode
        self.separator = separator
        self._readings: list[Reading] = []

    def add(self, reading: Reading) -> None:
        insort(self._readings, reading, key=attrgetter("start"))

    def text(self) -> str:
        texts = (self.decode(_kept(reading)).strip() for reading in self._readings)
        return self.separator.join(filter(None, texts))

    def segments(self) -> list[Segment]:
        segments: list[Segment] = []
        for reading in self._readings:
            sample, silence = reading.sample, reading.no_speech_logprob
            ratio = compression_ratio(self.decode(sample.token_ids).strip())
            for span in reading.spans:
                if (text := self.decode(span.tokens)).strip():
                    segment = Segment(
                        id=len(segments),
                        seek=round(reading.start * _FRAMES_PER_SECOND),
                        start=round(reading.start + span.start, 3),
                        end=round(reading.start + span.end, 3),
                        text=text,
                        tokens=span.tokens,
                        temperature=reading.temperature,
                        avg_logprob=(sample.cumulative_logprob or 0) / len(sample.token_ids),
                        compression_ratio=ratio,
                        no_speech_prob=None if silence is None else math.exp(silence),
                    )
                    segments.append(segment)
        return segments


def _kept(reading: Reading) -> list[int]:
    """The tokens that count. Those of a segment that was left open are read again."""
    return [token for span in reading.spans for token in span.tokens] or reading.sample.token_ids


class LiveText:
    """A transcript's text as it grows. Windows run side by side, and each waits for its turn."""

    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self._samples: dict[int, CompletionOutput] = {}
        self._turn = 0
        self._given = 0  # Characters of the window whose turn it is.
        self.text = ""

    def add(self, window: int, sample: CompletionOutput) -> str:
        """Take in all of a window's output so far, and return what that adds to the text."""
        self._samples[window], new = sample, ""
        while current := self._samples.pop(self._turn, None):
            text = self._transcript.decode(current.token_ids)
            # More tokens may complete a character, or follow a space.
            text = (text if current.finished() else text.rstrip("\ufffd")).strip()
            if text and not self._given and (self.text or new):
                new += self._transcript.separator
            new, self._given = new + text[self._given :], len(text)
            if current.finished():
                self._turn, self._given = self._turn + 1, 0
        self.text += new
        return new
