"""What a chat reply may hold, and its text as OpenAI's message or deltas."""

import secrets

from octavo.core.outputs import CompletionOutput
from octavo.core.structured_outputs import StructuredOutputsParams
from octavo.frontend.grammars.lark import grammar_of, nested
from octavo.frontend.parsers.grammar import ANY_ARGUMENTS, Arguments, ReplyGrammar
from octavo.frontend.parsers.parser import CallPart, ReplyParser, ReplySyntax
from octavo.server.bodies import Json
from octavo.server.chat.conversation import think_tags
from octavo.server.chat.tools import Tools
from octavo.server.service import Service


class Reply:
    """`answer` constrains the content. It applies after any reasoning, and not to tool calls."""

    def __init__(
        self, service: Service, prompt: str, tools: Tools, answer: StructuredOutputsParams | None
    ) -> None:
        tags, ending = think_tags(service), prompt.rstrip()
        if tags and ending.endswith(tags.closing):  # So templates turn reasoning off.
            tags = None
        self.tools = tools
        self.syntax = syntax = ReplySyntax(
            think_tags=tags,
            thinking=tags is not None and ending.endswith(tags.opening),
            tools=tools.format if tools.functions else None,
            functions=tools.functions.keys(),
        )
        added = service.llm.requests.tokenizer.added.items() if syntax.markers else ()
        markers = set(syntax.markers)
        self.marker_tokens = {text: token for token, text in added if text in markers}
        self.constraint = self._constraint(answer) if markers else answer

    def _constraint(self, answer: StructuredOutputsParams | None) -> StructuredOutputsParams | None:
        tools, grammar = self.tools, ReplyGrammar(self.syntax, self.marker_tokens)
        free = not (tools.forced or answer)  # Then only the strict tools are bound.
        functions = {
            name: ANY_ARGUMENTS if free and not f.strict else Arguments(f.schema, bool(f.strict))
            for name, f in tools.functions.items()
        }
        calls = tools.format, functions, tools.several
        if tools.forced:
            endings = [grammar.calls(*calls)]
        elif answer:
            endings = [nested(grammar_of(answer))]
            endings += [grammar.calls(*calls)] if tools.functions else []
        elif tools.restricted or any(function.strict for function in tools.functions.values()):
            endings = [grammar.text_or_calls(*calls)]
        else:
            return None
        return StructuredOutputsParams(grammar=grammar.write(*endings))


class MessageWriter:
    """Turns the text of one sample into deltas of its message, as the text arrives.

    For a whole response it is called once, with all of the text.
    """

    def __init__(self, reply: Reply, streamed: bool, with_reasoning: bool) -> None:
        self._tools = reply.tools
        self._parser = ReplyParser(reply.syntax) if reply.syntax.markers else None
        self._streamed = streamed
        self._with_reasoning = with_reasoning

    def write(self, sample: CompletionOutput) -> tuple[Json, str | None]:
        """The message's next delta, and the finish reason to report."""
        parser, reason = self._parser, sample.finish_reason
        if parser is None:
            return {"content": sample.text}, reason
        parts = parser.feed(sample.text, sample.finished())
        delta: Json = {}
        if parts.reasoning and self._with_reasoning:  # Clients are split between the two names.
            delta["reasoning"] = delta["reasoning_content"] = parts.reasoning
        if parts.content or not (self._streamed or parser.calls):
            delta["content"] = parts.content
        if calls := [part for part in parts.calls if self._tools.several or part.index == 0]:
            delta["tool_calls"] = list(map(self._call, calls))
        # For a call that the request named, OpenAI reports a plain stop.
        called = reason == "stop" and parser.calls and not self._tools.named
        return delta, "tool_calls" if called else reason

    def _call(self, part: CallPart) -> Json:
        call: Json = {"function": {"arguments": part.arguments}}
        if part.name is not None:  # Only once: clients join whatever is repeated.
            call["function"]["name"] = part.name
            call |= {"id": self._new_id(), "type": "function"}
        return {"index": part.index} | call if self._streamed else call

    def _new_id(self) -> str:
        digits = secrets.token_hex(12)
        # Mistral's templates refuse any id but nine letters and digits.
        return digits[:9] if self._tools.format.name == "mistral" else f"call_{digits}"
