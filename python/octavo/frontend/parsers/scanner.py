"""Reads text that is still arriving, as if it were all there.

Each method is a generator that pauses until enough has come. A parser written with them never
learns where the text was split, so it cannot read a stream differently from the whole. None looks
more than a marker or two ahead, and none goes back, so the time is linear in the text.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None]

_SPACE = re.compile(r"\s+")
_WORD = re.compile(r"<[^\s<>]*>?|[^\s<]+")
_JSON_FILLER = re.compile(r'[^"\\\[\]{},]+')
_MOST_SPACE_AHEAD = 32


@cache
def words(text: str) -> tuple[str, ...]:
    """The tags and other words of a format's fixed text. Models vary the space between them."""
    return tuple(_WORD.findall(text))


@cache
def none_of(characters: str) -> re.Pattern[str]:
    """A pattern for a run of any other characters."""
    return re.compile(f"[^{re.escape(characters)}]+" if characters else "(?s).+")


class Scanner:
    """A cursor in a growing text. What it takes stays until `drain`, in case it is plain text."""

    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._ended = False
        self._taken: list[str] = []

    def feed(self, text: str, last: bool) -> None:
        self._text, self._at = self._text[self._at :] + text, 0
        self._ended = last

    def peek(self, offset: int = 0) -> Reading[str]:
        """A character ahead, or "" beyond the end."""
        while self._at + offset >= len(self._text):
            if self._ended:
                return ""
            yield
        return self._text[self._at + offset]

    def sees(self, *options: str, offset: int = 0) -> Reading[str]:
        """The first of the options that comes next, if any."""
        for option in options:
            while True:
                ahead = self._text[self._at + offset : self._at + offset + len(option)]
                if ahead == option:
                    return option
                if self._ended or not option.startswith(ahead):
                    break
                yield
        return ""

    def sees_after_space(self, *options: str, offset: int = 0) -> Reading[bool]:
        """Whether one of the options comes after any space, or else nothing but space does."""
        for at in range(offset, offset + _MOST_SPACE_AHEAD):
            if not (character := (yield from self.peek(at))).isspace():
                return not character or bool((yield from self.sees(*options, offset=at)))
        return True

    def take(self, count: int = 1) -> str:
        """Consume characters that have just been seen."""
        self._taken.append(self._advance(count))
        return self._taken[-1]

    def keep(self, copied: str) -> None:
        """Count as taken some text that was just passed on."""
        self._taken.append(copied)

    def drain(self) -> str:
        """All that was taken since the last call."""
        taken, self._taken = self._taken, []
        return "".join(taken)

    def rest(self) -> str:
        """All that was taken or is still ahead."""
        return self.drain() + self._advance(len(self._text) - self._at)

    def accept(self, *options: str) -> Reading[str]:
        """Take the first of the options that comes next, if any."""
        return self.take(len((yield from self.sees(*options))))

    def accept_words(self, text: str) -> Reading[bool]:
        """Take those `words` of a text that come next, and the space before each. True if any."""
        found = False
        for word in words(text):
            yield from self.skip_space()
            found |= bool((yield from self.accept(word)))
        return found

    def drop(self, text: str) -> Reading[bool]:
        """Discard as much of a fixed text as the model wrote. True if it wrote any."""
        found = False
        for word in words(text):
            if (yield from self.accept_words(word)):
                found = True
                self.drain()
        return found

    def take_while(self, run: re.Pattern[str]) -> Reading[str]:
        """Take characters of one class. `run` matches one or more of them."""
        pieces: list[str] = []
        yield from self.copy_while(run, pieces.append)
        self._taken += pieces
        return "".join(pieces)

    def skip_space(self) -> Reading[str]:
        """Take any whitespace, and return the character after it."""
        yield from self.take_while(_SPACE)
        return (yield from self.peek())

    def copy_while(self, run: re.Pattern[str], sink: Sink) -> Reading[None]:
        """Pass on characters of one class, as they come."""
        while (yield from self.peek()) and (match := run.match(self._text, self._at)):
            sink(self._advance(match.end() - self._at))

    def copy_until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Pass on text up to one of the markers, and return that without taking it, or else ""."""
        plain = none_of("".join(marker[0] for marker in markers))
        while True:
            yield from self.copy_while(plain, sink)
            if (marker := (yield from self.sees(*markers))) or not (yield from self.peek()):
                return marker
            sink(self._advance(1))

    def copy_json(self, sink: Sink, ends: tuple[str, ...] = ()) -> Reading[None]:
        """Take and pass on one JSON value, found by its quotes and brackets. It is not checked.

        Outside its strings, one of the `ends` ends a value that has not closed its brackets.
        """
        depth, quoted = 0, False
        while character := (yield from self.peek()):
            if not quoted and ((yield from self.sees(*ends)) or (not depth and character in ",]}")):
                return
            if quoted and (filler := _JSON_FILLER.match(self._text, self._at)):
                sink(self.take(filler.end() - self._at))
                continue
            sink(self.take())
            if quoted and character == "\\":
                sink(self.take(len((yield from self.peek()))))
            elif character == '"':
                quoted = not quoted
            elif not quoted:
                depth += (character in "[{") - (character in "]}")
            if not (depth or quoted) and character in '"]}':
                return

    def _advance(self, count: int) -> str:
        self._at += count
        return self._text[self._at - count : self._at]
