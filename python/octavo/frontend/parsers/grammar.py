"""The grammar of a whole reply: free reasoning, and then tool calls or an answer."""

import re
from collections.abc import Mapping

from octavo.frontend.grammars.lark import check_size
from octavo.frontend.parsers.argument_grammar import Arguments, arguments_rule
from octavo.frontend.parsers.formats import ToolFormat
from octavo.frontend.parsers.parser import ReplySyntax
from octavo.frontend.parsers.reasoning import Channels, Place
from octavo.frontend.parsers.rules import ANY_TEXT, Rules, without

Functions = Mapping[str, Arguments]
"""The functions that may be called, by name."""

_SPACE = r"/\n{1,2}/?"
_NUMBER = "\0"  # Stands for a call's number.


class ReplyGrammar:
    """Writes the Lark grammar of a chat's reply.

    `tokens` has the id of each marker that is a special token, as no text can match those.
    """

    def __init__(self, syntax: ReplySyntax, tokens: Mapping[str, int]) -> None:
        self._reasoning, self._place = syntax.reasoning, syntax.place
        self._rules = Rules(tokens)
        self._space_first = ""

    def write(self, *endings: str) -> str:
        """The grammar of a reply that is one of these expressions, after any reasoning."""
        form, rules, before = self._reasoning, self._rules, ""
        if form and self._place is not Place.ANSWER:
            before = rules.text_through(form.closing, spelled=True)
            before += "" if isinstance(form, Channels) else f" {_SPACE}"
            if self._place is Place.START:
                before = f"({self._space_first} {rules.exactly(form.opening)} {before})?"
        return rules.grammar(f"{before} ({' | '.join(endings)})")

    def answer(self, expression: str) -> str:
        """An expression for an answer whose text matches this one."""
        form = self._reasoning
        if isinstance(form, Channels) and self._place is not Place.ANSWER:
            return f"{self._rules.exactly(form.answer + form.body)} {expression}"
        return expression

    def calls(self, form: ToolFormat, functions: Functions, several: bool) -> str:
        """An expression for one call of any of the functions, or for several."""
        run = f"{self._rules.exactly(form.opening)} {self._run(form, functions, several)}"
        if not form.channels:
            return self.answer(run)
        is_open = self._place is Place.ANSWER
        return f"{self._rules.exactly(form.channels.closing if is_open else '')} {run}"

    def text_or_calls(self, form: ToolFormat, functions: Functions, several: bool) -> str:
        """An expression for free text, in which a marker of calls is followed by valid ones."""
        rules = self._rules
        if channels := form.channels:
            prose = rules.terminal(without(*channels.ends))
            preamble = rules.exactly(channels.preamble + channels.body)
            preamble += " " + rules.text_through(channels.closing, prose)
            if self._place is Place.ANSWER:
                preamble = prose
            calls = self.calls(form, functions, several)
            return f"{self.answer(f'{prose}?')} | ({preamble})? {calls}"
        # GLM breaks the line before it reasons. Taken for free text, that would rule reasoning out.
        self._space_first = _SPACE
        prose = without(form.stray_head) if form.stray_head else ANY_TEXT
        if form.bare:
            prose += rf" & /(\s*[^\s{re.escape(form.bare)}](?s:.*))?/"
        marked = " | ".join(rules.text_through(each, prose, spelled=True) for each in form.openers)
        unmarked = rules.exactly(form.opening.removeprefix(form.openers[0]))
        calls = (
            f"({marked}){'?' if form.bare else ''} {unmarked} {self._run(form, functions, several)}"
        )
        return self.answer(f"({rules.terminal(prose)} | {calls})?")

    def _run(self, form: ToolFormat, functions: Functions, several: bool) -> str:
        rules, heads, size = self._rules, [], 0
        for name, arguments in functions.items():
            head = " /[0-9]{1,6}/ ".join(
                map(rules.exactly, form.head_of(name, _NUMBER).split(_NUMBER))
            )
            heads.append(f"{head} {arguments_rule(rules, form.notation, arguments)}")
            check_size(size := size + len(heads[-1]))
        call = rules.rule(f"({' | '.join(heads)}) {rules.exactly(form.tail)}")
        more = f"({rules.exactly(form.between)} {call})*" if several and form.parallel else ""
        return f"{call} {more} {rules.exactly(form.closing)}"
