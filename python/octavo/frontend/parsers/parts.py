"""The parts of a reply, as a parser collects them."""

from collections.abc import Callable
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Literal, NamedTuple

Kind = Literal["reasoning", "content", "name", "arguments"]


class Part(NamedTuple):
    """More of a reply. A `name` begins a call, and the `arguments` after it join into its JSON."""

    kind: Kind
    text: str


class Prose:
    """Text that holds back its trailing space, in case nothing but a marker follows."""

    def __init__(self, sink: Callable[[str], None]) -> None:
        self._sink = sink
        self._space: list[str] = []
        self._begun = False

    def add(self, text: str) -> None:
        if solid := text.rstrip():
            self.release_space()
            self._sink(solid)
            self._begun = True
        self._space.append(text[len(solid) :])

    def release_space(self) -> None:
        self._sink("".join(self._space))
        self._space.clear()

    def drop_space(self) -> None:
        self._space.clear()

    def new_line(self) -> None:
        """Part what comes next from any text before it."""
        self._space = ["\n"] if self._begun else []


class Collector:
    """What has been read of a reply and not yet handed on, in the order that it was written."""

    def __init__(self) -> None:
        self.reasoning = Prose(partial(self._add, "reasoning"))
        self.content = Prose(partial(self._add, "content"))
        self.calls = 0
        self._new: list[tuple[tuple[Kind, int], str]] = []

    def begin_call(self, name: str) -> None:
        self.content.drop_space()
        self.calls += 1
        self._add("name", name)

    def add_arguments(self, text: str) -> None:
        self._add("arguments", text)

    def drain(self, last: bool) -> list[Part]:
        if last and not self.calls:
            self.content.release_space()
        new, self._new = self._new, []
        runs = groupby(new, itemgetter(0))
        return [Part(kind, "".join(text for _, text in run)) for (kind, _), run in runs]

    def _add(self, kind: Kind, text: str) -> None:
        if text:
            self._new.append(((kind, self.calls), text))
