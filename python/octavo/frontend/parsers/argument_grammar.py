"""The grammar of a call's arguments, from their JSON schema, in the model's own notation.

llguidance knows only JSON. So objects whose keys are not in JSON's quotes, and strings that are not
escaped, get rules here, and every value that is written as in JSON is left to llguidance.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from llguidance import regex_to_lark

from octavo.frontend.grammars.lark import json_rule, literal, reading_schema
from octavo.frontend.grammars.patterns import format_pattern
from octavo.frontend.grammars.schemas import Schema
from octavo.frontend.parsers.notations import Literals, Notation, Tags
from octavo.frontend.parsers.rules import ANY_TEXT, Rules, without
from octavo.frontend.parsers.shapes import Shapes
from octavo.frontend.parsers.typed_values import CONTAINERS, Types, own_types

_FREE_KEY = r"/[A-Za-z0-9_][A-Za-z0-9_.\-]*/"
_NOTHING = '/a/ & "b"'


class Arguments(NamedTuple):
    """The JSON schema of a function's arguments."""

    schema: Mapping[str, Any]
    strict: bool = True
    """Whether to refuse a schema that cannot be enforced in full, or enforce what can be."""


ANY_ARGUMENTS = Arguments({"type": "object"})


def arguments_rule(rules: Rules, notation: Notation | None, arguments: Arguments) -> str:
    """An expression for what stands between a call's head and its tail."""
    schema = dict(arguments.schema)
    if notation is None:
        return json_rule(schema, closed=True, lenient=not arguments.strict)
    with reading_schema():
        return _Writer(rules, notation, Shapes(schema, arguments.strict)).arguments()


class _Writer:
    """Writes the rules for one function. A method gives "" if no value fits its schema."""

    def __init__(self, rules: Rules, notation: Notation, shapes: Shapes) -> None:
        self._rules = rules
        self._notation = notation
        self._shapes = shapes
        self._values: dict[str, str] = {}

    def arguments(self) -> str:
        options = []
        for shape in self._shapes.of(self._shapes.root):
            if (listed := self._shapes.listed(shape)) is None:
                options.append(self._pairs(shape))
            else:
                options += [self._exactly(self._notation.write(each)) for each in listed]
        return self._either(options) or self._shapes.refuse("no arguments can satisfy it")

    def _pairs(self, shape: Schema) -> str:
        """An object's keys and values, without brackets."""
        rules, notation = self._rules, self._notation
        self._shapes.check(shape, "object")
        required = shape.get("required", [])
        others = shape.get("additionalProperties", True)
        properties = dict.fromkeys(required, others) if not shape.get("properties") else {}
        properties |= shape.get("properties", {})
        properties |= {key: others for key in required if key not in properties}
        if isinstance(notation, Tags):
            keys, comma, lead = list(properties), "", rules.exactly(notation.before_key)
            spell: Callable[[str], str] = literal
            free = ""
        else:
            keys, comma, lead = notation.ordered(properties), literal(notation.comma), ""
            spell, free = lambda key: rules.exactly(notation.key(key)), literal(notation.assign)
        # Built from the end: `first` has no comma before its first pair, and `rest` has.
        first = rest = literal("")
        if value := self._value(others):
            unlisted = f" & ~({' | '.join(map(literal, keys))})" if keys else ""
            pair = f"{lead} {rules.terminal(f'({_FREE_KEY}{unlisted}) {free}')} {value}"
            rest = rules.rule(f"({comma} {pair})*")
            first = rules.rule(f"({pair} {rest})?")
        for key in reversed(keys):
            value = self._value(properties[key])
            pair = f"{lead} {spell(key)} {value} {rest}"
            if key in required and not value:
                return ""
            if key in required:
                first, rest = rules.rule(pair), rules.rule(f"{comma} {pair}")
            elif value:
                first, rest = (
                    rules.rule(f"{pair} | {first}"),
                    rules.rule(f"{comma} {pair} | {rest}"),
                )
        return first

    def _value(self, schema: Any) -> str:
        """All that follows a key. A schema may hold itself, so its rule is named first."""
        if not (shapes := self._shapes.of(schema, roughly=True)):
            return ""
        if (key := json.dumps(schema)) not in self._values:
            name = self._values[key] = self._rules.new_name()
            types = frozenset().union(*map(own_types, shapes))
            if self._is_json(types):
                options = [self._json(schema)]
            else:
                options = [self._shape(each, types) for each in self._shapes.of(schema)]
            self._rules.define(name, self._either(options) or self._rules.terminal(_NOTHING))
        return self._values[key]

    def _is_json(self, types: Types) -> bool:
        """Whether the notation writes all values of these types as JSON does."""
        if isinstance(self._notation, Tags):
            return "string" not in types
        own = {"string", "array", "object"} if self._notation.quote else {"boolean", "null"}
        return types.isdisjoint(own)

    def _shape(self, shape: Schema, all_types: Types) -> str:
        notation, types = self._notation, own_types(shape)
        if (listed := self._shapes.listed(shape)) is not None:
            return self._either([self._constant(each) for each in listed])
        as_json = sorted(each for each in types if self._is_json(frozenset([each])))
        options = [self._json(shape | {"type": as_json})] if as_json else []
        for kind in sorted(types.difference(as_json)):
            if kind == "string":
                options.append(self._string(shape, all_types))
            elif kind == "object":
                options += [f'"{{" {pairs} "}}"' for pairs in [self._pairs(shape)] if pairs]
            elif kind == "array" and isinstance(notation, Literals):
                options.append(self._array(shape, literal(notation.comma)))
            else:
                options += map(self._constant, [None] if kind == "null" else [True, False])
        return self._either(options)

    def _constant(self, value: Any) -> str:
        notation, text = self._notation, self._notation.value(value)
        if isinstance(notation, Literals):
            return self._exactly(text)
        before = notation.before_text if isinstance(value, str) else notation.before_json
        before = before or notation.before_text
        pieces = before, text[len(before) : -len(notation.end)], notation.end
        return " ".join(map(self._rules.exactly, pieces))

    def _json(self, schema: Any) -> str:
        rules, tags = self._rules, self._notation
        rule = rules.rule(
            json_rule(self._shapes.standalone(schema), lenient=not self._shapes.strict)
        )
        if isinstance(tags, Literals):
            return rule
        before = tags.before_json or tags.before_text
        return f"{rules.exactly(before)} {rule} {rules.exactly(tags.end)}"

    def _string(self, shape: Schema, all_types: Types) -> str:
        rules, notation = self._rules, self._notation
        self._shapes.check(shape, "string")
        patterns = [
            each["pattern"] for each in (shape, *shape.get("allOf", ())) if "pattern" in each
        ]
        patterns += filter(None, [format_pattern(shape.get("format", ""))])
        limits = list(map(_search, patterns))
        if shape.keys() & {"minLength", "maxLength"}:
            most = int(shape["maxLength"]) if "maxLength" in shape else ""
            limits.append(f"/(?s:.){{{int(shape.get('minLength', 0))},{most}}}/")
        if isinstance(notation, Literals):
            text = " & ".join([without(notation.quote), *limits])
            return f"{rules.exactly(notation.quote)} {rules.text_through(notation.quote, text)}"
        if not notation.before_json:  # What begins like an array or object would be read as one.
            brackets = "".join(each for each, kind in CONTAINERS.items() if kind in all_types)
            limits += [rf"~/\s*[{re.escape(brackets)}](?s:.*)/"] if brackets else []
        # Qwen may write an empty string with one line break, not two.
        end = notation.end.rstrip() if limits else notation.end.strip()
        text = " & ".join([without(end.strip()), *limits]) if limits else ANY_TEXT
        after = rules.exactly(notation.end[len(notation.end.rstrip()) :])
        return f"{rules.exactly(notation.before_text)} {rules.text_through(end, text)} {after}"

    def _array(self, shape: Schema, comma: str) -> str:
        self._shapes.check(shape, "array")
        least, most = int(shape.get("minItems", 0)), shape.get("maxItems")
        fixed = list(map(self._value, shape.get("prefixItems", ())))[:most]
        item = self._value(shape.get("items", True))
        if "" in fixed:
            fixed, item = fixed[: fixed.index("")], ""
        most = most if item else len(fixed)
        if most is not None and most < least:
            return ""
        if not fixed and most != 0:
            fixed = [item]
        more = ""
        if most is None or most > len(fixed):
            bound = "" if most is None else int(most) - len(fixed)
            more = f"({comma} {item}){{{max(least - len(fixed), 0)},{bound}}}"
        for index, each in reversed(list(enumerate(fixed))):
            more = f"({comma if index else ''} {each} {more}){'' if index < least else '?'}"
        return f'"[" {more} "]"'

    def _exactly(self, text: str) -> str:
        return self._rules.exactly(text) or literal("")

    @staticmethod
    def _either(options: list[str]) -> str:
        return f"({' | '.join(filter(None, options))})" if any(options) else ""


def _search(pattern: str) -> str:
    """A terminal's expression for texts in which a schema's `pattern` is found."""
    bare = re.sub(r"\\.|\[(?:\\.|[^\]\\])*\]", "", pattern)
    before, after = ("" if anchor in bare else ANY_TEXT for anchor in "^$")
    return f"({before} /{regex_to_lark(pattern, 'dw')}/ {after})" if pattern else ANY_TEXT
