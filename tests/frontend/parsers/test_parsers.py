import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from octavo.frontend.parsers import formats
from octavo.frontend.parsers.formats import GRANITE, HERMES, LLAMA, MISTRAL, MISTRAL_V11, PHI
from octavo.frontend.parsers.grammar import Arguments, ReplyGrammar
from octavo.frontend.parsers.parser import ReplyParser, ReplySyntax

FORMATS = [HERMES, LLAMA, GRANITE, MISTRAL, MISTRAL_V11, PHI]
THINK = formats.THINK_TAGS["qwen3"]
ARGS = r'{"q": "é } \" </tool_call> \\", "n": [1, {"m": null}]}'
F, G = f'{{"name": "f", "arguments": {ARGS}}}', '{"name": "g", "arguments": {}}'
BOTH = [("f", ARGS), ("g", "{}")]


def parse(syntax, pieces):
    """Reasoning, content and calls, joined as a client joins them."""
    parser, reasoning, content, calls = ReplyParser(syntax), "", "", []
    for i, piece in enumerate(pieces):
        parts = parser.feed(piece, last=i == len(pieces) - 1)
        reasoning, content = reasoning + parts.reasoning, content + parts.content
        for part in parts.calls:
            if part.name is not None:
                calls.append((part.name, ""))
            assert part.index == len(calls) - 1
            calls[-1] = calls[-1][0], calls[-1][1] + part.arguments
    return reasoning, content, calls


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
    ],
)
def test_calls(form, text, content, calls):
    syntax = ReplySyntax(tools=form, functions={"f", "g"})
    assert parse_at_every_cut(syntax, text) == ("", content, calls)


@pytest.mark.parametrize("form", FORMATS)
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
    assert parse_at_every_cut(ReplySyntax(tools=form, functions={"f"}), text) == ("", text, [])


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
    assert parse_at_every_cut(ReplySyntax(THINK, thinking, HERMES), text) == expected


def test_arguments_stream_before_the_call_ends():
    parts = ReplyParser(ReplySyntax(tools=HERMES)).feed(f"<tool_call>{F[:33]}", last=False)
    assert [(part.name, part.arguments) for part in parts.calls] == [("f", ARGS[:6])]


FRAGMENTS = sorted({*THINK, *(m for form in FORMATS for m in form.markers), *'{}[]",:;\\ \nf', G})
FRAGMENTS += ['{"name": "f"', ', "arguments": ', "<tool", "null"]


@given(st.sampled_from(FORMATS), st.lists(st.sampled_from(FRAGMENTS), max_size=14))
def test_any_text_parses_the_same_however_it_is_split(form, fragments):
    syntax, text = ReplySyntax(THINK, False, form, {"f"}), "".join(fragments)
    _, content, calls = parse_at_every_cut(replace(syntax, think_tags=None), text)
    assert calls or content == text
    parse_at_every_cut(syntax, text)


VALUES = st.recursive(
    st.none() | st.integers() | st.text() | st.sampled_from(FRAGMENTS),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=4,
)
CALLS = st.tuples(st.sampled_from(["f", "a.b-c"]), st.dictionaries(st.text(), VALUES, max_size=2))


@given(st.sampled_from(FORMATS), st.lists(CALLS, min_size=1, max_size=3))
def test_written_calls_read_back(form, calls):
    _, content, read = parse(ReplySyntax(tools=form, functions={"f", "a.b-c"}), form.write(calls))
    assert (content, [(name, json.loads(text)) for name, text in read]) == ("", calls)


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("forced", [True, False])
def test_a_grammar_allows_valid_calls_and_no_others(form, forced):
    grammar, vocabulary = ReplyGrammar(ReplySyntax(THINK), {}), LLTokenizer("byte")
    functions = {"f": Arguments({"type": "object", "properties": {"n": {"type": "integer"}}})}
    calls = grammar.calls if forced else grammar.text_or_calls
    source = grammar.write(calls(form, functions, several=True))

    def allows(text):
        matcher = LLMatcher(vocabulary, source, log_level=0)
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

    good = form.write([("f", {"n": 1}), ("f", {})])
    assert allows(good) and allows(f"<think>Hm.</think>\n\n{good}")
    assert allows("Just text.") != forced
    assert not allows(form.write([("f", {"n": "one"})]))
    assert not allows(form.write([("g", {})]))
