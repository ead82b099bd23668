"""Schemas as pydantic and zod write them. The JSON Schema library and pydantic are the judges."""

import enum
import ipaddress
import json
import pathlib
import uuid
from datetime import date
from fractions import Fraction
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer
from pydantic import BaseModel, Field

from octavo.core.validation import InvalidValue
from octavo.frontend.grammars.lark import json_rule

BYTES = LLTokenizer("byte")
V4, V1 = "a8098c1a-f86e-41da-bd1a-00112444be1e", "a8098c1a-f86e-11da-bd1a-00112444be1e"


def compiled(schema, **options):
    return LLMatcher(BYTES, f"start: {json_rule(schema, **options)}", log_level=0)


def assert_allows_just_the_valid(schema, values, is_valid):
    start = compiled(schema)
    assert start.get_error() == ""

    def allows(value):
        matcher = start.deep_copy()
        return matcher.consume_tokens(list(json.dumps(value).encode())) and matcher.is_accepting()

    valid = list(filter(is_valid, values))
    assert list(filter(allows, values)) == valid and 0 < len(valid) < len(values)


class Colour(str, enum.Enum):
    red = "red"
    blue = "blue"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    coat: Literal["black"] = "black"


class Tabby(BaseModel):
    kind: Literal["cat"] = "cat"
    coat: Literal["tabby"] = "tabby"
    age: int


class Tree(BaseModel):
    kind: Literal["tree"] = "tree"
    child: Annotated["Tree | Cat", Field(discriminator="kind")]


CAT, TABBY = Cat().model_dump(), Tabby(age=1).model_dump()


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        (pathlib.Path, ["a/b", 1]),
        (pydantic.SecretStr, ["a", None]),
        (bytes, ["a", 1]),
        (pydantic.UUID4, [V4, V1, "a"]),
        (pydantic.IPvAnyAddress, ["10.0.0.1", "::1", "1::", "1:2::8", "1.2.3.256", "1::2::3"]),
        (ipaddress.IPv4Network, ["10.0.0.0/8", "10.0.0.0/33"]),
        (pydantic.Base64Bytes, ["YQ==", "YWJj", "Y"]),
        (Fraction, ["-1/3", 2, "a"]),
        (dict[Colour, int], [{}, {"blue": 1}, {"red": 1, "blue": 2}, {"pink": 1}, {"red": "a"}]),
        (dict[enum.IntEnum("Level", "low high"), int], [{"1": 1}, {"3": 1}]),
        (Annotated[dict[Colour, int], Field(min_length=1)], [{"red": 1}, {}, {"pink": 1}]),
        (dict[uuid.UUID, int], [{V1: 1}, {"a": 1}, {V1: "a"}]),
        (dict[date, int], [{"2024-12-31": 1}, {"2024-11-31": 1}]),
        (dict[pydantic.constr(max_length=2), int], [{"ab": 1}, {"abc": 1}, {"a": []}]),
        (set[Colour], [[], ["blue", "red"], ["pink"]]),
        (
            Tree,
            [
                {"kind": "tree", "child": {"kind": "tree", "child": CAT}},
                {"kind": "tree", "child": {}},
            ],
        ),
        (
            Annotated[
                Annotated[Cat | Tabby, Field(discriminator="coat")] | Tree,
                Field(discriminator="kind"),
            ],
            [CAT, TABBY, {"kind": "cat"}, {"coat": "black"}, TABBY | {"age": "x"}],
        ),
    ],
)
def test_pydantic(kind, values):
    adapter = pydantic.TypeAdapter(kind)

    def is_valid(value):
        try:
            adapter.validate_json(json.dumps(value))
        except pydantic.ValidationError:
            return False
        return True

    assert_allows_just_the_valid(adapter.json_schema(), values, is_valid)


def string(pattern, **others):
    return {"type": "string", "pattern": pattern, **others}


def record(keys, **others):
    values = {"type": "boolean"}
    return {"type": "object", "propertyNames": keys, "additionalProperties": values, **others}


def tagged(tag):
    return {"type": "object", "properties": {"k": tag}, "required": ["k"]}


# The shapes are those of zod 3 and 4, and the last that of pydantic 2.12's Decimal.
@pytest.mark.parametrize(
    ("schema", "values"),
    [
        ({"anyOf": [{"not": {}}, {"type": "boolean"}]}, [True, None]),
        ({"type": "object", "properties": {"never": {"not": {}}}}, [{}, {"never": 1}]),
        (record({"type": "string"}), [{"a": True}, {"a": 1}]),
        (record({"enum": ["a", "b"]}, required=["a", "b"]), [{"a": True, "b": True}, {"a": True}]),
        (record(string(r"^-?\d+$")), [{"-1": True, "2": False}, {"a": True}, {"1": 1}]),
        (
            record({"anyOf": [{"type": "string", "const": "a.b"}, string(r"^x\d$")]}),
            [{"a.b": True, "x1": True}, {"aab": True}],
        ),
        (string("^[0-9a-z]+$", format="cuid2"), ["a1", "A"]),
        (string(r"^(?=.*[A-Z])(?=.*\d)[^)]{3}$"), ["A1b", "1bA", "Abc", "a1b", "A1bb", "A1)"]),
        (
            string(r"^(?!\.)(?!.*\.\.)[a-z.]*[a-z]@[a-z]+\.[a-z]{2,}$", format="email"),
            ["a.b@c.de", ".a@c.de", "a..b@c.de"],
        ),
        (
            string(
                r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?"
                r"(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$",
                format="duration",
            ),
            ["P1W", "P1Y2M3DT4H5M6S", "PT5M", "P", "P1DT", "P1W2D", "P1D2Y"],
        ),
        ({"type": "number", "minimum": -3.4e38, "maximum": 3.4e38}, [1.5, -7, 1e39, "1"]),
        (
            {"oneOf": [tagged({"const": 1}), tagged({"enum": [2, "a"]})]},
            [{"k": 1}, {"k": "a"}, {"k": 3}],
        ),
        ({"items": {"type": "boolean"}, "uniqueItems": True}, [[True, False], [True, True]]),
        (
            {"items": {"enum": list("abcde")}, "uniqueItems": True, "minItems": 2},
            [list("edcba"), list("ca"), list("a"), list("aba")],
        ),
        ({"anyOf": [{"type": "number"}, string(r"^(?!^[-+.]*$)\d*\.?\d*$")]}, [1.5, "."]),
    ],
)
def test_zod(schema, values):
    assert_allows_just_the_valid(schema, values, jsonschema.Draft202012Validator(schema).is_valid)


def test_a_property_may_have_a_keywords_name():
    names = "not", "format", "propertyNames", "uniqueItems", "discriminator"
    schema = {"type": "object", "properties": {name: {"const": {"not": {}}} for name in names}}
    values = [{name: value} for name in names for value in ({"not": {}}, {})]
    assert_allows_just_the_valid(schema, values, jsonschema.Draft202012Validator(schema).is_valid)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"not": {"type": "null"}}, "not"),
        ({"items": {"type": "string"}, "uniqueItems": True}, "make the set a list"),
        ({"oneOf": [tagged({"const": 1}), tagged({"enum": [1.0, 2]})]}, "oneOf"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        (record(string("^a", maxLength=2)), "propertyNames"),
        (string("^(?!a)."), "look-around"),
        (string("^(?=a).|b"), "look-around"),
    ],
)
def test_what_cannot_be_enforced_is_refused_unless_lenient(schema, cause):
    try:
        error = compiled(schema).get_error()
    except InvalidValue as refusal:
        error = str(refusal)
    assert cause in error
    assert compiled(schema, lenient=True).get_error() == ""


def test_references_that_multiply_are_refused():
    levels = {str(i): {"anyOf": [{"$ref": f"#/$defs/{i + 1}"}] * 2} for i in range(60)}
    schema = {"$defs": levels | {"60": {"const": "a"}}, "propertyNames": {"$ref": "#/$defs/0"}}
    with pytest.raises(InvalidValue, match="multiply"):
        json_rule(schema)
