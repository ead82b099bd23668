"""Every kind of constraint in llguidance's dialect of Lark, where they can be nested."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from octavo.core.structured_outputs import StructuredOutputsParams
from octavo.core.validation import InvalidValue
from octavo.frontend.grammars import schemas

MAX_GRAMMAR_CHARACTERS = 1 << 18

WHITESPACE = r"[ \t]{1,2}|[ \t]?\r?\n\n?[ \t]{0,20}"
"""The space allowed within JSON: enough to indent, but not to pad until `max_tokens`."""


def grammar_of(params: StructuredOutputsParams) -> str:
    """The Lark grammar for a regex, a choice, a grammar or a JSON schema."""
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
    schema: dict[str, Any] | str,
    whitespace: str | None = WHITESPACE,
    closed: bool = False,
    lenient: bool = False,
) -> str:
    """An expression for the JSON values that a schema allows.

    If `lenient`, a keyword that cannot be enforced is passed over, and not refused.
    """
    # These replace the schema's own options, which could ask for keywords to be ignored.
    spacing = {"whitespace_pattern": whitespace} if whitespace else {"whitespace_flexible": False}
    options = {"x-guidance": {**spacing, "lenient": lenient}}
    with reading_schema():
        root = json.loads(schema.removeprefix("\ufeff")) if isinstance(schema, str) else schema
        if not isinstance(root, dict):
            raise TypeError("it must be an object")
        text = json.dumps(schemas.closed(root) if closed else root, allow_nan=False)
        check_size(len(text))
        return "%json " + json.dumps(schemas.enforceable(text, lenient) | options)


@contextmanager
def reading_schema() -> Iterator[None]:
    """Turn whatever a malformed JSON schema raises into a refusal."""
    try:
        yield
    except InvalidValue:
        raise
    except schemas.Unenforceable as error:
        raise refusal(str(error)) from None
    except (ValueError, TypeError, AttributeError, KeyError, RecursionError) as error:
        raise refusal(f"cannot read the JSON schema: {error}") from None


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def nested(grammar: str) -> str:
    """An expression for a whole grammar, whose rule names stay its own."""
    return f"%lark {{\n{grammar}\n}}"


def check_size(characters: int) -> None:
    if characters > MAX_GRAMMAR_CHARACTERS:
        raise refusal(f"it is over the limit of {MAX_GRAMMAR_CHARACTERS} characters; shorten it")


def check_text(grammar: str) -> None:
    check_size(len(grammar))
    try:
        grammar.encode()
    except UnicodeError:
        raise refusal("it holds a lone surrogate; send valid Unicode") from None


def refusal(reason: str) -> InvalidValue:
    return InvalidValue(f"the constraint cannot be enforced: {reason}", "structured_outputs")
