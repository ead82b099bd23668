"""Logprobs in the shapes that completions and chat completions give them."""

import codecs
from collections.abc import Sequence

from octavo.core.outputs import Logprob, LogprobsByToken
from octavo.frontend.tokenization.tokenizer import Tokenizer
from octavo.server.bodies import Json

_IMPOSSIBLE = -9999.0


class TokenNames:
    """The names of tokens in logprobs. Without a tokenizer, or on request, a name is an id."""

    def __init__(self, tokenizer: Tokenizer | None, as_ids: bool) -> None:
        self._tokenizer = tokenizer
        self._as_ids = as_ids or tokenizer is None

    def bytes_of(self, token: int) -> bytes:
        return self._tokenizer.token_bytes(token) if self._tokenizer else b""

    def name(self, token: int) -> str:
        if self._as_ids:
            return f"token_id:{token}"
        try:
            return self.bytes_of(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.bytes_of(token))


class CompletionLogprobs:
    """The `logprobs` of one choice of a completion, piece by piece."""

    def __init__(self, names: TokenNames, count: int) -> None:
        self._token_names = names
        self._count = count
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0

    def add(self, tokens: Sequence[int], logprobs: Sequence[LogprobsByToken | None]) -> Json:
        pairs = list(zip(tokens, logprobs, strict=True))
        return {
            "tokens": [self._token_names.name(token) for token in tokens],
            "token_logprobs": [_finite(each[token]) if each else None for token, each in pairs],
            "top_logprobs": [self._top(token, each) if each else None for token, each in pairs],
            "text_offset": [self._advance(token) for token in tokens],
        }

    def _top(self, actual: int, logprobs: LogprobsByToken) -> dict[str, float]:
        top: dict[str, float] = {}
        for token in _kept(actual, logprobs, self._count):
            name = self._token_names.name(token)
            # Two tokens may be spelled alike, and neither may hide the other.
            top[f"token_id:{token}" if name in top else name] = _finite(logprobs[token])
        return top

    def _advance(self, token: int) -> int:
        start = self._offset
        self._offset += len(self._decoder.decode(self._token_names.bytes_of(token)))
        return start


def chat_logprobs(
    names: TokenNames, tokens: Sequence[int], logprobs: Sequence[LogprobsByToken], count: int
) -> Json:
    def item(token: int, among: LogprobsByToken) -> Json:
        return {
            "token": names.name(token),
            "logprob": _finite(among[token]),
            "bytes": list(names.bytes_of(token)),
        }

    content = [
        item(token, each) | {"top_logprobs": [item(top, each) for top in _likeliest(each, count)]}
        for token, each in zip(tokens, logprobs, strict=True)
    ]
    return {"content": content, "refusal": None}


def prompt_logprobs(
    tokens: Sequence[int], logprobs: Sequence[LogprobsByToken | None], count: int
) -> list[dict[int, Logprob] | None]:
    """vLLM's extra field: the offline API's structure, as JSON."""

    def entry(logprob: Logprob) -> Logprob:
        return Logprob(_finite(logprob), logprob.rank, logprob.decoded_token)

    return [
        {kept: entry(each[kept]) for kept in _kept(token, each, count)} if each else None
        for token, each in zip(tokens, logprobs, strict=True)
    ]


def _likeliest(logprobs: LogprobsByToken, count: int) -> list[int]:
    return sorted(logprobs, key=lambda token: -_finite(logprobs[token]))[:count]


def _kept(actual: int, logprobs: LogprobsByToken, count: int) -> list[int]:
    """The token that stands at a position, and then the likeliest others."""
    return list(dict.fromkeys([actual, *_likeliest(logprobs, count)]))


def _finite(entry: Logprob) -> float:
    """A logprob that JSON can hold. The comparison is false for both -inf and NaN."""
    return entry.logprob if entry.logprob > _IMPOSSIBLE else _IMPOSSIBLE
