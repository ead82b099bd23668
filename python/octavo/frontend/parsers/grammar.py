"""The grammar of a whole reply: free reasoning, and then tool calls or an answer."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from octavo.frontend.grammars.lark import check_size, json_rule, literal
from octavo.frontend.parsers.formats import ToolFormat
from octavo.frontend.parsers.parser import ReplySyntax


class Arguments(NamedTuple):
    """The JSON schema of a function's arguments."""

    schema: Mapping[str, Any]
    strict: bool = True
    """Whether to refuse a schema that cannot be enforced in full, or enforce what can be."""

    def rule(self) -> str:
        return json_rule(dict(self.schema), closed=True, lenient=not self.strict)


ANY_ARGUMENTS = Arguments({"type": "object"})

Functions = Mapping[str, Arguments]
"""The functions that may be called, by name."""


class ReplyGrammar:
    """Writes the Lark grammar of a chat's reply.

    `tokens` has the id of each marker that is a token of its own, as no text can match those.
    """

    def __init__(self, syntax: ReplySyntax, tokens: Mapping[str, int]) -> None:
        self._syntax = syntax
        self._tokens = tokens
        self._rules = [r"TEXT: /(?s:.*)/", r"SPACE: /\n{1,2}/"]

    def write(self, *endings: str) -> str:
        """The grammar of a reply that is one of these expressions, after any reasoning."""
        before = ""
        if tags := self._syntax.think_tags:
            before = f"{self._text_through(tags.closing)} SPACE?"
            if not self._syntax.thinking:
                before = f"({self._exactly(tags.opening)} {before})?"
        return "\n".join([f"start: {before} ({' | '.join(endings)})", *self._rules])

    def calls(self, form: ToolFormat, functions: Functions, several: bool) -> str:
        """An expression for one call of any of the functions, or for several."""
        return f"{self._exactly(form.opening)} {self._run(form, functions, several)}"

    def text_or_calls(self, form: ToolFormat, functions: Functions, several: bool) -> str:
        """An expression for free text, in which a marker of calls is followed by valid ones."""
        run = self._run(form, functions, several)
        unmarked = self._exactly(form.opening.removeprefix(form.openers[0]))
        first = rf"[^\s{re.escape(form.bare)}]"
        self._rules.append(rf"PROSE: /(\s*{first}(?s:.*))?/" if form.bare else "PROSE: TEXT")
        marked = " | ".join(self._text_through(opener, "PROSE") for opener in form.openers)
        return f"(PROSE | ({marked}){'?' if form.bare else ''} {unmarked} {run})?"

    def _run(self, form: ToolFormat, functions: Functions, several: bool) -> str:
        heads, size = [], 0
        for name, arguments in functions.items():
            heads.append(f"{self._exactly(form.head_of(name))} {arguments.rule()}")
            check_size(size := size + len(heads[-1]))
        self._rules.append(f"call: ({' | '.join(heads)}) {self._exactly(form.tail)}")
        more = f"({self._exactly(form.between)} call)*" if several else ""
        return f"call {more} {self._exactly(form.closing)}"

    def _text_through(self, marker: str, text: str = "TEXT") -> str:
        """Any text, up to and with the first `marker`, as its token or spelled out."""
        rule = f"through_{len(self._rules)}"
        self._rules.append(f"{rule}[lazy]: {text} {literal(marker)}")
        return f"({rule} | {text}? {self._exactly(marker)})" if marker in self._tokens else rule

    def _exactly(self, text: str) -> str:
        """An expression for exactly this text, with its markers as their tokens."""
        markers = "|".join(map(re.escape, self._tokens))
        pieces = re.split(f"({markers})", text) if markers else [text]
        return " ".join(
            f"<[{self._tokens[piece]}]>" if piece in self._tokens else literal(piece)
            for piece in pieces
            if piece
        )
