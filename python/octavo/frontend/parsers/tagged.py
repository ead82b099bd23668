"""Reads arguments that are written in tags.

Tags escape nothing, so only what follows one can tell whether it is part of a value. Unless a
grammar is enforced, a model may also forget a closing tag. The value then ends before an argument
that the call still lacks, or at the call's end if another call or nothing follows.
"""

from collections.abc import Mapping
from typing import Any

from octavo.frontend.parsers.formats import ToolFormat
from octavo.frontend.parsers.literals import LiteralReader
from octavo.frontend.parsers.notations import Tags, json_text
from octavo.frontend.parsers.reasoning import MUSE_CHANNELS
from octavo.frontend.parsers.scanner import Reading, Scanner, Sink, none_of, words
from octavo.frontend.parsers.typed_values import CONTAINERS, BareValue, Expected, expected

_LONGEST_KEY = 128


class TaggedReader:
    """Reads the arguments of one call. `ends` are the words that may follow the last."""

    def __init__(
        self,
        text: Scanner,
        form: ToolFormat,
        schema: Mapping[str, Any],
        ends: tuple[str, ...],
        enforced: bool,
    ) -> None:
        assert isinstance(form.notation, Tags)
        self._text = text
        self._tags = tags = form.notation
        self._schema = schema
        self._followers = words(tags.before_key)[0], *ends
        self._given: set[str] = set()
        self._closers = tags.end.rstrip(), tags.end.strip()
        line = "\n" if tags.end.endswith("\n") else ""
        self._next_key = line + tags.before_key
        self._next_call = line + form.tail + form.between + form.head.partition("NAME")[0]
        last_call = line + form.tail + form.closing
        unclosed = () if enforced else (self._next_key, self._next_call, last_call)
        self._markers = *self._closers, *unclosed

    def pair(self, begin: Sink, sink: Sink) -> Reading[bool]:
        """Pass a key's JSON to `begin`, and its value's to `sink`. True if they were whole."""
        text, tags = self._text, self._tags
        for word in words(tags.before_key):
            if not (yield from text.accept_words(word)):
                return False
        key = (yield from text.take_while(none_of(tags.before_text[0] + "<\n"))).strip()
        types, listed = expected(self._schema, key)
        either = words(tags.before_text), words(tags.before_json or tags.before_text)
        for of_text, of_json in zip(*either, strict=True):
            yield from text.skip_space()
            if not (found := (yield from text.accept(of_text, of_json))):
                return False
            if of_text != of_json:  # The model's word counts as far as the schema allows.
                types = (types & {"string"} if found == of_text else types - {"string"}) or types
        if tags.before_text.endswith("\n"):
            yield from text.accept("\n")
        self._given.add(key)
        begin(json_text(key))
        if "string" not in types and CONTAINERS.get((yield from text.skip_space())) in types:
            return (yield from self._container(sink))
        return (yield from self._bare_value(Expected(types, listed), sink))

    def _container(self, sink: Sink) -> Reading[bool]:
        text = self._text
        if not (yield from LiteralReader(text).copy(sink)):
            return False
        return (yield from text.drop(self._tags.end)) or bool(
            (yield from text.sees(*self._followers))
        )

    def _bare_value(self, allowed: Expected, sink: Sink) -> Reading[bool]:
        text, value = self._text, BareValue(allowed, sink)
        value.add(text.drain())
        while found := (yield from text.copy_until(self._markers, value.add)):
            if (yield from self._ends_value(found)):
                break
            text.take(len(found) if found in self._closers else 1)
            value.add(text.drain())
        text.take(len(found) if found in self._closers else 0)
        value.end(complete=bool(found))
        text.drain()
        return bool(found)

    def _ends_value(self, marker: str) -> Reading[bool]:
        """Whether the marker that comes next is no part of the value."""
        text = self._text
        if marker in self._closers:
            return (yield from text.sees_after_space(*self._followers, offset=len(marker)))
        if marker == self._next_key:
            key, listed = (yield from self._key_at(len(marker))), self._schema.get("properties")
            return isinstance(listed, dict) and key in listed and key not in self._given
        if marker == self._next_call:
            return True
        # Muse's calls are each in a message, whose end follows.
        return (yield from text.sees_after_space(*MUSE_CHANNELS.ends, offset=len(marker)))

    def _key_at(self, offset: int) -> Reading[str | None]:
        """The key that begins so far ahead, if one does."""
        key, after = "", self._tags.before_text[0]
        while (character := (yield from self._text.peek(offset + len(key)))) != after:
            if character in "<\n" or len(key) == _LONGEST_KEY:
                return None
            key += character
        return key
