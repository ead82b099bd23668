"""Reads text that is still arriving, as if it were all there.

Each method is a generator that pauses until enough has come. A parser written with them never
learns where the text was split, so it cannot read a stream differently from the whole.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None]


class Scanner:
    """A cursor in a growing text. What it takes stays until `drain`, in case it is plain text."""

    def __init__(self) -> None:
        self._ahead: deque[str] = deque()
        self._ended = False
        self._taken: list[str] = []

    def feed(self, text: str, last: bool) -> None:
        self._ahead += text
        self._ended = last

    def peek(self, offset: int = 0) -> Reading[str]:
        """A character ahead, or "" beyond the end."""
        while offset >= len(self._ahead):
            if self._ended:
                return ""
            yield
        return self._ahead[offset]

    def take(self) -> str:
        """Consume the character that `peek` has just seen."""
        self._taken.append(self._ahead.popleft())
        return self._taken[-1]

    def drain(self) -> str:
        """All that was taken since the last call."""
        taken, self._taken = self._taken, []
        return "".join(taken)

    def rest(self) -> str:
        """All that was taken or is still ahead."""
        rest = self.drain() + "".join(self._ahead)
        self._ahead.clear()
        return rest

    def accept(self, *options: str) -> Reading[str]:
        """Take the first of the options that comes next, if any."""
        for option in options:
            for offset, wanted in enumerate(option):
                if (yield from self.peek(offset)) != wanted:
                    break
            else:
                return "".join(self.take() for _ in option)
        return ""

    def take_while(self, wanted: Callable[[str], bool]) -> Reading[str]:
        run = []
        while (character := (yield from self.peek())) and wanted(character):
            run.append(self.take())
        return "".join(run)

    def skip_space(self) -> Reading[str]:
        """Take any whitespace, and return the character after it."""
        yield from self.take_while(str.isspace)
        return (yield from self.peek())

    def copy_until(self, markers: Iterable[str], sink: Sink) -> Reading[bool]:
        """Pass on text up to one of the markers, and take that. False if the text ends first."""
        while not (yield from self.accept(*markers)):
            if not (yield from self.peek()):
                return False
            sink(self._ahead.popleft())
        return True

    def copy_json(self, sink: Sink) -> Reading[None]:
        """Pass on one JSON value, found by its quotes and brackets. It is not checked."""
        depth, quoted, escaped = 0, False, False
        while character := (yield from self.peek()):
            if not (depth or quoted) and character in ",]}":
                return
            sink(self.take())
            if escaped or (quoted and character == "\\"):
                escaped = not escaped
                continue
            if character == '"':
                quoted = not quoted
            elif not quoted:
                depth += (character in "[{") - (character in "]}")
            if not (depth or quoted) and character in '"]}':
                return
