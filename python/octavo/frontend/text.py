"""Tokens to text, a token at a time."""

import codecs
from collections.abc import Collection, Sequence

from octavo.core.sampling_params import SamplingParams
from octavo.frontend.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class TextStream:
    """Releases text once it is final: whole characters that cannot be part of a stop string."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        params: SamplingParams,
        markers: Collection[int] = (),
    ) -> None:
        self._tokenizer = tokenizer
        self._params = params
        self._markers = markers
        self._stops = list(params.stop or ())
        self._held = ""
        self._after_added_token = False
        self._decoder = _Utf8Decoder("replace")
        # A prompt of token ids may end inside a character, which the output then completes.
        self._decoder.decode(b"".join(map(tokenizer.token_bytes, prompt[-3:])))
        self.stopped_by: str | None = None

    def push(self, token: int, may_stop: bool = True) -> str:
        """The text that a token releases. After a stop string, `stopped_by` is set."""
        old = len(self._held)
        text = self._held + self._decoder.decode(self._bytes_of(token))
        # The stop string that is complete first wins, however the text falls into tokens.
        matches = [
            (start + len(stop), start, stop)
            for stop in self._stops
            if may_stop and (start := text.find(stop, max(old - len(stop) + 1, 0))) >= 0
        ]
        if matches:
            end, start, self.stopped_by = min(matches)
            return text[: end if self._params.include_stop_str_in_output else start]
        safe = min((_start_of_partial(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        """Whatever was held back."""
        return "" if self.stopped_by else self._held + self._decoder.decode(b"", final=True)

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


def _start_of_partial(text: str, stop: str) -> int:
    """Where the longest ending of `text` that could grow into `stop` begins."""
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
