"""A reply's text to its reasoning, content and tool calls, as the text arrives."""

from collections.abc import Collection
from dataclasses import dataclass, field

import msgspec

from octavo.frontend.parsers.formats import MISTRAL, ThinkTags, ToolFormat
from octavo.frontend.parsers.scanner import Reading, Scanner, Sink


@dataclass
class CallPart:
    """A piece of a tool call. Joined, the `arguments` of one `index` are that call's JSON."""

    index: int
    name: str | None = None
    """The function's name, which only a call's first part has."""
    arguments: str = ""


@dataclass
class Parts:
    """The reasoning, content and pieces of tool calls that some text added to a reply."""

    reasoning: str = ""
    content: str = ""
    calls: list[CallPart] = field(default_factory=list)


@dataclass(frozen=True)
class ReplySyntax:
    """The markers of reasoning and of tool calls to look for in a reply."""

    think_tags: ThinkTags | None = None
    thinking: bool = False
    """Whether the prompt has opened the reasoning."""
    tools: ToolFormat | None = None
    functions: Collection[str] = ()
    """The functions' names. JSON with no marker before it is a call only if it names one."""

    @property
    def markers(self) -> tuple[str, ...]:
        return (*(self.think_tags or ()), *(self.tools.markers if self.tools else ()))


class ReplyParser:
    """The streaming parser of one reply's reasoning, content and tool calls.

    A call begins once its name is known and its arguments open; they then stream as written. What
    fails to get that far is content, marker and all. Space around reasoning and calls is dropped.
    """

    def __init__(self, syntax: ReplySyntax) -> None:
        self.calls = 0
        self._syntax = syntax
        self._text = Scanner()
        self._reasoning, self._content = _Prose(), _Prose()
        self._new_calls: list[tuple[int, str | None, list[str]]] = []
        self._reading = self._reply()

    def feed(self, text: str, last: bool) -> Parts:
        """Take in more text, and return what is now certain. `last` ends the reply."""
        self._text.feed(text, last)
        next(self._reading, None)
        new, self._new_calls = self._new_calls, []
        calls = [CallPart(index, name, "".join(arguments)) for index, name, arguments in new]
        return Parts(self._reasoning.drain(), self._content.drain(last and not self.calls), calls)

    def _reply(self) -> Reading[None]:
        text, form = self._text, self._syntax.tools
        yield from _reasoning(text, self._syntax, self._reasoning.add, lambda _: None)
        if form and form.bare and (yield from text.peek()) == form.bare:
            yield from self._calls(form, marked=False)
        self._content.add(text.drain())
        while (yield from text.copy_until(form.openers if form else (), self._content.add)):
            assert form
            yield from self._calls(form, marked=True)
            self._content.add(text.drain())

    def _calls(self, form: ToolFormat, marked: bool) -> Reading[None]:
        """Read one call, or several in a list or in a row. Text left undrained is content."""
        text = self._text
        first = yield from text.skip_space()
        if form.name == MISTRAL.name and first not in "[{":
            yield from self._named_call()
            return
        listed = yield from text.accept("[")
        while (yield from text.skip_space()) == "{" and (yield from self._object_call(marked)):
            text.drain()
            yield from text.skip_space()
            if ended := listed and (yield from text.accept("]")):
                text.drain()
                yield from text.skip_space()
            if (yield from text.accept(*form.inner_markers)):
                text.drain()
                return
            if ended:
                return
            if (yield from text.accept(",", ";")):
                text.drain()

    def _named_call(self) -> Reading[None]:
        """Read `name[CALL_ID]id[ARGS]{...}`, where either marker may be missing."""
        text = self._text
        name = yield from text.take_while(lambda c: c.isalnum() or c in "_-.")
        if (yield from text.accept("[CALL_ID]")):
            yield from text.take_while(str.isalnum)
        yield from text.accept("[ARGS]")
        if name and (yield from text.skip_space()) == "{":
            self._begin_call(name)
            yield from text.copy_json(self._add_arguments)
            text.drain()

    def _object_call(self, marked: bool) -> Reading[bool]:
        """Read `{"name": ..., "arguments": {...}}`, in any order. True if it was a call."""
        text, calls = self._text, self.calls
        name, arguments = None, None
        text.take()
        while (yield from text.skip_space()) == '"':
            key = _decoded((yield from self._value()))
            yield from text.skip_space()
            if not (yield from text.accept(":")):
                break
            first = yield from text.skip_space()
            if self.calls > calls or key not in ("name", "arguments", "parameters"):
                yield from self._value()
            elif key == "name":
                name = _decoded((yield from self._value()))
                if not name or not (marked or name in self._syntax.functions):
                    return False
            elif name and first == "{":
                self._begin_call(name)
                yield from text.copy_json(self._add_arguments)
            else:
                arguments = yield from self._value()
            yield from text.skip_space()
            yield from text.accept(",")
        closed = yield from text.accept("}")
        if closed and name and self.calls == calls and (marked or arguments):
            self._begin_call(name)
            self._add_arguments(_as_arguments(arguments))
        return self.calls > calls

    def _value(self) -> Reading[str]:
        characters: list[str] = []
        yield from self._text.copy_json(characters.append)
        return "".join(characters)

    def _begin_call(self, name: str) -> None:
        self._content.drop_space()
        self._new_calls.append((self.calls, name, []))
        self.calls += 1

    def _add_arguments(self, text: str) -> None:
        if not self._new_calls:
            self._new_calls.append((self.calls - 1, None, []))
        self._new_calls[-1][2].append(text)


class ReasoningSplitter:
    """Splits a reply where `ReplyParser` ends its reasoning, but drops nothing."""

    def __init__(self, syntax: ReplySyntax) -> None:
        self._text = Scanner()
        self._read: list[str] = []
        self._reading = _reasoning(self._text, syntax, self._read.append, self._read.append)

    def feed(self, text: str, last: bool) -> tuple[str, str]:
        """More of the reasoning, with its tags, and of the rest. Some text may be held back."""
        self._text.feed(text, last)
        over = next(self._reading, True)
        reasoning = "".join(self._read)
        self._read.clear()
        return reasoning, self._text.rest() if over else ""


def _reasoning(text: Scanner, syntax: ReplySyntax, inside: Sink, around: Sink) -> Reading[None]:
    """Read the reasoning that opens a reply, if any. Its tags and their spaces go to `around`."""
    tags = syntax.think_tags
    yield from text.skip_space()
    if tags and ((yield from text.accept(tags.opening)) or syntax.thinking):
        yield from text.skip_space()
        around(text.drain())
        yield from text.copy_until([tags.closing], inside)
        yield from text.skip_space()
        around(text.drain())


class _Prose:
    """Text that holds back its trailing space, in case nothing but a marker follows."""

    def __init__(self) -> None:
        self._ready: list[str] = []
        self._space: list[str] = []

    def add(self, text: str) -> None:
        if solid := text.rstrip():
            self._ready += *self._space, solid
            self._space.clear()
        self._space.append(text[len(solid) :])

    def drop_space(self) -> None:
        self._space.clear()

    def drain(self, with_space: bool = False) -> str:
        ready, self._ready = self._ready, []
        return "".join(ready + self._space if with_space else ready)


def _decoded(text: str) -> str | None:
    """The string that a JSON text stands for, or else None."""
    try:
        return msgspec.json.decode(text, type=str)
    except msgspec.DecodeError:
        return None


def _as_arguments(text: str | None) -> str:
    """Models also leave arguments out, or write null, or a string of JSON."""
    if text is None or text.strip() == "null":
        return "{}"
    return _decoded(text) or text
