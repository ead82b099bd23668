"""Tokenising a long text a piece at a time, and only as much of it as is needed.

A tokenizer takes some hundred bytes of memory for each byte that it reads. So a text is split
where a token ends whatever came before, and the tokens of the pieces are those of the whole.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from octavo.core.validation import InvalidValue, Side
from octavo.frontend.tokenization.tokenizer import Tokenizer

PIECE = 1 << 18
"""The most characters that are tokenised at once."""

_CONTEXT = 512
# In "aaaa..." or a row of digits, tokens are counted off from the start of the run. Contexts of
# different lengths then disagree about where a token ends.
_SHIFTS = 0, 1, 2, 4, 8, 16, 32, 64
_ATTEMPTS = 32
_WORD_END = re.compile(r"(?<=\w)\W")


class Unbroken(InvalidValue):
    """A long text that cannot be split, because a stretch of it has no certain token boundary."""


def pieces(tokenizer: Tokenizer, text: str, add_special_tokens: bool) -> Iterator[list[int]]:
    """All the tokens of a text, in runs."""
    if len(text) <= PIECE:
        yield tokenizer.encode(text, add_special_tokens)
    else:
        opening, closing = special_tokens(tokenizer, add_special_tokens)
        yield from chain([opening], _forward(tokenizer, text), [closing])


def first_tokens(
    tokenizer: Tokenizer, text: str, add_special_tokens: bool, count: int
) -> list[int]:
    """The tokens of a text, or of a beginning that has more than `count` of them."""
    if len(text) <= PIECE:
        return tokenizer.encode(text, add_special_tokens)
    opening, closing = special_tokens(tokenizer, add_special_tokens)
    return list(chain(opening, *_more_than(count, _forward(tokenizer, text)), closing))


def last_tokens(tokenizer: Tokenizer, text: str, add_special_tokens: bool, count: int) -> list[int]:
    """The tokens of a text, or of an ending that has more than `count` of them."""
    if len(text) <= PIECE:
        return tokenizer.encode(text, add_special_tokens)
    opening, closing = special_tokens(tokenizer, add_special_tokens)
    return list(chain(opening, *reversed(_more_than(count, _backward(tokenizer, text))), closing))


def kept_tokens(
    tokenizer: Tokenizer, text: str, add_special_tokens: bool, count: int, side: Side
) -> list[int]:
    """The tokens of a text, or more than `count` of those that cutting it from `side` keeps."""
    read = last_tokens if side == "left" else first_tokens
    return read(tokenizer, text, add_special_tokens, count)


def cut(tokens: list[int], keep: int, side: Side) -> list[int]:
    """At most `keep` of the tokens."""
    return tokens[max(len(tokens) - keep, 0) :] if side == "left" else tokens[:keep]


def special_tokens(tokenizer: Tokenizer, wanted: bool) -> tuple[list[int], list[int]]:
    """What the tokenizer puts before a text, and after it."""
    plain, whole = tokenizer.encode("a", False), tokenizer.encode("a", wanted)
    start = next(i for i in range(len(whole) + 1) if whole[i : i + len(plain)] == plain)
    return whole[:start], whole[start + len(plain) :]


def _more_than(count: int, runs: Iterable[list[int]]) -> list[list[int]]:
    taken = []
    for run in runs:
        taken.append(run)
        if (count := count - len(run)) < 0:
            break
    return taken


def _forward(tokenizer: Tokenizer, text: str) -> Iterator[list[int]]:
    start = 0
    while start < len(text):
        is_last = len(text) - start <= PIECE
        end = len(text) if is_last else _split_point(tokenizer, text, start + PIECE // 2)
        yield _tokens_between(tokenizer, text, start, end)
        start = end


def _backward(tokenizer: Tokenizer, text: str) -> Iterator[list[int]]:
    end = len(text)
    while end:
        start = 0 if end <= PIECE else _split_point(tokenizer, text, end - PIECE)
        yield _tokens_between(tokenizer, text, start, end)
        end = start


def _tokens_between(tokenizer: Tokenizer, text: str, start: int, end: int) -> list[int]:
    """A piece's tokens. Some text goes before it, as tokenizers treat a text's start specially."""
    context = text[max(start - _CONTEXT, 0) : start]
    skipped = len(tokenizer.encode(context, False))
    return tokenizer.encode(context + text[start:end], False)[skipped:]


def _split_point(tokenizer: Tokenizer, text: str, first: int) -> int:
    """A break between tokens, within half a piece from `first`. The end of a word is likeliest."""
    last = first + PIECE // 2
    word_ends = (match.start() for match in _WORD_END.finditer(text, first, last))
    anywhere = range(first, last, (last - first) // _ATTEMPTS + 1)
    for place in chain(islice(word_ends, _ATTEMPTS), range(first, first + _ATTEMPTS), anywhere):
        if _is_break(tokenizer, text, place):
            return place
    raise Unbroken(
        f"the text repeats itself for {PIECE // 2} characters from character {first}, which is "
        f"too long a run to tokenise; shorten it",
        "prompt",
    )


def _is_break(tokenizer: Tokenizer, text: str, place: int) -> bool:
    following = set()
    for shift in _SHIFTS:
        context = text[max(place - _CONTEXT - shift, 0) : place]
        before = tokenizer.encode(context, False)
        across = tokenizer.encode(context + text[place : place + _CONTEXT], False)
        following.add(tuple(across[len(before) :]))
        if across[: len(before)] != before or len(following) > 1:
            return False
    return True
