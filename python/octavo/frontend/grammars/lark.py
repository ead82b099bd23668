"""Every kind of constraint in llguidance's dialect of Lark, where they can be nested."""

import json
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from octavo.core.structured_outputs import StructuredOutputsParams
from octavo.core.validation import InvalidValue

MAX_GRAMMAR_CHARACTERS = 1 << 18

WHITESPACE = r"[ \t]{1,2}|[ \t]?\r?\n\n?[ \t]{0,20}"
"""Between the tokens of JSON: room to indent, but not for a model to pad until `max_tokens`."""

# The keywords whose values are schemas: by name, or one or several in a row.
_NAMED_SCHEMAS = "properties", "patternProperties", "$defs", "definitions"
_PLAIN_SCHEMAS = "items", "prefixItems", "additionalProperties", "anyOf", "oneOf"


def grammar_of(params: StructuredOutputsParams) -> str:
    if params.regex is not None:
        check_text(params.regex)
        return f"start: /{regex_to_lark(params.regex, 'dw')}/" if params.regex else 'start: ""'
    if params.choice is not None:
        return f"start: CHOICE\nCHOICE: {' | '.join(map(literal, params.choice))}"
    if params.grammar is not None:
        check_text(params.grammar)
        try:
            return any_to_lark(params.grammar.removeprefix("\ufeff").replace("\r\n", "\n"))
        except Exception as error:  # The converter raises plain `Exception`.
            raise refusal(f"it has no Lark rule `start:`, and as GBNF: {error}") from None
    schema = {"type": "object"} if params.json is None else params.json
    whitespace = None if params.disable_any_whitespace else params.whitespace_pattern or WHITESPACE
    return f"start: {json_rule(schema, whitespace, params.disable_additional_properties)}"


def json_rule(
    schema: dict[str, Any] | str, whitespace: str | None = WHITESPACE, closed: bool = False
) -> str:
    """An expression for the JSON values that a schema allows."""
    # These replace the schema's own options, which could ask for keywords to be ignored.
    options = {"whitespace_pattern": whitespace} if whitespace else {"whitespace_flexible": False}
    try:
        root = json.loads(schema.removeprefix("\ufeff")) if isinstance(schema, str) else schema
        if not isinstance(root, dict):
            raise TypeError("it must be an object")
        root = _closed(root) if closed else root
        return "%json " + json.dumps(root | {"x-guidance": options}, allow_nan=False)
    except (ValueError, TypeError, RecursionError) as error:
        raise refusal(f"cannot read the JSON schema: {error}") from None


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def nested(grammar: str) -> str:
    """An expression for a whole grammar, whose rule names stay its own."""
    return f"%lark {{\n{grammar}\n}}"


def check_text(grammar: str) -> None:
    if len(grammar) > MAX_GRAMMAR_CHARACTERS:
        raise refusal(
            f"it has {len(grammar)} characters, and the limit is {MAX_GRAMMAR_CHARACTERS}"
        )
    try:
        grammar.encode()
    except UnicodeError:
        raise refusal("it holds a lone surrogate; send valid Unicode") from None


def refusal(reason: str) -> InvalidValue:
    return InvalidValue(f"the constraint cannot be enforced: {reason}", "structured_outputs")


def _closed(schema: Any) -> Any:
    """The schema, with no keys allowed in an object but those that it lists."""
    if isinstance(schema, list):
        return list(map(_closed, schema))
    if not isinstance(schema, dict):
        return schema
    closed = schema | {key: _closed(schema[key]) for key in _PLAIN_SCHEMAS if key in schema}
    for key in _NAMED_SCHEMAS:
        if isinstance(schema.get(key), dict):
            closed[key] = {name: _closed(each) for name, each in schema[key].items()}
    combined = schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"}  # Those may list more keys.
    if schema.keys() & {"properties", "patternProperties"} and not combined:
        closed.setdefault("additionalProperties", False)
    return closed
