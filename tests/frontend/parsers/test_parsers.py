import cProfile
import json
import random
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from octavo.frontend.parsers.formats import (
    DEEPSEEK_V4,
    GEMMA4,
    GLM47,
    GRANITE,
    HARMONY,
    HERMES,
    KIMI,
    LFM2,
    LLAMA,
    MISTRAL,
    MUSE,
    PHI,
    QWEN_XML,
    TOOL_FORMATS,
)
from octavo.frontend.parsers.notations import Tags
from octavo.frontend.parsers.parser import ReasoningSplitter, ReplyParser, ReplySyntax
from octavo.frontend.parsers.reasoning import GEMMA_THOUGHT, HARMONY_CHANNELS, THINK, Place
from tests.frontend.parsers.families import parse

FUNCTIONS = {"f": {}, "g": {}}
ARGS = r'{"q": "é } \" </tool_call> \\", "n": [1, {"m": null}]}'
F, G = f'{{"name": "f", "arguments": {ARGS}}}', '{"name": "g", "arguments": {}}'
BOTH = [("f", ARGS), ("g", "{}")]


def each_format(formats=TOOL_FORMATS):
    return pytest.mark.parametrize("form", formats, ids=lambda form: form.names[0])


def syntax_of(form, functions=FUNCTIONS):
    return ReplySyntax(form.channels or THINK, Place.START, form, functions)


def parse_at_every_cut(syntax, text):
    whole = parse(syntax, [text])
    assert parse(syntax, [*text, ""]) == whole
    for cut in range(len(text)):
        assert parse(syntax, [text[:cut], text[cut:]]) == whole
    return whole


@pytest.mark.parametrize(
    ("form", "text", "content", "calls"),
    [
        (HERMES, f"Hm.\n<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}</tool_call>\n", "Hm.", BOTH),
        (HERMES, f"A <tool_call>{G}</tool_call> B", "A B", BOTH[1:]),
        (HERMES, f"<tool_call>\n{F}", "", BOTH[:1]),
        (HERMES, f'<tool_call>{{"arguments": {ARGS}, "name": "f"}}</tool_call>', "", BOTH[:1]),
        (HERMES, '<tool_call>{"name": "g"}</tool_call>', "", BOTH[1:]),
        (HERMES, '<tool_call>{"name": "g", "arguments": null}</tool_call>', "", BOTH[1:]),
        (HERMES, f'<tool_call>{{"name": "f", "arguments": {json.dumps(ARGS)}}}', "", BOTH[:1]),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a', "", [("f", '{"a')]),
        (LLAMA, f"<|python_tag|>{F}; {G}".replace("arguments", "parameters"), "", BOTH),
        (LLAMA, f'\n{{"type": "function", "name": "f", "parameters": {ARGS}}}\n{G}', "", BOTH),
        (GRANITE, f"<|tool_call|>[{F}, {G}]", "", BOTH),
        (GRANITE, f"<tool_call> [\n{F},\n{G}\n]", "", BOTH),
        (GRANITE, f"[{G}] Done.", " Done.", BOTH[1:]),
        (MISTRAL, f'Hm.[TOOL_CALLS] [{F[:-1]}, "id": "abcdefghi"}}, {G}]', "Hm.", BOTH),
        (MISTRAL, f"[TOOL_CALLS]f[ARGS]{ARGS}[TOOL_CALLS]g[CALL_ID]a1[ARGS]{{}}", "", BOTH),
        (PHI, f"<|tool_call|>[{F}, {G}]<|/tool_call|>", "", BOTH),
        (MISTRAL, "[TOOL_CALLS]g{}", "", BOTH[1:]),
        (HERMES, f"<tool_call>{G[:-2]}\n</tool_call> B", " B", [("g", "{\n")]),
        (KIMI, "<|tool_call_begin|> g:7 <|tool_call_argument_begin|> {}", "", BOTH[1:]),
        (QWEN_XML, "Hm.\n<function=g></function>\n</tool_call> B", "Hm. B", BOTH[1:]),
        (QWEN_XML, "<tool_call><function=g></function><function=g></tool_call>", "", BOTH[1:] * 2),
        (GLM47, "<tool_call>g</tool_call> or {g}", " or {g}", BOTH[1:]),
        (GEMMA4, "<|tool_call>call:f{ a : New York, }", "", [("f", '{"a": "New York"}')]),
        (LFM2, "<|tool_call_start|>[g()] g()", " g()", BOTH[1:]),
        (
            LFM2,
            r"""<|tool_call_start|>[f(a='it\'s \x41\d', b=(1, {'c': None},), c='''"''')]""",
            "",
            [("f", r"""{"a": "it's \u0041\\d", "b": [1, {"c": null}], "c": "\""}""")],
        ),
        # Once a call has begun, what breaks it is content, and its arguments are left open.
        (LFM2, "<|tool_call_start|>[f(a=1, 2)]", " 2)]", [("f", '{"a": 1')]),
        (GEMMA4, '<|tool_call>call:f{a:[<|"|>x<|"|> 2]}', " 2]}", [("f", '{"a": ["x"')]),
        (QWEN_XML, "<function=f><parameter=a>\nrm -r /t", "", [("f", '{"a": "rm -r /t')]),
        (GLM47, "<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value>", "", [("f", '{"a": 1')]),
    ],
)
def test_calls(form, text, content, calls):
    assert parse_at_every_cut(syntax_of(form), text) == ("", content, calls)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        *(({"type": "string"}, text, text) for text in ("12", "null", "[1]", '"a"', "", "\n a\n")),
        ({"type": "string"}, "a</parameter>b\n</parameter> c</parameter>", None),
        ({"type": "integer"}, " 12 ", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "object"}, "{'a': [True, None]}", {"a": [True, None]}),
        ({"type": "array"}, "a, b", "a, b"),
        ({"type": ["string", "null"]}, "nullify", "nullify"),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"type": ["string", "integer"]}, "007", "007"),
        ({"anyOf": [{"type": "string"}, {"type": "array"}]}, "[todo]", "[todo]"),
        ({"anyOf": [{"type": "string"}, {"type": "array"}]}, '["a"]', ["a"]),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": ["None", None]}, "None", "None"),
        ({"type": ["string", "null"]}, "none", "none"),
        ({"$ref": "#/$defs/code"}, "1", "1"),
        ({"allOf": [{"$ref": "#/$defs/code"}]}, "1", "1"),
        ({"$ref": "#/nothing"}, "1", 1),
        ({"type": 3, "anyOf": 4}, "1", 1),
        ({}, "{} or so", "{} or so"),
    ],
)
def test_bare_text_gets_the_type_in_the_schema(schema, text, value):
    functions = {"f": {"properties": {"a": schema}, "$defs": {"code": {"type": "string"}}}}
    call = f"<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>"
    _, content, [(_, arguments)] = parse_at_every_cut(syntax_of(QWEN_XML, functions), call)
    expected = {"a": text if value is None else value}
    assert (content, repr(json.loads(arguments))) == ("", repr(expected))


@each_format([form for form in TOOL_FORMATS if isinstance(form.notation, Tags)])
@pytest.mark.parametrize("missing", range(4))
def test_a_missing_closing_tag_swallows_nothing(form, missing):
    types = {"a": {"type": "string"}, "b": {"type": "array"}, "c": {"type": "integer"}}
    calls = [("f", {"a": "x\ny", "b": [1], "c": 2}), ("f", {"a": "z"})]
    tag, pieces = form.notation.end, form.write(calls).split(form.notation.end)
    gap = "\n" * tag.endswith("\n")
    text = tag.join(pieces[: missing + 1]) + gap + tag.join(pieces[missing + 1 :])
    _, content, read = parse_at_every_cut(syntax_of(form, {"f": {"properties": types}}), text)
    assert (content, [(name, json.loads(each)) for name, each in read]) == ("", calls)


def test_a_value_may_hold_the_tag_of_an_argument_that_cannot_come_next():
    arguments = {"b": 1, "a": "\n<parameter=a>\n<parameter=b>\n<parameter=cd>\n</function>\nx"}
    syntax = syntax_of(QWEN_XML, {"f": {"properties": {key: {} for key in "abc"}}})
    _, _, [(_, read)] = parse_at_every_cut(syntax, QWEN_XML.write([("f", arguments)]))
    assert json.loads(read) == arguments


def test_under_a_grammar_only_the_closing_tag_ends_a_value():
    syntax = replace(syntax_of(QWEN_XML, {"f": {"properties": {"a": {}, "b": {}}}}), enforced=True)
    arguments = {"a": "x\n<parameter=b>\ny"}
    _, _, [(_, read)] = parse(syntax, [QWEN_XML.write([("f", arguments)])])
    assert json.loads(read) == arguments


def test_deepseeks_own_word_on_a_type_counts_where_the_schema_allows_it():
    functions = {"f": {"properties": {"n": {"type": "integer"}, "s": {"type": "string"}}}}
    text = DEEPSEEK_V4.write([("f", {"n": "1", "s": 2, "any": "3", "other": 4})])
    _, _, [(_, arguments)] = parse(syntax_of(DEEPSEEK_V4, functions), [text])
    assert json.loads(arguments) == {"n": 1, "s": "2", "any": "3", "other": 4}


ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
NEXT = "<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("form", "text", "expected"),
    [
        (HARMONY, f"{ANALYSIS}A{NEXT}{ANALYSIS}B{NEXT}{FINAL}C<|return|>", ("A\nB", "C", [])),
        (HARMONY, "<|channel|>final <|constrain|>json<|message|>{}", ("", "{}", [])),
        (
            HARMONY,
            f"<|channel|>commentary<|message|>Hm.{NEXT} to=functions.g{ANALYSIS}{{}}<|call|>",
            ("", "Hm.", BOTH[1:]),
        ),
        (HARMONY, f"<|channel|>commentary to=f json<|message|>{ARGS}", ("", "", BOTH[:1])),
        (HARMONY, "<|channel|>analysis to=python code<|message|>{1}", ("", "to=python {1}", [])),
        (HARMONY, f" to=functions.f{FINAL}oops", ("", "to=functions.f oops", [])),
        (HARMONY, f"{ANALYSIS}A{NEXT}<|channel|>", ("A", "", [])),
        (HARMONY, "No header.", ("", "No header.", [])),
        (HARMONY, "<|channel|>final Hi!", ("", "<|channel|>final Hi!", [])),
        (MUSE, " to=self<|message|>A<|eom|><|start|>assistant<|message|>B", ("A", "B", [])),
        (MUSE, " to=f<|message|><atem:function_calls>?", ("", "<atem:function_calls>?", [])),
    ],
)
def test_messages(form, text, expected):
    assert parse_at_every_cut(syntax_of(form), text) == expected


@pytest.mark.parametrize(
    ("form", "prompt", "begun", "place"),
    [
        (THINK, "What is <think>?[assistant]", "", Place.START),
        (THINK, "[assistant]<think>\n", "", Place.REASONING),
        (THINK, "[assistant]<think>\n\n</think>\n\n", "", Place.ANSWER),
        (THINK, "[assistant]", "<think>Let me", Place.REASONING),
        (THINK, "[assistant]", "<think>Hm.</think>It is", Place.ANSWER),
        (GEMMA_THOUGHT, "<|channel>thought\n<channel|>", "", Place.ANSWER),
        (HARMONY_CHANNELS, f"<|start|>assistant{ANALYSIS}A{NEXT}", "", Place.START),
        (HARMONY_CHANNELS, f"<|start|>assistant{ANALYSIS}", "Let me", Place.REASONING),
        (HARMONY_CHANNELS, f"<|start|>assistant{FINAL}", "It is", Place.ANSWER),
    ],
)
def test_a_reply_starts_where_the_prompt_leaves_it(form, prompt, begun, place):
    assert form.place_after(prompt + begun, begun) == place
    expected = (" so", "", []) if place is Place.REASONING else ("", " so", [])
    assert parse_at_every_cut(ReplySyntax(form, place), " so") == expected


def test_stop_strings_can_begin_only_in_the_text_of_the_first_message_that_is_no_reasoning():
    splitter, before = ReasoningSplitter(HARMONY_CHANNELS, Place.START), f"{ANALYSIS}A{NEXT}{FINAL}"
    pieces = [splitter.feed(character, False) for character in before + "Yes"]
    assert list(map("".join, zip(*pieces, strict=True))) == [before, "Yes"]


@each_format([form for form in TOOL_FORMATS if not form.channels])
@pytest.mark.parametrize(
    "text",
    [
        "",
        " 1 < 2, and <tool_ \n",
        "MARK is a marker.",
        'MARK{"name": 3, "arguments": {}}',
        r'MARK{"name": "\ud800", "arguments": {}}',
        'MARK[{"na',
        '{"name": "Ada", "parameters": {}}',
        '[{"name": "f", "age": 3}, 2]',
        f"For example {F}",
    ],
)
def test_what_is_not_a_call_is_content_to_the_letter(form, text):
    text = text.replace("MARK", form.openers[0])
    assert parse_at_every_cut(ReplySyntax(tools=form, functions={"f": {}}), text) == ("", text, [])


@pytest.mark.parametrize(
    ("thinking", "text", "expected"),
    [
        (False, "<think>\na < b\n</think>\n\nYes. ", ("a < b", "Yes. ", [])),
        (True, "So.</think>Yes </think>", ("So.", "Yes </think>", [])),
        (True, "Cut </t", ("Cut </t", "", [])),
        (False, " No <think>tags</think>", ("", " No <think>tags</think>", [])),
        (True, f"<tool_call>{F}</think><tool_call>{G}", (f"<tool_call>{F}", "", BOTH[1:])),
    ],
)
def test_reasoning(thinking, text, expected):
    syntax = ReplySyntax(THINK, Place.REASONING if thinking else Place.START, HERMES)
    assert parse_at_every_cut(syntax, text) == expected


@each_format()
@pytest.mark.parametrize("value", ["One two", ["One two"], {"b": "One two"}])
def test_arguments_stream_before_their_value_ends(form, value):
    types = {str: ["string", "null"], list: "array", dict: "object"}[type(value)]
    syntax = syntax_of(form, {"f": {"properties": {"a": {"type": types}}}})
    text = form.write([("f", {"a": value})]).partition(" two")[0]
    name, arguments = ReplyParser(syntax).feed(text, last=False)
    assert (name.text, arguments.text) == ("f", json.dumps({"a": value}).partition(" two")[0])


@each_format()
def test_a_damaged_reply_parses_the_same_however_it_is_cut_and_loses_no_word(form):
    generator, syntax = random.Random(0), syntax_of(form)
    arguments = {"a": "x\n'y\\", "b": [1.5, {"c": None}], "d": True}
    good = syntax.reasoning.around("Hm.") + form.write([("f", arguments), ("g", {})])
    fragments = [*sorted(syntax.markers), *"{}[]()\"',:=<>\\ \n1", "null", "</parameter>"]
    for _ in range(120):
        text = good
        for _ in range(generator.randrange(4)):
            start = generator.randrange(len(text) + 1)
            end = start + generator.choice([0, 0, 1, 3, 15, len(text)])
            text = text[:start] + generator.choice(fragments) + text[end:]
        text += " ¿Lost?"
        cuts = sorted(generator.choices(range(len(text) + 1), k=generator.randrange(30)))
        pieces = [text[i:j] for i, j in zip([0, *cuts], [*cuts, None], strict=True)]
        whole = parse(syntax, [text])
        assert parse(syntax, pieces) == whole == parse(syntax, [*text, ""]), text
        assert "¿Lost?" in str(whole), text
        _, content, calls = parse(replace(syntax, reasoning=form.channels), pieces)
        assert calls or form.channels or content == text


TEXT = st.text() | st.text("{}[]()\"',:=\\ \nfnul1")
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=4,
)
ARGUMENTS = st.dictionaries(st.sampled_from(["a", "b_2", "c-d.e"]), VALUES)
TYPES = {str: "string", int: "integer", bool: "boolean", list: "array", dict: "object"}


@given(ARGUMENTS)
def test_written_calls_read_back(arguments):
    types = {key: {"type": TYPES.get(type(value), "null")} for key, value in arguments.items()}
    calls = [("a.b-c", arguments), ("g", {})]
    for form in TOOL_FORMATS:
        syntax = syntax_of(form, {"a.b-c": {"properties": types}, "g": {}})
        _, content, read = parse(syntax, [form.write(calls)])
        assert (content, [(name, json.loads(text)) for name, text in read]) == ("", calls)


@each_format([HERMES, QWEN_XML, GEMMA4, LFM2, HARMONY])
@pytest.mark.parametrize("unit", ["word ", " ", "[", "<", '"', "</parameter> ", "MARK"])
def test_the_work_is_linear_in_the_text(form, unit):
    start = form.write([("f", {"a": 7})]).partition("7")[0]
    unit = unit.replace("MARK", (form.opening + form.head)[:12])

    def calls_made(count):
        with cProfile.Profile() as profile:
            for before in "", start:
                parse(syntax_of(form), [before, *[unit] * count, ""])
        return sum(entry.callcount for entry in profile.getstats())

    assert calls_made(400) < 6 * calls_made(80)
