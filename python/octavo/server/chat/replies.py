"""Replies: the grammar that binds one, and the events that its text stands for."""

import secrets
from dataclasses import replace

from octavo.core.outputs import CompletionOutput
from octavo.core.structured_outputs import StructuredOutputsParams
from octavo.frontend.grammars.lark import grammar_of, nested
from octavo.frontend.parsers.argument_grammar import ANY_ARGUMENTS, Arguments
from octavo.frontend.parsers.grammar import ReplyGrammar
from octavo.frontend.parsers.parser import ReplyParser, ReplySyntax
from octavo.frontend.parsers.parts import Part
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
        self.syntax = ReplySyntax(
            reasoning=None if is_over else prompt.reasoning,
            place=prompt.place,
            tools=self.tool_format if tools.functions else None,
            functions={name: function.schema for name, function in tools.functions.items()},
        )
        markers = self.syntax.markers
        self.is_plain = not markers
        """Whether the reply is all text, with no reasoning or calls to look for."""
        self.marker_tokens = special_tokens(service.llm.requests.tokenizer, markers)
        self.constraint = answer if self.is_plain else self._constraint(answer)
        """On the whole reply."""
        self.syntax = replace(self.syntax, enforced=self.constraint is not None)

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
        self._calls = 0

    def decode(self, sample: CompletionOutput) -> ReplyDelta:
        reason = sample.finish_reason
        events: list[ChatEvent] = []
        if parser := self._parser:
            events += self._events(parser.feed(sample.text, reason is not None))
        elif sample.text:
            events.append(Text(sample.text))
        if reason is not None:
            called = reason == "stop" and self._calls
            events.append(Finish("tool_calls" if called else reason, sample.stop_reason))
        return ReplyDelta(sample.index, events, sample.token_ids, sample.logprobs)

    def _events(self, parts: list[Part]) -> list[ChatEvent]:
        events: list[ChatEvent] = []
        for kind, text in parts:
            self._calls += kind == "name"
            if kind in ("reasoning", "content"):
                events.append(Reasoning(text) if kind == "reasoning" else Text(text))
            elif self._calls > 1 and not self._reply.tools.parallel:
                continue
            elif kind == "name":
                events.append(ToolCall(self._calls - 1, "", self._new_id(), text))
            elif events and isinstance(begun := events[-1], ToolCall):
                begun.arguments = text
            else:
                events.append(ToolCall(self._calls - 1, text))
        return events

    def _new_id(self) -> str:
        digits = secrets.token_hex(12)
        # Mistral's templates refuse any id but nine letters and digits.
        return digits[:9] if "mistral" in self._reply.tool_format.names else f"call_{digits}"
