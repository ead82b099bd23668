"""Replies: the grammar that binds one, and the events that its text stands for."""

import secrets

from octavo.core.outputs import CompletionOutput
from octavo.core.structured_outputs import StructuredOutputsParams
from octavo.frontend.grammars.lark import grammar_of, nested
from octavo.frontend.parsers.argument_grammar import ANY_ARGUMENTS, Arguments
from octavo.frontend.parsers.grammar import ReplyGrammar
from octavo.frontend.parsers.parser import ReplyParser, ReplySyntax
from octavo.frontend.parsers.parts import CallPart
from octavo.frontend.parsers.reasoning import Place, ThinkTags
from octavo.frontend.parsers.rules import special_tokens
from octavo.server.chat.conversation import ChatPrompt
from octavo.server.chat.events import ChatEvent, Finish, Reasoning, ReplyDelta, Text, ToolCall
from octavo.server.constraints import Constraint
from octavo.server.service import Service


class ReplyFormat:
    """What the reply to a prompt may hold. A large schema is slow: make this on a thread.

    `answer` constrains the reply's text. It applies after any reasoning, and not to tool calls.
    """

    def __init__(self, service: Service, prompt: ChatPrompt, answer: Constraint | None) -> None:
        is_over = isinstance(prompt.reasoning, ThinkTags) and prompt.place is Place.ANSWER
        self.tools = tools = prompt.tools
        self.tool_format = prompt.tool_format
        self.syntax = syntax = ReplySyntax(
            reasoning=None if is_over else prompt.reasoning,
            place=prompt.place,
            tools=self.tool_format if tools.functions else None,
            functions={name: function.schema for name, function in tools.functions.items()},
        )
        markers = syntax.markers
        self.is_plain = not markers
        """Whether the reply is all text, with no reasoning or calls to look for."""
        self.marker_tokens = special_tokens(service.llm.requests.tokenizer, markers)
        self.constraint = answer if self.is_plain else self._constraint(answer)
        """On the whole reply."""

    def _constraint(self, answer: Constraint | None) -> Constraint | None:
        tools, grammar = self.tools, ReplyGrammar(self.syntax, self.marker_tokens)
        free = not (tools.required or answer)  # Then only the strict tools are bound.
        functions = {
            name: ANY_ARGUMENTS if free and not f.strict else Arguments(f.schema, bool(f.strict))
            for name, f in tools.functions.items()
        }
        calls = self.tool_format, functions, tools.parallel
        if tools.required:
            endings = [grammar.calls(*calls)]
        elif answer:
            endings = [grammar.answer(nested(grammar_of(answer.params)))]
            endings += [grammar.calls(*calls)] if tools.functions else []
        elif tools.restricted or any(function.strict for function in tools.functions.values()):
            endings = [grammar.text_or_calls(*calls)]
        else:
            return None
        params = StructuredOutputsParams(grammar=grammar.write(*endings))
        return Constraint(params, answer.field if answer else "tools")


class ReplyDecoder:
    """Turns the text of one sample into chat events, as the text arrives."""

    def __init__(self, reply: ReplyFormat) -> None:
        self._reply = reply
        self._parser = None if reply.is_plain else ReplyParser(reply.syntax)

    def decode(self, sample: CompletionOutput) -> ReplyDelta:
        reason = sample.finish_reason
        events: list[ChatEvent] = []
        if parser := self._parser:
            parts = parser.feed(sample.text, reason is not None)
            if parts.reasoning:
                events.append(Reasoning(parts.reasoning))
            if parts.content:
                events.append(Text(parts.content))
            for part in parts.calls:
                if part.index == 0 or self._reply.tools.parallel:
                    events.append(self._call(part))
        elif sample.text:
            events.append(Text(sample.text))
        if reason is not None:
            called = reason == "stop" and parser and parser.calls
            events.append(Finish("tool_calls" if called else reason, sample.stop_reason))
        return ReplyDelta(sample.index, events, sample.token_ids, sample.logprobs)

    def _call(self, part: CallPart) -> ToolCall:
        if part.name is None:
            return ToolCall(part.index, part.arguments)
        digits = secrets.token_hex(12)
        # Mistral's templates refuse any id but nine letters and digits.
        call_id = digits[:9] if "mistral" in self._reply.tool_format.names else f"call_{digits}"
        return ToolCall(part.index, part.arguments, call_id, part.name)
