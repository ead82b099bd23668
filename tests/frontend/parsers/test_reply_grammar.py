"""All that a reply's grammar allows must parse to valid calls, the family's own among them."""

import json
import random
from functools import cache
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer

from octavo.core.validation import InvalidValue
from octavo.frontend.parsers import formats
from octavo.frontend.parsers.argument_grammar import ANY_ARGUMENTS, Arguments
from octavo.frontend.parsers.grammar import ReplyGrammar
from octavo.frontend.parsers.parser import ReplySyntax
from octavo.frontend.parsers.reasoning import THINK, Place
from octavo.frontend.parsers.rules import special_tokens
from octavo.frontend.tokenization.tokenizer import Tokenizer
from tests.frontend.parsers.families import FAMILIES, byte_tokenizer, parse
from tests.frontend.parsers.test_families import ARGUMENTS, SCHEMAS, calling, reply_to


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"]
    size: int = pydantic.Field(ge=1, le=9)


class Branch(pydantic.BaseModel):
    kind: Literal["branch"]
    parts: list["Leaf | Branch"] = pydantic.Field(max_length=1)


class Plan(pydantic.BaseModel):
    note: str | None = pydantic.Field(None, max_length=5)
    tree: Leaf | Branch = pydantic.Field(discriminator="kind")
    code: str = pydantic.Field(pattern=r"^[A-Z]{2}\d$")
    mode: Literal["none", "1", 2] | None = None
    pair: tuple[bool, Literal["a b"]] | None = None
    names: Literal["all"] | list[Literal["x", "y"]] = pydantic.Field("all", alias="Names")


HOST = {"ip": {"type": "string", "format": "ipv4"}, "n": {"type": "array", "maxItems": 0}}
STRICT = {
    "plan": Plan.model_json_schema(),
    "plan_host": {"type": "object", "properties": HOST, "required": ["ip"]},
    "now": {"type": "object", "const": {}},
}
each_format = pytest.mark.parametrize("form", formats.TOOL_FORMATS, ids=lambda form: form.names[0])


@cache
def vocabulary_of(tokens):
    tokenizer = Tokenizer(byte_tokenizer(tokens))
    text = tokenizer.hf.backend_tokenizer.to_str()
    return tokenizer, LLTokenizer(text, eos_token=tokenizer.hf.eos_token_id)


class Reply:
    """The grammar of a reply. Unless `tokens` are given, the format's markers are spelled out."""

    def __init__(self, form, functions, tokens=(), forced=True, reasoning=THINK, place=Place.START):
        schemas = {name: each.schema for name, each in functions.items()}
        self.syntax = syntax = ReplySyntax(form.channels or reasoning, place, form, schemas)
        self.tokenizer, vocabulary = vocabulary_of(tuple(tokens))
        grammar = ReplyGrammar(syntax, special_tokens(self.tokenizer, syntax.markers))
        calls = grammar.calls if forced else grammar.text_or_calls
        source = grammar.write(calls(form, functions, several=True))
        self._start = LLMatcher(
            vocabulary, source + '\n%llguidance {"no_forcing": true}', log_level=0
        )
        assert not self._start.is_error(), self._start.get_error()

    def allows(self, text):
        matcher = self._start.deep_copy()
        return matcher.consume_tokens(self.tokenizer.encode(text)) and matcher.is_accepting()

    def sample(self, generator):
        """A random text of the grammar, which leans towards whatever closes something."""
        matcher, tokens = self._start.deep_copy(), []
        likely = set(self.tokenizer.encode('"]}<,\n0[{n')) | self.tokenizer.special_ids
        while not matcher.is_stopped():
            mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
            allowed = np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist()
            (token,) = generator.choices(allowed, [20 if t in likely else 1 for t in allowed])
            assert matcher.consume_token(token), (
                matcher.get_error(),
                self.tokenizer.decode(tokens),
            )
            tokens += [token] * (token != self.tokenizer.hf.eos_token_id)
        return self.tokenizer.decode(tokens)


def own_tokens(form):
    return next((f.tokens.split() for f in FAMILIES.values() if f.tools == form), ())


@pytest.mark.extended
@each_format
def test_all_that_a_grammar_allows_is_valid(form):
    generator, checker = random.Random(1), jsonschema.FormatChecker(["ipv4"])
    for names in ["plan"], STRICT:
        functions = {name: Arguments(STRICT[name]) for name in names}
        reply = Reply(form, functions, own_tokens(form), place=Place.ANSWER)
        for _ in range(8):
            text = reply.sample(generator)
            _, content, calls = parse(reply.syntax, [text])
            assert calls and not content, text
            for name, arguments in calls:
                validator = jsonschema.Draft202012Validator(STRICT[name], format_checker=checker)
                assert validator.is_valid(json.loads(arguments)), text


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("forced", [True, False])
def test_a_grammar_allows_a_turn_as_the_familys_template_writes_it(name, forced):
    family = FAMILIES[name]
    prompt, text = reply_to(name, calling(("edit", ARGUMENTS), ("now", {}), reasoning="WHY")[0])
    if family.tools == formats.HARMONY:
        prompt, text = reply_to(name, calling(("edit", ARGUMENTS), reasoning="WHY")[0])
    place = family.reasoning.place_after(prompt) if family.reasoning else Place.ANSWER
    typed = {name: Arguments({"type": "object"} | schema) for name, schema in SCHEMAS.items()}
    for functions in typed, dict.fromkeys(SCHEMAS, ANY_ARGUMENTS):
        reply = Reply(
            family.tools, functions, family.tokens.split(), forced, family.reasoning, place
        )
        assert reply.allows(text.strip("\n")), text


@each_format
@pytest.mark.parametrize("forced", [True, False])
@pytest.mark.parametrize("spelled", [True, False])
def test_a_grammar_allows_valid_calls_and_no_others(form, forced, spelled):
    tokens = () if spelled else own_tokens(form)
    reply = Reply(form, {"plan": Arguments(STRICT["plan"])}, tokens, forced)
    leaf = {"kind": "leaf", "size": 3}
    least = {"tree": leaf, "code": "AB1"}
    most = {"note": None, "tree": {"kind": "branch", "parts": [leaf]}, "code": "AB1", "mode": 2}
    most |= {"pair": [True, "a b"], "Names": ["x", "y"]}
    good = form.write([("plan", least), ("plan", most)][: 1 + form.parallel])
    assert reply.allows(good) and reply.allows(form.write([("plan", most)]))
    assert reply.allows(reply.syntax.reasoning.around("Hm.") + good)
    if not (forced or spelled or form.channels):
        assert reply.allows(f"\n<think>Hm.</think>\n{good}")
    header = form.channels.answer + form.channels.body if form.channels else ""
    assert reply.allows(header + "Just text.") != forced
    for bad in {"code": ""}, {"tree": leaf | {"size": 10}}, {"extra": 1}, {"pair": [True]}:
        assert not reply.allows(form.write([("plan", least | bad)]))
    assert not reply.allows(form.write([("plan", {"tree": leaf})]))
    assert not reply.allows(form.write([("other", least)]))
    if form.stray_head:
        assert not reply.allows(form.write([("other", least)]).removeprefix(form.opening))


@pytest.mark.parametrize("form", [formats.QWEN_XML, formats.GEMMA4], ids=["tags", "literals"])
@pytest.mark.parametrize(
    "schema",
    [
        {"minProperties": 1},
        {"properties": {"a": {"type": "string", "not": {"const": "b"}}}},
        {"properties": {"a": {"oneOf": [{"type": "string"}, {"type": "string", "maxLength": 1}]}}},
    ],
)
def test_what_cannot_be_enforced_is_refused_only_if_strict(form, schema):
    with pytest.raises(InvalidValue, match="cannot follow"):
        Reply(form, {"f": Arguments(schema)})
    assert Reply(form, {"f": Arguments(schema, False)}).allows(form.write([("f", {"a": "c"})]))


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#"},
        {"properties": 3},
        {"properties": {"a": False}, "required": ["a"]},
        {"properties": {"a": {"$ref": "#/no"}}},
        {"properties": {"a": {"type": "string", "maxLength": "x"}}},
    ],
)
def test_a_malformed_schema_is_refused(schema):
    with pytest.raises(InvalidValue):
        Reply(formats.GEMMA4, {"f": Arguments(schema)})
