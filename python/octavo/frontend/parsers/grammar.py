"""The grammar of a whole reply: free reasoning, and then tool calls or an answer."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from octavo.frontend.grammars.lark import check_size, json_rule, literal
from octavo.frontend.parsers.formats import ToolFormat
from octavo.frontend.parsers.parser import ReplySyntax


class Arguments(NamedTuple):
    schema: Mapping[str, Any]
    strict: bool = True
    """If not, the schema is enforced only as far as it can be."""

    def rule(self) -> str:
        return json_rule(dict(self.schema), closed=True, lenient=not self.strict)


ANY_ARGUMENTS = Arguments({"type": "object"})

Functions = Mapping[str, Arguments]
"""By name."""


class ReplyGrammar:
    """`tokens` has the id of each marker that is a token of its own. No text can match those."""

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
                before = f"({self._spelled(tags.opening)} {before})?"
        return "\n".join([f"start: {before} ({' | '.join(endings)})", *self._rules])

    def calls(self, form: ToolFormat, functions: Functions, several: bool) -> str:
        """One call of any of the functions, or several."""
        return f"{self._spelled(form.opening)} {self._run(form, functions, several)}"

    def text_or_calls(self, form: ToolFormat, functions: Functions, several: bool) -> str:
        """Free text, in which whatever announces calls is followed by valid ones."""
        run = self._run(form, functions, several)
        unmarked = self._spelled(form.opening.removeprefix(form.openers[0]))
        first = rf"[^\s{re.escape(form.bare)}]"
        self._rules.append(rf"PROSE: /(\s*{first}(?s:.*))?/" if form.bare else "PROSE: TEXT")
        marked = " | ".join(self._text_through(opener, "PROSE") for opener in form.openers)
        return f"(PROSE | ({marked}){'?' if form.bare else ''} {unmarked} {run})?"

    def _run(self, form: ToolFormat, functions: Functions, several: bool) -> str:
        heads, size = [], 0
        for name, arguments in functions.items():
            heads.append(f"{self._spelled(form.head_of(name))} {arguments.rule()}")
            check_size(size := size + len(heads[-1]))
        self._rules.append(f"call: ({' | '.join(heads)}) {self._spelled(form.tail)}")
        more = f"({self._spelled(form.between)} call)*" if several else ""
        return f"call {more} {self._spelled(form.closing)}"

    def _text_through(self, marker: str, text: str = "TEXT") -> str:
        """Any text, up to and with the first `marker`, as its token or spelled out."""
        rule = f"through_{len(self._rules)}"
        self._rules.append(f"{rule}[lazy]: {text} {literal(marker)}")
        return f"({rule} | {text}? {self._spelled(marker)})" if marker in self._tokens else rule

    def _spelled(self, text: str) -> str:
        markers = "|".join(map(re.escape, self._tokens))
        pieces = re.split(f"({markers})", text) if markers else [text]
        return " ".join(
            f"<[{self._tokens[piece]}]>" if piece in self._tokens else literal(piece)
            for piece in pieces
            if piece
        )
