"""Reads a value as JSON, Python or Gemma writes it, and passes it on as JSON while it arrives."""

import re
import sys

from octavo.frontend.parsers.notations import PLAIN_KEY, json_text
from octavo.frontend.parsers.scanner import Reading, Scanner, Sink, none_of

KEYWORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}
"""Their JSON, by each spelling in lower case."""
NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")

_QUOTES = '"""', "'''", '"', "'"
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_AFTER_STRING = tuple(",:=)]}")
_BARE_WORD = none_of(",()[]{}<\n")
_ESCAPES = dict(zip("\\'\"/abfnrtv", "\\'\"/\a\b\f\n\r\t\v", strict=True)) | {"\n": ""}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


def escaped(text: str) -> str:
    """A piece of a string, as it stands between JSON's quotes."""
    return json_text(text)[1:-1]


def scalar(word: str) -> str | None:
    """The JSON of a number, a truth value or null. None for any other text."""
    return word if NUMBER.fullmatch(word) else KEYWORDS.get(word.lower())


class LiteralReader:
    """Reads literals. `quote` is the marker around strings in which nothing is escaped, if any.

    If `loose`, a quote ends a string only where a value may end: LFM2's templates escape none.
    """

    def __init__(self, text: Scanner, quote: str = "", loose: bool = False) -> None:
        self._loose = loose
        self._text = text
        self._quote = quote
        self._quotes = (quote, *_QUOTES) if quote else _QUOTES

    def key(self, assign: str) -> Reading[str | None]:
        """Take a key, bare or in quotes, and the `assign` after it. Returns the key's JSON."""
        text, pieces = self._text, list[str]()
        if not (yield from self._string(pieces.append)):
            if not (word := (yield from text.take_while(PLAIN_KEY))):
                return None
            pieces = [json_text(word)]
        yield from text.skip_space()
        return "".join(pieces) if (yield from text.accept(assign)) else None

    def copy(self, sink: Sink) -> Reading[bool]:
        """Pass on one value. False if it breaks off; what is then undrained was not passed on."""
        text, closers = self._text, list[str]()  # No recursion, as a model may nest without end.
        while True:
            first = yield from text.skip_space()
            if first in _CLOSERS:
                closers.append(_CLOSERS[text.take()])
                sink("{" if first == "{" else "[")
            elif not (yield from self._atom(sink)):
                return False
            text.drain()
            comma = "" if first in _CLOSERS else ", "
            while closers:
                yield from text.skip_space()
                parted = not comma or (yield from text.accept(","))
                yield from text.skip_space()
                if (yield from text.accept(closers[-1])):
                    sink("}" if closers.pop() == "}" else "]")
                    text.drain()
                    comma = ", "
                elif parted:
                    break
                else:
                    return False
            if not closers:
                return True
            if closers[-1] != "}":
                sink(comma)
            elif key := (yield from self.key(":")):
                sink(f"{comma}{key}: ")
                text.drain()
            else:
                return False

    def _atom(self, sink: Sink) -> Reading[bool]:
        text = self._text
        if (yield from text.sees(*self._quotes)):
            closed = yield from self._string(sink)
            text.drain()
            return closed
        word = (yield from text.take_while(_BARE_WORD)).strip()
        if not (word and (yield from text.peek())):  # At the end, it may have been cut.
            return False
        sink(scalar(word) or json_text(word))
        return True

    def _string(self, sink: Sink) -> Reading[bool]:
        """Take and pass on a string, if one comes next. True once it is closed."""
        text = self._text
        if not (quote := (yield from text.accept(*self._quotes))):
            return False
        sink('"')
        raw = quote == self._quote

        def copy(piece: str) -> None:
            text.keep(piece)
            sink(escaped(piece))

        while found := (yield from text.copy_until((quote,) if raw else (quote, "\\"), copy)):
            text.take(len(found))
            if found == "\\":
                sink((yield from self._escape()))
            elif not self._loose or (yield from text.sees_after_space(*_AFTER_STRING)):
                sink('"')
                return True
            else:
                sink(escaped(quote))
        return False

    def _escape(self) -> Reading[str]:
        """The JSON of what follows a backslash. As in Python, an unknown escape stays as it is."""
        text = self._text
        if (letter := (yield from text.peek())) in _ESCAPES:
            return escaped(_ESCAPES[text.take()])
        digits = ""
        for offset in range(_HEX_DIGITS.get(letter, 0)):
            digits += (yield from text.peek(offset + 1)) or "?"
        if not re.fullmatch("[0-9a-fA-F]+", digits) or (code := int(digits, 16)) > sys.maxunicode:
            return "\\\\"
        text.take(1 + len(digits))
        return f"\\u{code:04x}" if code < 0x10000 else chr(code)
