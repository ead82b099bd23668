"""Gives a value that was written as bare text the type that the tool's schema asks for."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from octavo.frontend.grammars.schemas import References, Unenforceable
from octavo.frontend.parsers.literals import KEYWORDS, LiteralReader, escaped, scalar
from octavo.frontend.parsers.scanner import Scanner, Sink

Types = frozenset[str]
"""JSON Schema's names of types. Where it has "number", it has "integer" too."""

ALL_TYPES: Types = frozenset(["string", "integer", "number", "boolean", "null", "array", "object"])
CONTAINERS = {"[": "array", "{": "object"}

_TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean"}
_TYPE_NAMES |= {list: "array", dict: "object", type(None): "null"}
_MOST_STEPS = 2000
_LONGEST_SCALAR = 400


def type_of(value: Any) -> str:
    return _TYPE_NAMES[type(value)]


def own_types(schema: Mapping[str, Any]) -> Types:
    """The types that a schema allows by its own keywords, with no look at those it refers to."""
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    named = schema.get("type") if listed is None else list(map(type_of, listed))
    types = ALL_TYPES.intersection([named] if isinstance(named, str) else named or ()) or ALL_TYPES
    types |= {"null"} if schema.get("nullable") is True else set()  # OpenAPI's way.
    return types | {"integer"} if "number" in types else types


class Expected(NamedTuple):
    """What a function allows for one argument. Any type, if its schema does not say."""

    types: Types = ALL_TYPES
    listed: Sequence[Any] = ()
    """The values that the schema names."""


def expected(parameters: Mapping[str, Any], key: str) -> Expected:
    references = References(dict(parameters), _MOST_STEPS)

    def parts(schema: Any) -> list[dict[str, Any]]:
        found = list(references.alternatives(schema))
        inner = (part for each in found for part in each.get("allOf", ()))
        return found + [each for part in inner for each in parts(part)]

    try:
        objects = [parameters, *parts(parameters)]
        schemas = [each["properties"][key] for each in objects if key in each.get("properties", ())]
        schemas = schemas or [parameters.get("additionalProperties", True)]
        schemas = [each for schema in schemas for each in (schema, *parts(schema))]
        schemas = [each for each in schemas if isinstance(each, dict)]
        stated = [types for types in map(own_types, schemas) if types != ALL_TYPES]
        listed = [value for each in schemas for value in each.get("enum", [each.get("const")])]
    except (Unenforceable, TypeError, ValueError, AttributeError, LookupError, RecursionError):
        return Expected()  # The schema of a tool that is not strict has never been checked.
    return Expected(frozenset().union(*stated) or ALL_TYPES, listed)


class BareValue:
    """Turns the text of a value into JSON as it arrives. Text that fits no other type is a string.

    Text is held back only while it may yet turn out to be of another type.
    """

    def __init__(self, allowed: Expected, sink: Sink) -> None:
        self._types, self._listed = allowed
        self._sink = sink
        self._held: list[str] | None = []
        self._start = ""

    def add(self, text: str) -> None:
        if self._held is not None:
            self._held.append(text)
            self._start = (self._start + text[:_LONGEST_SCALAR])[:_LONGEST_SCALAR]
            if not self._may_be_other():
                self._release()
        else:
            self._sink(escaped(text))

    def end(self, complete: bool) -> None:
        """A value that is not `complete` is left open, so that nobody takes it for the whole."""
        if complete and self._held is not None and (typed := self._typed("".join(self._held))):
            self._sink(typed)
            return
        self._release()
        self._sink('"' if complete else "")

    def _release(self) -> None:
        if self._held is not None:
            self._sink('"' + escaped("".join(self._held)))
            self._held = None

    def _may_be_other(self) -> bool:
        """False only if `_typed` would find nothing, whatever follows."""
        start = self._start.strip().lower()
        if "string" not in self._types or not start:
            return self._types != {"string"}
        if start[0] in CONTAINERS:
            return CONTAINERS[start[0]] in self._types
        if start[0] in "-0123456789":
            return "integer" in self._types and not start.strip("+-.e0123456789")
        return any(keyword.startswith(start) for keyword in KEYWORDS) and self._types != {"string"}

    def _typed(self, text: str) -> str | None:
        word = text.strip()
        if text in self._listed:
            return None
        if word[:1] in CONTAINERS:
            return _container(word) if CONTAINERS[word[0]] in self._types else None
        written = scalar(word)
        if "string" not in self._types:
            return written or _json_string(word)
        kind = {"true": "boolean", "false": "boolean", "null": "null"}.get(written or "")
        kind = kind or ("integer" if word.lstrip("-").isdigit() else "number")
        return written if kind in self._types and word != "none" else None


def _container(text: str) -> str | None:
    """The JSON of a text that is one array or object, in JSON or in Python."""
    try:
        msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        if "'" not in text:  # Or "[todo]" would be a list.
            return None
        scanner, pieces = Scanner(), list[str]()
        scanner.feed(text, last=True)
        try:
            next(LiteralReader(scanner).copy(pieces.append))
        except StopIteration as read:
            return "".join(pieces) if read.value and not scanner.rest() else None
    return text


def _json_string(text: str) -> str | None:
    try:
        msgspec.json.decode(text, type=str)
    except (msgspec.DecodeError, RecursionError):
        return None
    return text
