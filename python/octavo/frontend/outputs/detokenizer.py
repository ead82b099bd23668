"""Tokens to text, a token at a time."""

import codecs
from collections.abc import Collection, Sequence

from octavo.core.sampling_params import SamplingParams
from octavo.frontend.parsers.parser import ReasoningSplitter, ReplySyntax
from octavo.frontend.parsers.stop_strings import StopStrings
from octavo.frontend.tokenization.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class TextStream:
    """The incremental detokenizer of one sample.

    Text is released once it is final: whole characters that cannot be part of a stop string. If
    `syntax` has reasoning, stop strings count only after that.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        params: SamplingParams,
        stops: StopStrings,
        markers: Collection[int] = (),
        syntax: ReplySyntax | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._params = params
        self._markers = markers
        self._stops = stops
        self._match = stops.start
        self._splitter = None
        if stops and syntax and syntax.reasoning:
            self._splitter = ReasoningSplitter(syntax.reasoning, syntax.place)
        self._held = ""
        self._after_added_token = False
        self._decoder = _Utf8Decoder("replace")
        # A prompt of token ids may end inside a character, which the output then completes.
        self._decoder.decode(b"".join(map(tokenizer.token_bytes, prompt[-3:])))
        self.stopped_by: str | None = None

    def push(self, token: int, may_stop: bool = True) -> str:
        """The text that a token releases. After a stop string, `stopped_by` is set."""
        text = self._decoder.decode(self._bytes_of(token))
        if not self._stops:
            return text
        reasoning, answer = self._splitter.feed(text, False) if self._splitter else ("", text)
        return reasoning + self._before_stop(answer, may_stop)

    def finish(self) -> str:
        """The text that was still held back when the sample ended."""
        if self.stopped_by:
            return ""
        undecided = "".join(self._splitter.feed("", True)) if self._splitter else ""
        return self._held + undecided + self._decoder.decode(b"", final=True)

    def _before_stop(self, new: str, may_stop: bool) -> str:
        # The stop string that is complete first wins, however the text falls into tokens.
        text = self._held + new
        for end, character in enumerate(new, len(self._held) + 1):
            self._match = self._stops.after(self._match, character)
            if may_stop and (stop := self._match.stop):
                self.stopped_by = stop
                return text[: end if self._params.include_stop_str_in_output else end - len(stop)]
        safe = len(text) - self._match.length
        self._held = text[safe:]
        return text[:safe]

    def _bytes_of(self, token: int) -> bytes:
        tokenizer, params = self._tokenizer, self._params
        if (
            params.skip_special_tokens
            and token in tokenizer.special_ids
            and token not in self._markers
        ):
            return b""
        follows, self._after_added_token = self._after_added_token, token in tokenizer.added
        if follows and self._after_added_token and not params.spaces_between_special_tokens:
            return tokenizer.added[token].encode()
        return tokenizer.token_bytes(token)
