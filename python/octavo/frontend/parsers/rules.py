"""The rules of a Lark grammar that is being written, over text and the tokens of markers.

llguidance's lexer is greedy and never goes back. So where a grammar has a choice, no literal is
followed by text that would begin a longer one: formats put their space at the end of a text.
"""

import re
from collections.abc import Mapping, Set

from octavo.frontend.grammars.lark import check_size, literal
from octavo.frontend.tokenization.tokenizer import Tokenizer

ANY_TEXT = "/(?s:.*)/"


def special_tokens(tokenizer: Tokenizer, markers: Set[str]) -> dict[str, int]:
    """The ids of the markers that llguidance takes for special: those in angle brackets too."""
    added = tokenizer.added.items() if markers else ()
    return {
        text: token
        for token, text in added
        if text in markers and (token in tokenizer.special_ids or text.startswith("<"))
    }


def without(*texts: str) -> str:
    """A terminal's expression for any text that holds none of these."""
    return f"{ANY_TEXT} & ~({ANY_TEXT} ({' | '.join(map(literal, texts))}) {ANY_TEXT})"


class Rules:
    """Collects rules. `tokens` has the id of each special token, as no text can match those."""

    def __init__(self, tokens: Mapping[str, int]) -> None:
        self._tokens = tokens
        self._markers = re.compile(f"({'|'.join(map(re.escape, tokens)) or '(?!)'})")
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = self._size = 0

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def new_name(self) -> str:
        """A name for a rule that must be used before it can be defined."""
        self._count += 1
        return f"r{self._count}"

    def define(self, name: str, expression: str) -> None:
        self._lines.append(f"{name}: {expression or literal('')}")
        self._size += len(self._lines[-1])
        check_size(self._size)

    def rule(self, expression: str) -> str:
        return self._named(expression, "rule")

    def terminal(self, expression: str) -> str:
        return self._named(expression, "terminal")

    def exactly(self, text: str) -> str:
        """An expression for exactly this text, with its markers as their tokens."""
        return " ".join(
            f"<[{self._tokens[piece]}]>" if piece in self._tokens else literal(piece)
            for piece in self._markers.split(text)
            if piece
        )

    def text_through(self, end: str, text: str = ANY_TEXT, spelled: bool = False) -> str:
        """An expression for a terminal's `text`, up to and with the first `end`.

        If `spelled`, a token in `end` may also be written as ordinary text.
        """
        text = self.terminal(text)
        lazy = f"{text} {literal(end)}"
        before = self._markers.split(end)[0]
        if before == end:
            return self._named(lazy, "lazy")
        if not spelled:
            text = self.terminal(f"{text} & {without(end.strip())}")
        lead = self.terminal(f"{text} {literal(before)}") if before else text
        tokens = f"{lead} {self.exactly(end.removeprefix(before))}"
        return f"({self._named(lazy, 'lazy')} | {tokens})" if spelled else tokens

    def _named(self, expression: str, kind: str) -> str:
        if (expression, kind) not in self._names:
            name = self.new_name().upper() if kind == "terminal" else self.new_name()
            self._names[expression, kind] = name
            self.define(f"{name}[lazy]" if kind == "lazy" else name, expression)
        return self._names[expression, kind]
