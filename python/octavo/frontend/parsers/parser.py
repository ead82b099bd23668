"""A reply's text to its reasoning, content and tool calls, as the text arrives."""

import re
from dataclasses import dataclass, field

from octavo.frontend.parsers.calls import CallReader, Schemas
from octavo.frontend.parsers.formats import ToolFormat
from octavo.frontend.parsers.parts import Collector, Part
from octavo.frontend.parsers.reasoning import (
    Channels,
    Place,
    ReasoningFormat,
    ThinkTags,
    recipient_in,
)
from octavo.frontend.parsers.scanner import Reading, Scanner, Sink

_LINE_BREAKS = re.compile(r"[\r\n]+")
_HEADER_WORD = re.compile(r"[\w.=/:-]+")
_MOST_HEADER_WORDS = 8


@dataclass(frozen=True)
class ReplySyntax:
    """The markers of reasoning and of tool calls to look for in a reply."""

    reasoning: ReasoningFormat | None = None
    place: Place = Place.START
    """Where the prompt leaves the reply."""
    tools: ToolFormat | None = None
    functions: Schemas = field(default_factory=dict)
    """They give arguments their types. JSON with no marker is a call only if it names one."""
    enforced: bool = False
    """Whether a grammar binds the calls, so that no closing tag can be missing."""

    @property
    def markers(self) -> frozenset[str]:
        return frozenset().union(*(each.markers for each in (self.reasoning, self.tools) if each))


class ReplyParser:
    """The streaming parser of one reply's reasoning, content and tool calls.

    What cannot be read as a call is content, marker and all. Space around reasoning and calls is
    dropped.
    """

    def __init__(self, syntax: ReplySyntax) -> None:
        self._syntax = syntax
        self._text = Scanner()
        self._parts = Collector()
        self._calls = CallReader(self._text, self._parts, syntax.functions, syntax.enforced)
        form = syntax.reasoning
        self._reading = self._messages(form) if isinstance(form, Channels) else self._reply(form)

    def feed(self, text: str, last: bool) -> list[Part]:
        """Take in more text, and return what is now certain. `last` ends the reply."""
        self._text.feed(text, last)
        next(self._reading, None)
        return self._parts.drain(last)

    def _reply(self, tags: ThinkTags | None) -> Reading[None]:
        if tags:
            inside = self._parts.reasoning.add
            yield from _tagged(self._text, tags, self._syntax.place, inside, lambda _: None)
        yield from self._answer(self._syntax.tools)

    def _answer(self, form: ToolFormat | None, ends: tuple[str, ...] = ()) -> Reading[None]:
        """Read text with calls in it, up to one of the `ends`."""
        text, content = self._text, self._parts.content
        if form and form.bare and (yield from text.skip_space()) == form.bare:
            yield from self._calls.read(form, marked=False)
        starts = (*form.openers, *filter(None, [form.stray_head])) if form else ()
        while True:
            content.add(text.drain())
            found = yield from text.copy_until(ends + starts, content.add)
            if not form or found not in starts:
                return
            if found in form.openers:
                text.take(len(found))
            yield from self._calls.read(form)

    def _messages(self, channels: Channels) -> Reading[None]:
        text, parts, tools = self._text, self._parts, self._syntax.tools
        header = _open_header(channels, self._syntax.place)
        while header is not None or (yield from text.peek()):
            if header is None:
                header = yield from _header(text, channels)
            if header is None:
                yield from self._headless(channels)
            elif channels.is_reasoning(header):
                text.drain()
                parts.reasoning.new_line()
                yield from text.copy_until(channels.ends, parts.reasoning.add)
            else:
                text.drain()
                parts.content.new_line()
                if recipient_in(header) in map(
                    recipient_in, ("", channels.answer, channels.preamble)
                ):
                    yield from self._answer(
                        None if tools and tools.channels else tools, channels.ends
                    )
                else:
                    yield from self._addressed(recipient_in(header), channels)
            yield from text.accept(channels.end, *channels.stops)
            text.drain()
            header = None

    def _addressed(self, recipient: str, channels: Channels) -> Reading[None]:
        """Read the text of a message to a function."""
        syntax, name = self._syntax, recipient.removeprefix("functions.")
        form = syntax.tools if syntax.tools and syntax.tools.channels else None
        if form and form.message:
            yield from self._answer(form.message, channels.ends)
            return
        # Any other recipient is a tool that the model was trained with, and nobody offered.
        is_function = form and name and (name != recipient or name in syntax.functions)
        if not (is_function and (yield from self._calls.json_arguments(name, channels.ends))):
            self._parts.content.add(f"to={recipient} ")
        yield from self._answer(None, channels.ends)

    def _headless(self, channels: Channels) -> Reading[None]:
        """Read a message that has no whole header as content, unless it was cut off before that."""
        read = self._text.drain().replace(channels.start, "", 1)
        usual = channels.reasoning, channels.preamble, channels.answer
        cut = any(each.strip().startswith(read.strip()) for each in usual)
        if not cut or (yield from self._text.peek()):
            self._parts.content.add(read)
        yield from self._answer(None, channels.ends)


class ReasoningSplitter:
    """Splits a reply where `ReplyParser` ends its first reasoning, but drops nothing."""

    def __init__(self, form: ReasoningFormat, place: Place) -> None:
        self._text = Scanner()
        self._read: list[str] = []
        if isinstance(form, Channels):
            self._reading = self._messages(form, place)
        else:
            self._reading = _tagged(self._text, form, place, self._read.append, self._read.append)

    def feed(self, text: str, last: bool) -> tuple[str, str]:
        """More of the reasoning, with its markers, and of the rest. Some text may be held back."""
        self._text.feed(text, last)
        over = next(self._reading, True)
        reasoning = "".join(self._read)
        self._read.clear()
        return reasoning, self._text.rest() if over else ""

    def _messages(self, channels: Channels, place: Place) -> Reading[None]:
        text, sink = self._text, self._read.append
        header = _open_header(channels, place) or (yield from _header(text, channels))
        while header is not None:
            sink(text.drain())
            if not channels.is_reasoning(header):
                return
            yield from text.copy_until(channels.ends, sink)
            yield from text.accept(channels.end, *channels.stops)
            sink(text.drain())
            header = yield from _header(text, channels)


def _tagged(
    text: Scanner, tags: ThinkTags, place: Place, inside: Sink, around: Sink
) -> Reading[None]:
    """Read the reasoning that opens a reply, if any. Its tags and their spaces go to `around`."""
    if place is Place.ANSWER:
        return
    if place is Place.REASONING:  # A blank may be the first of a word.
        yield from text.take_while(_LINE_BREAKS)
    else:
        yield from text.skip_space()
    if (yield from text.accept(tags.opening)):
        yield from text.skip_space()
    elif place is Place.START:
        return
    around(text.drain())
    text.take(len((yield from text.copy_until((tags.closing,), inside))))
    yield from text.skip_space()
    around(text.drain())


def _open_header(channels: Channels, place: Place) -> str | None:
    """The header of the message that the prompt has left open."""
    return {Place.REASONING: channels.reasoning, Place.ANSWER: channels.answer}.get(place)


def _header(text: Scanner, channels: Channels) -> Reading[str | None]:
    """Take a message's header, and return its words. None if no whole header comes next."""
    yield from text.skip_space()
    yield from text.accept(channels.start)
    yield from text.skip_space()
    if not (yield from text.sees("to=", channels.body, *channels.header_markers)):
        return None
    header = ""
    for _ in range(_MOST_HEADER_WORDS):
        if (yield from text.accept(channels.body)):
            return header
        marker = yield from text.accept(*channels.header_markers)
        header += f" {marker}{(yield from text.take_while(_HEADER_WORD))}"
        yield from text.skip_space()
    return None
