"""Reads tool calls in any `ToolFormat`, and passes their arguments on as JSON.

A call begins once its name is known and its arguments open. What fails to get that far is left
undrained in the scanner, to be content. So is the rest of a call that breaks later, whose JSON is
then left open: a client must not take half of a call for the whole.
"""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import msgspec

from octavo.frontend.parsers.formats import MISTRAL, MISTRAL_V11, ToolFormat
from octavo.frontend.parsers.literals import LiteralReader
from octavo.frontend.parsers.notations import Literals, Tags
from octavo.frontend.parsers.parts import Collector
from octavo.frontend.parsers.scanner import Reading, Scanner, Sink, words
from octavo.frontend.parsers.tagged import TaggedReader

Schemas = Mapping[str, Mapping[str, Any]]
"""The JSON schema of each function's arguments, by its name."""

NAME = re.compile(r"[\w.-]+")


class CallReader:
    """Reads the calls of one reply into a `Collector`."""

    def __init__(self, text: Scanner, parts: Collector, functions: Schemas, enforced: bool) -> None:
        self._text = text
        self._parts = parts
        self._functions = functions
        self._enforced = enforced

    def read(self, form: ToolFormat, marked: bool = True) -> Reading[None]:
        """Read a run of calls, from just after its opener. It has none unless `marked`."""
        if form in (MISTRAL, MISTRAL_V11):  # A tokenizer's version need not be its template's.
            form = MISTRAL if (yield from self._text.skip_space()) in "[{" else MISTRAL_V11
        yield from self._objects(form, marked) if form.is_object else self._headed_calls(form)

    def json_arguments(self, name: str, ends: tuple[str, ...]) -> Reading[bool]:
        """Read a call's arguments, if a JSON object comes next."""
        if (yield from self._text.skip_space()) != "{":
            return False
        self._parts.begin_call(name)
        yield from self._text.copy_json(self._parts.add_arguments, ends)
        self._text.drain()
        return True

    def _objects(self, form: ToolFormat, marked: bool) -> Reading[None]:
        """Read one JSON object, or several in a list or in a row."""
        text, ends = self._text, tuple(word for word in words(form.closing) if word != "]")
        yield from text.skip_space()
        listed = yield from text.accept("[")
        while (yield from text.skip_space()) == "{" and (yield from self._object(marked, ends)):
            text.drain()
            yield from text.skip_space()
            if ended := listed and (yield from text.accept("]")):
                text.drain()
                yield from text.skip_space()
            if (yield from text.accept(*ends)):
                text.drain()
                return
            if ended:
                return
            if (yield from text.accept(",", ";")):
                text.drain()

    def _object(self, marked: bool, ends: tuple[str, ...]) -> Reading[bool]:
        """Read `{"name": ..., "arguments": {...}}`, in any order. True if it was a call."""
        text, parts, calls = self._text, self._parts, self._parts.calls
        name, arguments = None, None
        text.take()
        while (yield from text.skip_space()) == '"':
            key = _decoded((yield from self._json(ends)))
            yield from text.skip_space()
            if not (yield from text.accept(":")):
                break
            yield from text.skip_space()
            if parts.calls > calls or key not in ("name", "arguments", "parameters"):
                yield from self._json(ends)
            elif key == "name":
                name = _decoded((yield from self._json(ends)))
                if not name or not (marked or name in self._functions):
                    return False
            elif not (name and (yield from self.json_arguments(name, ends))):
                arguments = yield from self._json(ends)
            yield from text.skip_space()
            yield from text.accept(",")
        closed = yield from text.accept("}")
        if closed and name and parts.calls == calls and (marked or arguments):
            parts.begin_call(name)
            parts.add_arguments(_as_arguments(arguments))
        return parts.calls > calls

    def _json(self, ends: tuple[str, ...]) -> Reading[str]:
        pieces: list[str] = []
        yield from self._text.copy_json(pieces.append, ends)
        return "".join(pieces)

    def _headed_calls(self, form: ToolFormat) -> Reading[None]:
        """Read calls whose names come before their arguments."""
        text = self._text
        yield from text.accept_words(form.opening.removeprefix(form.openers[0]))
        while (yield from self._headed_call(form)):
            for fixed in form.tail, form.closing:
                found = yield from text.drop(fixed)
            if found:
                return
            # Unless the head has a marker, only a comma tells another call from plain text.
            if form.head.startswith("NAME") and not (yield from text.drop(",")):
                return

    def _headed_call(self, form: ToolFormat) -> Reading[bool]:
        """Read a head and its arguments. True if they were whole."""
        text = self._text
        before, _, after = form.head.partition("NAME")
        if before and not (yield from text.accept_words(words(before)[0])):
            return False
        yield from text.accept_words(before.removeprefix(words(before)[0]) if before else "")
        yield from text.skip_space()
        if not (name := (yield from text.take_while(NAME))):
            return False
        if form.id_marker and (yield from text.accept(form.id_marker)):
            yield from text.take_while(NAME)
        opened = yield from text.accept_words(after)
        ends = tuple(dict.fromkeys(words(form.tail) + words(form.closing)))
        if form.notation:
            whole = opened or not words(after)
            return whole and (yield from self._pairs(name, form, ends))
        return (yield from self.json_arguments(name, ends))

    def _pairs(self, name: str, form: ToolFormat, ends: tuple[str, ...]) -> Reading[bool]:
        """Read keys and values, up to one of the `ends`."""
        text, parts, notation, count = self._text, self._parts, form.notation, 0

        def begin(piece: str) -> None:
            if not count:
                parts.begin_call(name)
            parts.add_arguments(piece)
            text.drain()

        def begin_pair(key: str) -> None:
            begin(f"{', ' if count else '{'}{key}: ")

        if isinstance(notation, Tags):
            tagged = TaggedReader(text, form, self._functions.get(name, {}), ends, self._enforced)
            pair = partial(tagged.pair, begin_pair, parts.add_arguments)
        else:
            assert notation
            pair = partial(self._literal_pair, notation, begin_pair)
        while (yield from text.skip_space()):
            if (yield from text.sees(*ends)):
                begin("}" if count else "{}")
                return True
            if not (yield from pair()):
                break
            count += 1
        return False

    def _literal_pair(self, notation: Literals, begin: Sink) -> Reading[bool]:
        literals = LiteralReader(self._text, notation.quote, loose=not notation.quote)
        if not (key := (yield from literals.key(notation.assign))):
            return False
        begin(key)
        if not (yield from literals.copy(self._parts.add_arguments)):
            return False
        yield from self._text.drop(",")
        return True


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
